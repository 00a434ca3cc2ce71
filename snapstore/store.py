"""`Store`: every verb of the engine.

The methods import what they use, so that a command such as `list` does not pay for the rest.
"""

from __future__ import annotations

import builtins
import os
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from typing import TYPE_CHECKING, Any, Self

from snapstore.backends.address import open_backend
from snapstore.backends.objects import create_config, read_config
from snapstore.errors import Conflict, Damaged, InvalidInput, NotAStore, NotFound, SnapstoreError, WrongKey
from snapstore.formats import names
from snapstore.host import Host
from snapstore.limits import PAGE
from snapstore.refs import history, moves, retention
from snapstore.refs.node import ConnectedNode
from snapstore.refs.records import Records
from snapstore.refs.revs import Resolved, complete_id, resolve
from snapstore.results import (
    BranchInfo,
    Collected,
    Copied,
    Delta,
    Flushed,
    ImageDiff,
    LogEntry,
    PinInfo,
    Progress,
    Repaired,
    Restored,
    Saved,
    SnapshotInfo,
    Stats,
    StrPath,
    Usage,
    Verified,
)
from snapstore.settings import expand, settle

if TYPE_CHECKING:
    from snapstore.backends.protocol import Backend
    from snapstore.bench import Benched
    from snapstore.read.snapshot import Snapshot
    from snapstore.read.view import Expect, View


