"""Branch records, which change only by compare-and-swap."""

from collections.abc import Callable
from itertools import count
from typing import NamedTuple

from snapstore.backends.objects import Objects
from snapstore.errors import Conflict, Damaged, NotFound, Superseded
from snapstore.formats import names
from snapstore.formats.branch import OP_BYTES, RECENT_OPS, TOMBSTONE_BYTES, Branch, Line


class Aborted(Conflict):
    """The collector gave up waiting for this writer. Starting over is safe."""


class Seen(NamedTuple):
    """A branch as it was read."""

    name: str
    branch: Branch
    version: str | None

    @property
    def line(self) -> Line:
        return line_of(self.name, self.branch)


def line_of(name: str, branch: Branch) -> Line:
    if not branch.line:
        raise NotFound(f"there is no branch {name!r}")
    return branch.line


def check_epoch(name: str, branch: Branch, epoch: int | None) -> None:
    if epoch is None and branch.owner is not None:
        raise Superseded(f"branch {name!r} is owned by {branch.owner!r}; only its owner can change it")
    if epoch is not None and (epoch != branch.epoch or branch.owner is None):
        raise Superseded(f"branch {name!r} is no longer owned at epoch {epoch}")


def check_fence(seen: Seen, fence: int) -> None:
    if seen.branch.fence != fence:
        raise Aborted(f"gc stopped waiting for a write to branch {seen.name!r}; run it again")


class Branches:
    def __init__(self, objects: Objects) -> None:
        self._objects = objects

    def read(self, name: str) -> Seen:
        branch, version = self._objects.read(self.object_name(name), Branch.decode)
        return Seen(name, branch or Branch(), version)

    def object_name(self, name: str) -> str:
        return names.BRANCHES + names.quote(names.check_branch(name))

    def names(self, prefix: str = "") -> list[str]:
        listed = self._objects.listed(names.BRANCHES + names.quote(prefix))
        live = (found.name for found in listed if not self._objects.has_body_size(found, TOMBSTONE_BYTES))
        return sorted(filter(None, (names.unquote(name.removeprefix(names.BRANCHES)) for name in live)))

    def all(self, prefix: str = "", on_damage: Callable[[Damaged], None] | None = None) -> list[Seen]:
        """With `on_damage`, a damaged branch is reported to it and left out."""

        def read(name: str) -> Seen | None:
            try:
                return self.read(name)
            except Damaged as error:
                advice = "`snapstore delete` the branch, or remove the file if it never was one"
                explained = Damaged(error.name, f"{error.cause}; {advice}")
                if on_damage is None:
                    raise explained from None
                on_damage(explained)
                return None

        return [seen for seen in self._objects.each(read, self.names(prefix)) if seen and seen.branch.line]

    def update(self, seen: Seen, change: Callable[[Branch], Branch], *, fenced: bool = False) -> Branch:
        """Apply `change`, again to the newer record each time that another writer comes first.

        A `fenced` update fails if the collector has aborted the branch's writers since `seen`.
        """
        op = self._objects.host.random(OP_BYTES).hex()
        fence = seen.branch.fence
        for attempt in count():
            if fenced:
                check_fence(seen, fence)
            changed = change(seen.branch)
            if changed == seen.branch:
                break
            changed = changed._replace(ops=(op, *seen.branch.ops)[:RECENT_OPS])
            try:
                self._objects.swap(self.object_name(seen.name), changed.encode(), seen.version)
                break
            except Conflict:
                self._objects.back_off(attempt, f"branch {seen.name!r}")
                seen = self.read(seen.name)
                if op in seen.branch.ops:
                    break
        return changed

    def delete(self, name: str, epoch: int | None) -> None:
        def bury(branch: Branch) -> Branch:
            line_of(name, branch)
            check_epoch(name, branch, epoch)
            return Branch(epoch=branch.epoch, fence=branch.fence)

        try:
            seen = self.read(name)
        except Damaged:
            # Its counters cannot be read, so start them past anything that a writer can hold.
            counter = int(self._objects.host.time())
            version = (self._objects.fetch(self.object_name(name)) or (b"", None))[1]
            self.update(Seen(name, Branch(), version), lambda _: Branch(epoch=counter, fence=counter))
        else:
            self.update(seen, bury)

    def take_over(self, name: str, owner: str, expect: int | None) -> int:
        def take(branch: Branch) -> Branch:
            line_of(name, branch)
            if expect is not None and branch.epoch != expect:
                raise Conflict(f"branch {name!r} is at epoch {branch.epoch}, not {expect}")
            return branch._replace(owner=names.check_owner(owner), epoch=branch.epoch + 1)

        return self.update(self.read(name), take).epoch

    def release(self, name: str, epoch: int) -> None:
        def give_up(branch: Branch) -> Branch:
            if branch.epoch != epoch:
                check_epoch(name, branch, epoch)
            return branch._replace(owner=None)

        self.update(self.read(name), give_up)
