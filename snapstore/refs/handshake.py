"""The writers' and readers' side of collection. docs/engine.md gives the whole argument.

Both sides publish and then check. A writer publishes a marker, or a reader a pin, and then reads the
collector's state; the collector condemns in that state and then lists markers and pins. So at least
one of them sees the other.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import count
from typing import TypeVar

from snapstore.backends.objects import Objects
from snapstore.errors import Conflict, Damaged, NotFound, SnapstoreError, Unavailable
from snapstore.formats import names
from snapstore.formats.branch import Branch, Line
from snapstore.formats.collection import Catalogue, Marker, State
from snapstore.formats.snapshot import HistoryLink, Manifest
from snapstore.host import Job, abandon
from snapstore.limits import KIB, MIB
from snapstore.local.cache import Cache
from snapstore.local.lru import UNUSED_S, Lru
from snapstore.refs.branches import Aborted, Branches, Seen
from snapstore.refs.roster import Roster
from snapstore.refs.snapshots import Snapshots
from snapstore.refs.store_format import StoreFormat

_T = TypeVar("_T")

_HEARTBEAT_S = 10
_RECENT_S = 10
"""A state that has changed unseen costs a quick save its upload. Within this time that is rare."""


def until_not_aborted(write: Callable[[], _T]) -> _T:
    for _ in range(2):
        with suppress(Aborted):
            return write()
    return write()


class Handshake:
    def __init__(
        self,
        objects: Objects,
        branches: Branches,
        snapshots: Snapshots,
        cache: Cache | None,
        store_format: StoreFormat,
    ) -> None:
        self.objects = objects
        self.branches = branches
        self.snapshots = snapshots
        self.last_read: tuple[State, str | None] | None = None
        self._cache = cache
        self._format = store_format
        self._catalogue: tuple[str, Catalogue] | None = None
        self._read_at = 0.0
        self._live: Lru[str, tuple[tuple[int, str | None], Manifest]] = Lru(
            32 * MIB, UNUSED_S, objects.host.monotonic
        )

    def read(self) -> tuple[State, str | None]:
        # Taken first: a state read before an upgrade must not be passed off as one read after it.
        default = State(format=self._format.writes)
        state, version = self.objects.read(names.STATE, State.decode)
        if state and state.format > 1:
            self._format.writes = state.format
        found = self.last_read = state or default, version
        self._read_at = self.objects.host.monotonic()
        return found

    def recent_state(self) -> State:
        """For a caller that reads the state again before it relies on it."""
        last = self.last_read
        if last and last[0].format > 1 and self.objects.host.monotonic() - self._read_at < _RECENT_S:
            return last[0]
        return self.read()[0]

    def swap(self, state: State, expected: str | None) -> None:
        self._read_at = float("-inf")
        self.objects.swap(names.STATE, state.encode(self.objects.host.random(8)), expected, state.format)

    def update(self, change: Callable[[State], State]) -> State:
        """Apply `change`, which must be safe to apply twice, to the current state."""
        for attempt in count():
            state, version = self.read()
            if (changed := change(state)) == state:
                break
            try:
                self.swap(changed, version)
                break
            except Conflict:
                self.objects.back_off(attempt, "the collector's state")
        return changed

    def markers(self) -> list[str]:
        return [found.name.removeprefix(names.MARKERS) for found in self.objects.backend.list(names.MARKERS)]

    def catalogue(self, state: State) -> Catalogue:
        """Return the state's catalogue. One that is gone reads as empty, which only costs dedup."""
        if state.catalogue is None:
            return Catalogue(state.catalogue_epoch, {})
        if (held := self._catalogue) and held[0] == state.catalogue:
            return held[1]
        name, decode = names.CATALOGUES + state.catalogue, partial(Catalogue.decode, state.catalogue_epoch)
        try:
            catalogue = self.objects.open(name, decode, self._cache.read(name) if self._cache else b"")
        except Damaged:
            try:
                stored = (self.objects.fetch(name) or (b"", ""))[0]
                catalogue = self.objects.open(name, decode, stored)
            except Damaged:
                return Catalogue(state.catalogue_epoch, {})
            if self._cache:
                self._cache.write(name, [stored])
        self._catalogue = state.catalogue, catalogue
        return catalogue

    def rescue(self, state: State, line: Line) -> State:
        """Have the collection under way, if there is one, keep all that `line` holds."""

        def add(current: State) -> State:
            # A later collection waits for the caller's marker or finds its pin, so it needs no word.
            wanted = current.epoch == state.epoch and current.condemned and line not in current.rescued
            return current._replace(rescued=(*current.rescued, line)) if wanted else current

        return self.update(add) if state.condemned else state

    def secure(
        self, state: State, snapshot: str, read: Manifest | None = None, *, remembered: bool = False
    ) -> Manifest:
        """Return a snapshot that the caller's marker or pin now keeps whole.

        It is read after the state, since a collection that has ended shows only in its stubs.
        With `remembered`, an earlier reading will do if no collector has condemned or doomed since.
        """
        if snapshot in state.condemned:
            state, read = self.rescue(state, Line.to(snapshot, 0)), None
        elif remembered and (known := self._live.get(snapshot)) and known[0] == state.round:
            return known[1]
        manifest = read or self.snapshots.live(snapshot)
        if state.doomed.get(snapshot) == manifest.writer:
            raise NotFound(f"snapshot {snapshot} was forgotten, and gc is removing its pages")
        self.remember(state, manifest)
        return manifest

    def remember(self, state: State, manifest: Manifest) -> None:
        """Note a snapshot that was found whole, or was written, after `state` was read."""
        if self.objects.backend.remote:
            size = 16 * KIB + sum(len(image.root) for image in manifest.images.values())
            size += sum(map(len, (*manifest.labels, *manifest.labels.values())))
            self._live.put(manifest.link.id, (state.round, manifest), size)

    def describe(self, snapshot: str) -> Manifest:
        """Return a snapshot, which may be gone by now, for its depth and sizes. Those never change."""
        return known[1] if (known := self._live.get(snapshot)) else self.snapshots.live(snapshot)

    @contextmanager
    def forking(self, branches: Sequence[Seen]) -> Iterator["Pending"]:
        """As `pending`, for new branches. In format 2 their entries in the roster serve as the marker."""
        if self._format.writes == 1:
            with self.pending(branches) as pending:
                yield pending
            return
        with closing(Pending(self, self.branches.roster.new_ticket(), only_creates=True)) as pending:
            pending.enrol_new(branches)
            try:
                pending.await_entries()
                pending.state = self.read()[0]
                yield pending
            except Unavailable:
                pending.unsettled.append(self.objects.backend.remote)
                raise

    @contextmanager
    def pending(self, branches: Sequence[Seen], snapshot: HistoryLink | None = None) -> Iterator["Pending"]:
        """Publish a marker. The branches, and any stub of the snapshot, must have been read before.

        Had they been read after, an abort in between would go unseen.
        """
        host = self.objects.host
        pending = Pending(self, host.random(names.MARKER_DIGITS // 2).hex())
        name = names.MARKERS + pending.id

        def publish() -> None:
            self.objects.put(
                name, Marker(tuple(seen.name for seen in branches), snapshot, host.time()).encode()
            )

        def beat() -> None:
            with suppress(SnapstoreError):
                publish()

        publish()
        stop_beating = host.every(_HEARTBEAT_S, beat)
        try:
            pending.state = self.read()[0]
            if pending.state.format > 1:
                pending.enrol_new(branches)
            yield pending
        except Unavailable:
            # A store that does not answer would only keep the caller waiting.
            pending.unsettled.append(self.objects.backend.remote)
            raise
        finally:
            stop_beating()
            pending.close()
            # A swap that may yet land must keep its marker, so that the collector fences it.
            if not any(pending.unsettled):
                with suppress(SnapstoreError):
                    self.objects.backend.delete(name)


class Pending:
    """One write, between its marker and its commit."""

    def __init__(self, handshake: Handshake, marker: str, *, only_creates: bool = False) -> None:
        self._handshake = handshake
        self._only_creates = only_creates
        self.id = marker
        self.state = State()
        self.unsettled: list[bool] = []
        """For each failure, whether it left a request that may yet land."""
        self._entries: dict[tuple[Roster, str], Job[None]] = {}
        """Those added to the roster whose objects this write has not yet tried to create."""
        self._saved_on: str | None = None

    def enrol(self, roster: Roster, name: str) -> None:
        """Start adding an entry. The swap that creates its object waits for it."""
        self._entries[roster, name] = self._handshake.objects.host.submit(
            "transfer", roster.add, name, self.id
        )

    def enrol_new(self, branches: Sequence[Seen]) -> None:
        for seen in branches:
            if not seen.branch.line:
                self.enrol(self._handshake.branches.roster, seen.name)

    def await_entries(self) -> None:
        for job in self._entries.values():
            job.result()

    def close(self) -> None:
        """Take back the entries that were never used."""
        abandon(self._entries.values())
        if not any(self.unsettled):
            self._handshake.objects.each(lambda entry: entry[0].remove(entry[1], self.id), self._entries)

    def _use_entry(self, roster: Roster, name: str) -> None:
        if job := self._entries.get((roster, name)):
            job.result()
            del self._entries[roster, name]

    def secure(self, snapshot: str) -> Manifest:
        return self._handshake.secure(self.state, snapshot)

    def rescue(self, line: Line) -> State:
        """Keep the history that a branch is about to take up.

        The collector's listing of branches is not of one instant: it can miss both this branch and,
        deleted meanwhile, the one that the line came from. So it is told of the whole line.
        """
        return self._handshake.rescue(self.state, line)

    def adopt(self, line: Line, *, remembered: bool = False) -> Manifest:
        return self._handshake.secure(self.rescue(line), line.head, remembered=remembered)

    def write_snapshot(self, manifest: Manifest, stub_version: str | None) -> int:
        self._use_entry(self._handshake.snapshots.roster, manifest.link.id)
        self._saved_on = manifest.branch
        try:
            with self._swapping():
                return self._handshake.snapshots.write(manifest, stub_version)
        except Conflict:
            raise Aborted(f"gc stopped waiting for snapshot {manifest.link.id}; run it again") from None

    def commit(self, seen: Seen, change: Callable[[Branch], Branch]) -> None:
        branches = self._handshake.branches
        self._use_entry(branches.roster, seen.name)
        # gc reads a branch that has a new entry or a new snapshot. Of any other change it must be told.
        if self.state.format > 1 and not self._only_creates and self._saved_on != seen.name:
            branches.notices.add(seen.name, self.id)
        with self._swapping():
            branches.update(seen, change, fenced=True, ticket=self.id if self.state.format > 1 else None)

    @contextmanager
    def _swapping(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            # After a refusal the version is stale for good. After silence, nobody knows.
            self.unsettled.append(not isinstance(error, Conflict) and self._handshake.objects.backend.remote)
            raise
