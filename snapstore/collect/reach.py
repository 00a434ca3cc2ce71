"""Marking what some snapshots need."""

from collections import Counter
from collections.abc import Collection, Iterable

from snapstore.errors import Damaged
from snapstore.formats import names
from snapstore.formats.ledger import Ledger, Summary
from snapstore.formats.snapshot import HistoryLink, Manifest
from snapstore.read.marks import Marks
from snapstore.read.pages import Pages
from snapstore.refs.node import ConnectedNode
from snapstore.refs.snapshots import UNREADABLE


class Reach:
    """The snapshots that stay, and what they need. After `release`, it only ever grows."""

    def __init__(self, node: ConnectedNode, ledger: Ledger | None = None, *, counting: bool = False) -> None:
        self._node = node
        self.pages = Pages(node)
        self._marks = Marks(self.pages, counting=counting)
        self._released_marks = Marks(self.pages, counting=True)
        self._unread_uses = Counter(ledger.uses if ledger else ())
        self.unread = dict(ledger.snapshots if ledger else ())
        """Those that stay on the ledger's word. Their packs are known, but not their slots."""
        self.released: dict[str, Summary] = {}
        self._found: dict[str, Manifest | HistoryLink | Damaged | None] = {}
        self.kept: dict[str, Manifest] = {}

    def load(self, snapshots: Iterable[str]) -> None:
        def read(snapshot: str) -> Manifest | HistoryLink | Damaged | None:
            try:
                return self._node.snapshots.read(snapshot)[0]
            except Damaged as error:
                return error

        # A stub can be replaced at any time; a snapshot changes only when a collector dooms it.
        wanted = sorted(
            snapshot for snapshot in snapshots if not isinstance(self._found.get(snapshot), Manifest)
        )
        self._found.update(zip(wanted, self._node.objects.each(read, wanted), strict=True))
        for manifest in self.manifests(wanted):
            # One that was lost may have been copied back, with other packs.
            if self.unread.get(manifest.link.id) not in (None, Summary.of(manifest)):
                raise Damaged(names.SNAPSHOTS + manifest.link.id, "it is not as the ledger has it")

    def learn(self, snapshots: Iterable[str]) -> None:
        """Load those that the ledger does not stand for."""
        self.load(snapshot for snapshot in snapshots if snapshot not in self.unread)

    def release(self, snapshots: Iterable[str]) -> None:
        """Take the ledger's snapshots among these out of its counts. Call it once."""
        self.load(known := [one for one in snapshots if one in self.unread])
        self.released = {one: self.unread.pop(one) for one in known}
        for snapshot in known:
            if not isinstance(found := self._found[snapshot], Manifest):
                raise Damaged(names.SNAPSHOTS + snapshot, "it cannot be read")
            self._released_marks.add(found)
        self._unread_uses.subtract(self._released_marks.uses())
        if -self._unread_uses:
            raise Damaged(names.CATALOGUES, "the ledger counts too few uses of a pack")
        self._unread_uses = +self._unread_uses

    def has_seen(self, snapshot: str) -> bool:
        """Whether it was loaded, whole or as a stub."""
        return self._found.get(snapshot) is not None

    def manifests(self, snapshots: Iterable[str]) -> list[Manifest]:
        """Return those that were loaded whole."""
        return [found for found in map(self._found.get, snapshots) if isinstance(found, Manifest)]

    def saved_on(self, snapshots: Iterable[str]) -> set[str]:
        """Return the branches on which loaded snapshots were saved."""
        return {manifest.branch for manifest in self.manifests(snapshots)}

    def writer(self, snapshot: str) -> str | None:
        """Return None for a stub, and for a snapshot that does not exist."""
        if summary := self.unread.get(snapshot):
            return summary.writer
        found = self._found[snapshot]
        return (
            found.writer
            if isinstance(found, Manifest)
            else UNREADABLE
            if isinstance(found, Damaged)
            else None
        )

    def keep(self, snapshots: Collection[str], held: Collection[str]) -> None:
        """Mark loaded snapshots. If a held one cannot be read, nothing is known to be garbage."""
        for snapshot in sorted(one for one in snapshots if one not in self.unread):
            found = self._found[snapshot]
            try:
                if found is None:
                    raise Damaged(names.SNAPSHOTS + snapshot, "it is missing")
                if isinstance(found, Damaged):
                    raise found
                if isinstance(found, Manifest) and snapshot not in self.kept:
                    self._marks.add(found)
                    self.kept[snapshot] = found
            except Damaged:
                if snapshot in held:
                    raise

    def slots(self) -> dict[str, int]:
        """Of the snapshots that were marked."""
        return self._marks.by_pack()

    def released_slots(self) -> dict[str, int]:
        return self._released_marks.by_pack()

    def unread_uses(self) -> Counter[str]:
        return self._unread_uses

    def uses(self) -> Counter[str]:
        return self._unread_uses + self._marks.uses()

    def summaries(self) -> dict[str, Summary]:
        return self.unread | {snapshot: Summary.of(manifest) for snapshot, manifest in self.kept.items()}
