"""What the branches retain. Only those that may have changed since the ledger are read."""

from collections.abc import Iterable

from snapstore.formats.branch import Line
from snapstore.formats.ledger import Holder, Ledger
from snapstore.formats.snapshot import HistoryLink
from snapstore.refs.node import ConnectedNode
from snapstore.refs.snapshots import Snapshots

SPOT_CHECKS = 16
"""Branches read for no reason. They find a release whose writer crashed before it could tell of it."""


class _History(Snapshots):
    """Walks through the ledger's snapshots without reading them."""

    def __init__(self, node: ConnectedNode, ledger: Ledger) -> None:
        super().__init__(node.objects, None)
        self._stored = node.snapshots
        self._known = ledger.snapshots

    def link(self, snapshot: str) -> HistoryLink:
        known = self._known.get(snapshot)
        return HistoryLink(snapshot, known.parent, known.depth, 0) if known else self._stored.link(snapshot)


class Holders:
    def __init__(self, node: ConnectedNode, ledger: Ledger, *, full: bool) -> None:
        """With `full`, it does not rely on the roster."""
        self._node = node
        self._before = ledger.branches
        self._full = full
        self._history = _History(node, ledger)
        self._suspects = set(node.host.some(sorted(self._before), SPOT_CHECKS))
        self.branches: dict[str, Holder] = {}
        self.changed: set[str] = set()
        """The branches that are not as the ledger has them."""
        self.heads: set[str] = set()
        """Of the branches that were read."""
        self.walked: set[str] = set()
        """What those retain."""

    def look(self, written: Iterable[str] | None, also: Iterable[str] = ()) -> set[str]:
        """Return all that is retained. Without knowing which were `written`, it reads every branch."""
        branches = self._node.branches
        wanted = {*self._suspects, *also}
        if self._before and written is not None:
            wanted.update(written)
            known = {(name, holder.ticket) for name, holder in self._before.items()}
            wanted.update(name for name, _ in known.symmetric_difference(branches.roster.entries()))
        else:
            wanted.update(branches.scan() if self._full else branches.names(), self._before)
        found = branches.read_all(sorted(wanted))
        walks = self._walk(seen.branch.lines for seen in found)
        self.branches = {name: holder for name, holder in self._before.items() if name not in wanted} | {
            seen.name: Holder(seen.branch.ticket or "", walks[seen.branch.lines]) for seen in found
        }
        self.changed = {name for name in wanted if self.branches.get(name) != self._before.get(name)}
        self._suspects = self.changed & self._before.keys()
        self.heads = {seen.line.head for seen in found}
        self.walked = set().union(*walks.values())
        return set().union(*(holder.retained for holder in self.branches.values()))

    def entries(self) -> set[tuple[str, str]]:
        """Return the entries of the roster that a branch carries."""
        return {(name, holder.ticket) for name, holder in self.branches.items()}

    def _walk(self, branches: Iterable[tuple[Line, ...]]) -> dict[tuple[Line, ...], frozenset[str]]:
        distinct = list(dict.fromkeys(branches))
        walks = self._node.objects.each(lambda lines: frozenset(self._history.retained(lines)), distinct)
        return dict(zip(distinct, walks, strict=True))