class Store:
    """A directory or `s3://bucket/prefix` of snapshots. Safe to share between threads.

    A REV is a branch, a snapshot id or a unique prefix of one, or either followed by `~N`.
    A branch that has an owner takes changes only with that owner's `epoch`.
    """

    def __init__(
        self,
        location: StrPath | Backend,
        *,
        cache: StrPath | None = None,
        cache_size: int | str | None = None,
        spool: StrPath | None = None,
        spool_size: int | str | None = None,
        key: str | bytes | None = None,
    ) -> None:
        """Make no request yet. Options that are left out come from the environment, or default."""
        self._settings = settle(cache, cache_size, spool, spool_size, key)
        self._owns_backend = isinstance(location, str | os.PathLike)
        self.backend: Backend = (
            open_backend(location) if isinstance(location, str | os.PathLike) else location
        )
        self.location = self.backend.location
        self.records = Records(self._connect)
        self._host = Host()
        self._node: ConnectedNode | None = None
        self._lock = threading.Lock()

    @classmethod
    def init(
        cls, location: StrPath | Backend, *, encrypt: bool = False, exist_ok: bool = False, **options: Any
    ) -> Self:
        """Create a store and return it. `options` are those of the constructor, and `format_version`.

        With `format_version=1`, earlier releases can use it too.
        """
        format_version = options.pop("format_version", None)
        if format_version not in (None, 1, 2):
            raise InvalidInput(f"a store's format is 1 or 2, not {format_version!r}")
        store = cls(location, **options)
        try:
            store._create(encrypt=encrypt, exist_ok=exist_ok, format_version=format_version)
        except BaseException:
            store.close()
            raise
        return store

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._host.close()
        if self._owns_backend:
            self.backend.close()

    @property
    def options(self) -> dict[str, Any]:
        """The constructor's options as they were settled, to open the same node in another process."""
        return self._settings._asdict()

    @property
    def encrypted(self) -> bool:
        return self._connect().objects.sealer.encrypted

    @property
    def format_version(self) -> int:
        """1 or 2. While it is 1, asking makes a request, so that an upgrade made elsewhere is seen."""
        return self._connect().format.version()

    def upgrade(self, *, patience_s: float = 60) -> bool:
        """Raise the store to format 2, which earlier releases refuse. Return False if it had that already.

        It is safe beside writers and readers. If it is interrupted, run it again.
        """
        from snapstore.collect.upgrade import upgrade

        return upgrade(self._connect(), patience_s)

    def save(
        self,
        branch: str,
        images: Mapping[str, StrPath | Delta],
        *,
        diff: Collection[str] = (),
        parent: str | None = None,
        keep: Collection[str] = (),
        drop: Collection[str] = (),
        labels: Mapping[str, str] | None = None,
        stage: bool = False,
        pin_base: bool = True,
        epoch: int | None = None,
        progress: Progress | None = None,
    ) -> Saved:
        """Save images as the branch's next snapshot: durable on return or, with `stage`, safe on this node.

        The files of the images in `diff` are Diffs, in which a hole means unchanged. Those and `Delta`s
        need `parent`: the branch's head, or "none" for zeros. Each image of the parent must be saved,
        kept or dropped.

        A staged snapshot pins its base, so that it can go to a rescue branch should its own branch move on.
        An owner that has no use for that may spare those requests with `pin_base=False`. If it is then
        superseded and gc removes the base, `flush` drops the snapshot and those staged on it.
        """
        from snapstore.save import direct, staging
        from snapstore.save.request import NO_PARENT, Request

        started = time.perf_counter()
        with ExitStack() as files:
            request = Request(branch, images, diff, parent, keep, drop, labels or {}, epoch, files)
            node = self._connect(
                create=not self.backend.remote and parent in (None, NO_PARENT) and not (keep or drop)
            )
            if not stage:
                self._flush_first(branch)
            if parent and parent != NO_PARENT and node.spool.folders():
                under = node.spool.find(resolve(node, parent).id)
                if under and under.manifest.branch != branch:
                    self.flush(under.manifest.branch)
            if stage:
                link, written = staging.stage(node, request, progress, pin_base=pin_base)
            else:
                link, written = direct.save(node, request, progress)
        counts = (written.read_pages * PAGE, written.new_pages, written.new_bytes)
        return Saved(link.id, branch, link.parent, stage, *counts, time.perf_counter() - started)

    def flush(self, branch: str | None = None) -> builtins.list[Flushed]:
        """Make this node's staged snapshots durable. One whose branch has moved goes to a rescue branch."""
        if not (node := self._connect()).spool.folders():
            return []
        from snapstore.save.staging import flush

        return flush(node, branch)

    def staged_branches(self) -> builtins.list[str]:
        """Return the branches on which this node has staged snapshots. It reads only the spool."""
        return sorted({entry.manifest.branch for entry in self._connect().spool.entries()})

    def open(self, rev: str, *, expect: Expect = "little") -> Snapshot:
        """Pin a snapshot and read it lazily.

        If you `expect` to read many "pages", or to prefetch its "working set", say so: it then starts
        those requests while it checks the pin.
        """
        from snapstore.read.snapshot import Snapshot

        if expect not in ("little", "pages", "working set"):
            raise InvalidInput(f'expect is "little", "pages" or "working set", not {expect!r}')
        return Snapshot(self._view(rev, expect))

    def restore(
        self,
        rev: str,
        files: Mapping[str, StrPath] | None = None,
        *,
        into: StrPath | None = None,
        progress: Progress | None = None,
    ) -> Restored:
        """Write the named images to `files`, or all of them `into` a folder, exact and sparse."""
        from snapstore.read.restore import restore

        if bool(files) == (into is not None):
            raise InvalidInput("restore needs either files for some images or a folder for all")
        started = time.perf_counter()
        with closing(self._view(rev, "pages")) as view:
            paths = {name: expand(path) for name, path in (files or {}).items()}
            if into is not None:
                try:
                    os.makedirs(folder := expand(into), exist_ok=True)
                except OSError as error:
                    raise InvalidInput(f"cannot restore into {os.fspath(into)}: {error.strerror}") from None
                paths = {name: os.path.join(folder, name) for name in view.manifest.images}
            written = restore(view, paths, progress)
        return Restored(view.manifest.link.id, paths, written, time.perf_counter() - started)

    def resolve(self, rev: str) -> str:
        """Return the id of the snapshot that a REV names."""
        node = self._connect()
        found = resolve(node, rev)
        if not (found.branch and found.branch.head == found.id) and not node.spool.find(found.id):
            node.snapshots.live(found.id)
        return found.id

    def fork(self, rev: str, *branches: str, owner: str | None = None, history: bool = True) -> str:
        """Start new branches at a snapshot, and return its id. With `history`, they retain its history too.

        With an `owner`, they start as if it had taken them over.
        """
        target = self._durable(rev)
        moves.fork(self._connect(), target, branches, owner, history=history)
        return target.id

    def rollback(self, branch: str, rev: str, *, epoch: int | None = None) -> str:
        """Make any snapshot the branch's head, and return its id. The old head stays, as abandoned."""
        self._flush_first(branch)
        target = self._durable(rev)
        moves.rollback(self._connect(), branch, target, epoch)
        return target.id

    def list(
        self, prefix: str = "", *, on_damage: Callable[[SnapstoreError], None] | None = None
    ) -> builtins.list[BranchInfo]:
        """Return the branches. `on_damage` hears of each branch and staged snapshot that cannot be read.

        Without it a damaged branch raises. A damaged staged snapshot raises only when its branch is used.
        """
        node = self._connect()
        staged, unreadable = node.spool.read()
        if on_damage:
            for entry in unreadable:
                on_damage(entry.error)
        staged = [entry for entry in staged if entry.manifest.branch.startswith(prefix)]
        return history.describe_branches(node.branches.all(prefix, on_damage), staged)

    def branch(self, name: str) -> BranchInfo:
        node = self._connect()
        staged = node.spool.entries(name)
        for found in history.describe_branches([node.branches.read(name)], staged):
            return found
        raise NotFound(f"there is no branch {name!r}")

    def log(self, branch: str, *, limit: int | None = None) -> builtins.list[LogEntry]:
        """Return a branch's history, newest first, with what rollbacks abandoned."""
        if limit is not None and limit < 0:
            raise InvalidInput(f"cannot show {limit} snapshots")
        return history.log(self._connect(), branch, limit)

    def ancestry(self, rev: str, *, limit: int | None = None) -> builtins.list[LogEntry]:
        """Return a snapshot and its ancestors, newest first."""
        from snapstore.refs.ancestry import ancestry

        if limit is not None and limit < 0:
            raise InvalidInput(f"cannot show {limit} snapshots")
        return ancestry(self._connect(), rev, limit)

    def show(self, rev: str) -> SnapshotInfo:
        from snapstore.read.snapshot import describe

        node = self._connect()
        snapshot = resolve(node, rev).id
        if not node.spool.find(snapshot):
            return describe(node.snapshots.live(snapshot))
        with self.open(snapshot) as opened:
            return opened.info

    def diff(self, old: str, new: str) -> dict[str, ImageDiff]:
        """Return, by image, the pages that differ. It reads no page's content."""
        from snapstore.read.compare import diff
        from snapstore.read.view import View

        with closing(self._view(old)) as before, closing(View(before.node, new, before.pages)) as after:
            return diff(before, after)

    def stats(self, *, full: bool = True) -> Stats:
        """Without `full` it lists only what is alive, and `stored_bytes` counts only packs and bundles."""
        from snapstore.collect.stats import stats

        return stats(self._connect(), full=full)

    def du(
        self, branches: Collection[str] | Mapping[str, Collection[str]] | None = None, *, pins: bool = False
    ) -> dict[str, Usage]:
        """Return the bytes that each branch holds, and those that it alone holds. Staged ones do not count.

        Given a mapping, measure each of its groups of branches as one; a missing branch then holds nothing.
        With `pins`, also measure each pinned snapshot, under its id.
        It reads the maps of all retained snapshots.
        """
        from snapstore.collect.usage import usage

        if branches is not None and not isinstance(branches, Mapping):
            wanted = [branches] if isinstance(branches, str) else branches
            branches = {name: [self.branch(name).name] for name in wanted}
        return usage(self._connect(), branches, pins)

    def delete(self, target: str, *, epoch: int | None = None) -> None:
        """Delete a branch and what this node has staged on it, or have all branches release a snapshot."""
        node = self._connect()
        if "~" not in target and not names.is_id(target.lower()):
            readable, unreadable = node.spool.read()
            unreadable = node.spool.unreadable_of(target, readable, unreadable)
            staged = unreadable or any(entry.manifest.branch == target for entry in readable)
            try:
                node.branches.delete(target, epoch)
                deleted = True
            except NotFound:
                deleted = False
            if staged:
                from snapstore.save.staging import discard

                discard(node, target, unreadable)
            if deleted or staged:
                return
            # A branch that is made under this name meanwhile must not stand for its head.
            target = complete_id(node, target)
        retention.delete_snapshot(node, self._durable(target).id, epoch)

    def forget(
        self,
        branch: str,
        *,
        keep_last: int | None = None,
        keep_within: float | str | None = None,
        keep: Collection[str] = (),
        drop: Collection[str] | None = None,
        defer: bool = False,
        epoch: int | None = None,
    ) -> builtins.list[str]:
        """Release the branch's hold on all but its head and what the options keep. Return those ids.

        Or release only the snapshots in `drop`, which costs the same however many the branch retains.
        With `defer`, an owner lets that wait for this object's next save of the branch, to spare a write.
        If that save never comes, or another change comes first, the snapshots stay retained.
        """
        from snapstore.units import parse_age

        if drop is not None:
            if keep_last is not None or keep_within is not None or keep:
                raise InvalidInput("forget takes either what to keep or what to drop, not both")
            from snapstore.save.quick import owned_branch

            node = self._connect()
            ids = dict.fromkeys(resolve(node, rev).id for rev in ([drop] if isinstance(drop, str) else drop))
            return retention.drop(
                node, branch, ids, epoch, owned_branch(node, branch, epoch) if defer else None
            )
        if defer:
            raise InvalidInput("forget can defer only what it is told to drop")
        age_s = None if keep_within is None else parse_age(keep_within)
        node = self._connect()
        kept = {resolve(node, rev).id for rev in ([keep] if isinstance(keep, str) else keep)}
        return retention.forget(node, branch, keep_last, age_s, kept, epoch)

    def pin(self, rev: str) -> str:
        """Keep a snapshot, whatever happens to its branches, until `unpin`. Return its id."""
        return self._connect().pins.pin(self._durable(rev).id).link.id

    def unpin(self, rev: str, *, force: bool = False) -> str:
        """Release what `pin` kept. `force` also releases the pins of staged snapshots, for a lost node."""
        node = self._connect()
        snapshot = resolve(node, rev).id
        node.pins.unpin(snapshot, force=force)
        return snapshot

    def pins(self) -> builtins.list[PinInfo]:
        return self._connect().pins.all()

    def take_over(self, branch: str, owner: str, *, expect: int | None = None) -> int:
        """Become a branch's only writer, if its epoch is still `expect`. Return the new epoch."""
        return self._connect().branches.take_over(branch, owner, expect)

    def release(self, branch: str, epoch: int) -> None:
        self._connect().branches.release(branch, epoch)

    def gc(self, *, dry_run: bool = False, patience_s: float = 60, full: bool = False) -> Collected:
        """Free what nothing holds. A writer that shows no sign of life for `patience_s` is aborted.

        It reads what has changed since its last run. With `full`, it reads all that is alive, and lists all
        that the store has ever held.
        """
        from snapstore.collect.collector import collect

        return collect(self._connect(), dry_run=dry_run, patience_s=patience_s, full=full)

    def verify(self, rev: str | None = None, *, progress: Progress | None = None) -> Verified:
        """Check every byte of the store and spool, or of one snapshot. Later saves avoid what is damaged."""
        from snapstore.collect.verify import verify

        node = self._connect()
        found = verify(node, None if rev is None else self._durable(rev).id, progress)
        if rev is None and node.spool.folders():
            from snapstore.save.lost import find_lost

            _add_lost(find_lost(node), found.damaged_objects, found.damaged_snapshots)
        return found

    def foreign_files(self) -> builtins.list[str]:
        """Return the files in the store, and in this node's spool, that other programs left."""
        node = self._connect()
        stored = [
            f"{self.location}/{name}" for name, _ in self.backend.list("") if node.objects.is_foreign(name)
        ]
        return stored + node.spool.foreign_files()

    def repair(self) -> Repaired:
        """Mend what this node's cache, or another copy of a page in the store, can supply.

        Staged snapshots that are damaged, and those staged on them, are set aside and reported as lost.
        """
        from snapstore.collect.repair import repair
        from snapstore.save.lost import set_lost_aside

        done = repair(node := self._connect())
        _add_lost(set_lost_aside(node), done.lost_objects, done.lost_snapshots)
        return done

    def copy(
        self,
        rev: str,
        to: Store | StrPath,
        *,
        branch: str | None = None,
        history: bool = False,
        progress: Progress | None = None,
    ) -> Copied:
        """Make a snapshot, under its own id, the head of a branch in another store.

        With `history`, its retained ancestors go too and, if `rev` is a branch, what rollbacks abandoned.
        """
        from snapstore.save.copy import copy
        from snapstore.save.copy_history import copy_history

        with ExitStack() as stack:
            if history:
                self._durable(rev)
            found = resolve(self._connect(), rev) if history else None
            view = stack.enter_context(closing(self._view(found.id if found else rev)))
            start = rev.partition("~")[0]
            if branch is None:
                by_id = names.is_id(start.lower()) or not any(
                    listed.name == start for listed in self.list(start, on_damage=lambda _: None)
                )
                branch = view.manifest.branch if by_id else start
            target = to if isinstance(to, Store) else stack.enter_context(self._sibling(to))
            node = target._connect(create=not target.backend.remote)
            target._flush_first(names.check_branch(branch))
            try:
                if found:
                    return Copied(found.id, branch, copy_history(view, found, node, branch, progress))
                return Copied(view.manifest.link.id, branch, copy(view, node, branch, progress).new_bytes)
            except Damaged as error:
                raise view.explain(error) from None

    def bench(self, files: Sequence[StrPath], *, progress: Progress | None = None) -> Benched:
        """Measure throughput and dedup on these images, in a scratch store beside this one."""
        from snapstore.bench import run

        return run(self, files, progress=progress)

    def _connect(self, *, create: bool = False) -> ConnectedNode:
        with self._lock:
            if self._node is None:
                config = read_config(self.backend)
                if config is None and create:
                    # With a key in the environment, a plain store is never what was meant.
                    config = create_config(self.backend, self._settings.key) or read_config(self.backend)
                if config is None:
                    raise NotAStore(f"{self.location} is not a snapstore store; `snapstore init` creates one")
                self._node = ConnectedNode(self.backend, config, self._settings, self._host)
            return self._node

    def _create(self, *, encrypt: bool, exist_ok: bool, format_version: int | None) -> None:
        key = self._settings.key
        if encrypt and key is None:
            raise WrongKey(
                "an encrypted store needs a key or passphrase in SNAPSTORE_KEY or SNAPSTORE_KEY_FILE"
            )
        if not read_config(self.backend):
            if key is not None and not encrypt:
                raise InvalidInput(
                    "a key is given, but encryption was not asked for; ask for it, or drop the key"
                )
            if self.backend.remote:
                from snapstore.backends.probe import probe

                probe(self.backend)
            if create_config(self.backend, key, format_version):
                return
        if not exist_ok:
            raise Conflict(f"{self.location} is already a store")
        self._connect()

    def _sibling(self, location: StrPath) -> Store:
        """Open another store as this node, with this store's key unless that one is plain."""
        other = Store(location, **self.options)
        with suppress(NotAStore):
            if (config := read_config(other.backend)) and config.salt is None:
                other._settings = other._settings._replace(key=None)
        return other

    def _view(self, rev: str, expect: Expect = "little") -> View:
        from snapstore.read.early import Early
        from snapstore.read.view import View

        first = self._node is None and self.backend.remote
        early = Early(self.backend, self._host, self._settings.spool, rev) if first else None
        return View(self._connect(), rev, None, expect, early)

    def _flush_first(self, branch: str) -> None:
        for flushed in self.flush(branch):
            if flushed.rescued_from:
                fate = f"is now on {flushed.branch!r}" if flushed.branch else "has been dropped"
                raise Conflict(f"branch {branch!r} has moved; what was staged on it {fate}")

    def _durable(self, rev: str) -> Resolved:
        node = self._connect()
        found = resolve(node, rev)
        if staged := node.spool.find(found.id):
            self.flush(staged.manifest.branch)
        return found


def _add_lost(lost: Mapping[str, Damaged], objects: dict[str, str], snapshots: dict[str, list[str]]) -> None:
    for snapshot, error in lost.items():
        objects[error.name] = error.cause
        snapshots[snapshot] = [error.name]
