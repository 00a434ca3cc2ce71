"""Branch records, which change only by compare-and-swap."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import count
from typing import NamedTuple

from snapstore.backends.objects import Objects
from snapstore.errors import Conflict, Damaged, NotFound, SnapstoreError, Superseded
from snapstore.formats import names
from snapstore.formats.branch import OP_BYTES, RECENT_OPS, TOMBSTONE_BYTES, Branch, Line
from snapstore.refs.remembered import OwnedBranches
from snapstore.refs.roster import Roster
from snapstore.refs.store_format import StoreFormat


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


def refuse_old_ticket(name: str) -> None:
    """A creation that lost its swap must not try again: gc may have removed its entry meanwhile."""
    raise Aborted(f"branch {name!r} changed while it was being created; run it again")


class Branches:
    def __init__(self, objects: Objects, store_format: StoreFormat) -> None:
        self._objects = objects
        self._format = store_format
        self.roster = Roster(objects, names.BRANCHES)
        self.notices = Roster(objects, names.CHANGES)
        """Each tells gc to read a branch whose lines have changed with no new snapshot to show it."""
        self.owned = OwnedBranches()

    def read(self, name: str) -> Seen:
        branch, version = self._objects.read(self.object_name(name), Branch.decode)
        if (known := self.owned.get(name)) and known.version != version:
            self.owned.drop(name)
        return Seen(name, branch or Branch(), version)

    def object_name(self, name: str) -> str:
        return names.BRANCHES + names.quote(names.check_branch(name))

    def scan(self, prefix: str = "") -> list[str]:
        return self.roster.scan(TOMBSTONE_BYTES, prefix)

    def names(self, prefix: str = "") -> list[str]:
        """It names every branch, and may also name one that does not exist."""
        return self.roster.names(prefix) if self._format.version() > 1 else self.scan(prefix)

    def all(self, prefix: str = "", on_damage: Callable[[Damaged], None] | None = None) -> list[Seen]:
        return self.read_all(self.names(prefix), on_damage)

    def read_all(
        self, wanted: Iterable[str], on_damage: Callable[[Damaged], None] | None = None
    ) -> list[Seen]:
        """Return those that exist. With `on_damage`, a damaged branch is reported to it and left out."""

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

        return [seen for seen in self._objects.each(read, wanted) if seen and seen.branch.line]

    def update(
        self,
        seen: Seen,
        change: Callable[[Branch], Branch],
        *,
        fenced: bool = False,
        ticket: str | None = None,
    ) -> Branch:
        """Apply `change`, again to the newer record each time that another writer comes first.

        A `fenced` update fails if the collector has aborted the branch's writers since `seen`. It swaps even
        if nothing changes, so that an earlier request which timed out cannot land after it.
        If it creates the branch, `ticket` names the entry that was added to the roster after `seen` was read.
        """
        fence = seen.branch.fence
        known = self.owned.get(seen.name)
        self.owned.drop(seen.name)
        for attempt in count():
            if fenced:
                check_fence(seen, fence)
            changed = change(seen.branch)
            if changed == seen.branch and not fenced:
                break
            if ticket and changed.line and not seen.branch.line:
                if attempt:
                    refuse_old_ticket(seen.name)
                changed = changed._replace(ticket=ticket)
            runs_on = known and (known.branch.head, known.branch.epoch) == (changed.head, changed.epoch)
            if newer := self._try_swap(seen, changed, known.own_saves if known and runs_on else ()):
                self._objects.back_off(attempt, f"branch {seen.name!r}")
                seen = newer
            else:
                break
        return changed

    def retain_less(self, seen: Seen, change: Callable[[Branch], Branch]) -> None:
        """As `update`, for a change that only releases snapshots."""
        if self.update(seen, change).lines != seen.branch.lines:
            self._tell_of_release(seen.name)

    def _tell_of_release(self, name: str) -> None:
        """If gc never hears of it, it only keeps too much for a while."""
        if self._format.writes > 1:
            with suppress(SnapstoreError):
                self.notices.add(name, self.notices.new_ticket())

    def swap(self, seen: Seen, changed: Branch, own_saves: tuple[str, ...] = ()) -> None:
        """Replace exactly the version that was seen, or raise `Conflict`."""
        if self._try_swap(seen, changed, own_saves):
            raise Conflict(f"branch {seen.name!r} was changed by another writer")

    def touch(self, seen: Seen) -> None:
        """Make sure that the version which was seen is gone, and change nothing else."""
        self._try_swap(seen, seen.branch, ())

    def _try_swap(self, seen: Seen, changed: Branch, own_saves: tuple[str, ...]) -> Seen | None:
        """Return None if it won, or else the branch as it is now."""
        op = self._objects.host.random(OP_BYTES).hex()
        changed = changed._replace(ops=(op, *seen.branch.ops)[:RECENT_OPS])
        format_version = 2 if changed.ticket else self._format.writes
        try:
            version = self._objects.swap(
                self.object_name(seen.name), changed.encode(), seen.version, format_version
            )
        except Conflict:
            newer = self.read(seen.name)
            return None if op in newer.branch.ops else newer
        self.owned.put(seen.name, changed, version, own_saves)
        return None

    def delete(self, name: str, epoch: int | None) -> None:
        tickets: list[str | None] = []

        def to_tombstone(branch: Branch) -> Branch:
            line_of(name, branch)
            check_epoch(name, branch, epoch)
            tickets.append(branch.ticket)
            return Branch(epoch=branch.epoch, fence=branch.fence)

        try:
            seen = self.read(name)
        except Damaged:
            # Its counters cannot be read, so start them past anything that a writer can hold.
            counter = int(self._objects.host.time())
            version = (self._objects.fetch(self.object_name(name)) or (b"", None))[1]
            self.update(Seen(name, Branch(), version), lambda _: Branch(epoch=counter, fence=counter))
            self._tell_of_release(name)
        else:
            self.update(seen, to_tombstone)
            if ticket := tickets[-1]:
                self.roster.remove(name, ticket)

    def ticket_of(self, name: str) -> str | None:
        """Return None if there is no such branch, and "" if it has no ticket."""
        branch = self.read(name).branch
        return (branch.ticket or "") if branch.line else None

    def enrol(self, name: str) -> None:
        """Give a branch of format 1 a ticket and an entry."""
        for attempt in count():
            seen = self.read(name)
            if not seen.branch.line or seen.branch.ticket:
                return
            self.roster.add(name, ticket := self.roster.new_ticket())
            if not self._try_swap(seen, seen.branch._replace(ticket=ticket), ()):
                return
            self._objects.back_off(attempt, f"branch {name!r}")

    def clear_entry(self, name: str, ticket: str) -> None:
        """Remove an entry unless its branch carries the ticket. A creation under way has to start over."""
        branch = self.fence_creation(self.read(name))
        if not branch.line or branch.ticket not in (ticket, None):
            self.roster.remove(name, ticket)

    def fence_creation(self, seen: Seen) -> Branch:
        if seen.branch.line:
            return seen.branch
        return self.update(seen, lambda it: it if it.line else it._replace(fence=it.fence + 1))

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
