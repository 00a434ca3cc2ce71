"""Finding every snapshot without listing the stubs of all that came before, and the branches that changed.

In format 2 a snapshot is in the last catalogue, or else its writer has named it: in an entry of the roster,
or in the note of its pack. The next catalogue takes over from both.
"""

from collections.abc import Iterable
from contextlib import suppress

from snapstore.collect.reach import Reach
from snapstore.collect.survey import list_packs
from snapstore.errors import Damaged
from snapstore.formats import names
from snapstore.formats.collection import Marker, State
from snapstore.refs.node import ConnectedNode
from snapstore.refs.snapshots import UNREADABLE


class Census:
    """The packs, the pending writers and the snapshots, listed in that order. It loads the snapshots."""

    def __init__(
        self, node: ConnectedNode, state: State, reach: Reach, *, full: bool, fence: bool = False
    ) -> None:
        """With `fence`, no quick save whose pack is listed can write anything once this returns."""
        self._node = node
        self._reach = reach
        self._catalogue = catalogue = node.handshake.catalogue(state)
        entries = node.snapshots.roster.entries() if state.format > 1 else []
        notices = node.branches.notices.entries() if state.format > 1 else []
        self.objects = list_packs(node)
        self.pending = set(node.handshake.markers())
        self._spent = _finished(entries, self.pending)
        self.notices = _finished(notices, self.pending)
        new = [pack for pack in self.objects.tables if names.is_joined(pack) and pack not in catalogue.packs]
        read = node.objects.each(self._note_of, new)
        notes = [note for note in read if isinstance(note, Marker)]
        if fence:
            fence_quick_saves(node, notes, reach)
        self.lists_stubs = catalogue.snapshots is None or any(isinstance(it, Damaged) for it in read)
        """Whether it had to list all of `snapshots/`, for want of a catalogue or a note."""
        found = {
            *(catalogue.snapshots or ()),
            *(snapshot for snapshot, _ in entries),
            *(note.snapshot.id for note in notes if note.snapshot),
            *(node.snapshots.ids() if full or self.lists_stubs else ()),
        }
        entered = {snapshot for snapshot, _ in entries}
        reach.load(entered | found.difference(reach.unread))
        self.snapshots = {snapshot for snapshot in found if reach.writer(snapshot) is not None}
        changed = {
            *reach.saved_on(entered),
            *(name for name, _ in notices),
            *(it.branches[0] for it in notes),
        }
        is_blind = self.lists_stubs or any(reach.writer(snapshot) == UNREADABLE for snapshot in entered)
        self.changed_branches = None if is_blind else changed
        """Those that were written to since the catalogue. None if there is no telling which."""

    def accounts_for(self, packs: Iterable[str]) -> bool:
        """Whether each is in the catalogue, or was written by a quick save or for a known snapshot."""
        new = {names.marker_of(pack) for pack in packs if pack not in self._catalogue.packs}
        quick = {names.marker_of(pack) for pack in self.objects.tables if names.is_joined(pack)}
        return not new.difference(quick, map(self._reach.writer, self.snapshots))

    def _note_of(self, pack: str) -> Marker | Damaged | None:
        try:
            return self._reach.pages.store.table(pack).note
        except Damaged as error:
            return error

    def remove_entries(self, *, catalogued: bool) -> None:
        """Remove those of finished writers. Until a catalogue names it, a snapshot needs its entry."""
        spent = [entry for entry in self._spent if catalogued or entry[0] not in self.snapshots]
        self._node.objects.each(lambda entry: self._node.snapshots.roster.remove(*entry), spent)
        if catalogued:
            self._node.objects.each(lambda entry: self._node.branches.notices.remove(*entry), self.notices)


def _finished(entries: list[tuple[str, str]], pending: set[str]) -> list[tuple[str, str]]:
    """An entry's ticket is its writer's marker. Once that is gone, the write has landed or never will."""
    return [(name, ticket) for name, ticket in entries if ticket not in pending]


def fence_quick_saves(node: ConnectedNode, notes: Iterable[Marker], reach: Reach) -> None:
    """Nearly all have long finished, and need no write."""
    follows: dict[str, set[str | None]] = {}
    unwritten = []
    for note in notes:
        follows.setdefault(note.branches[0], set()).add(note.follows)
        if note.snapshot and not reach.has_seen(note.snapshot.id):
            unwritten.append(note.snapshot)

    def fence_branch(name: str) -> None:
        with suppress(Damaged):  # Then it takes no commit either.
            seen = node.branches.read(name)
            if seen.branch.ops and seen.branch.ops[0] in follows[name]:
                node.branches.touch(seen)

    node.objects.each(node.snapshots.fence_first_write, unwritten)
    node.objects.each(fence_branch, follows)
