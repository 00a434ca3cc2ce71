"""Checks gc's ledger against the snapshots that it stands for."""

from collections import Counter

from snapstore.collect.plan import _read_ledger
from snapstore.formats.ledger import Summary
from snapstore.read.marks import Marks
from snapstore.read.pages import Pages


def ledger_of(store):
    node = store._connect()
    return _read_ledger(node, node.handshake.read()[0])


def assert_ledger_is_exact(store):
    """Return whether there is one. Each snapshot is counted alone, so that no shortcut is shared with gc."""
    if not (ledger := ledger_of(store)):
        return False
    node, uses = store._connect(), Counter()
    pages = Pages(node.uncached())
    for snapshot, summary in ledger.snapshots.items():
        manifest, marks = node.snapshots.live(snapshot), Marks(pages, counting=True)
        assert Summary.of(manifest) == summary
        marks.add(manifest)
        assert marks.uses().keys() == marks.by_pack().keys()
        uses += marks.uses()
    assert uses == ledger.uses
    return True
