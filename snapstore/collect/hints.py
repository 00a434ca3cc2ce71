"""The hints and bundles that no snapshot wants. A mistake here costs a resume only time."""

from collections.abc import Collection
from functools import partial

from snapstore.formats import names
from snapstore.formats.ledger import HintSummary, Ledger
from snapstore.read.hints import read_hint
from snapstore.refs.node import ConnectedNode


class Hints:
    """Make it before the pins are listed.

    A bundle's writer pins its snapshot until the hint is written. Hints are listed again after the pins, so
    either the pin or the hint is seen.
    """

    def __init__(self, node: ConnectedNode, ledger: Ledger) -> None:
        self._node = node
        self._known = dict(ledger.hints)
        self._hints = [found.name for found in node.objects.listed(names.HINTS)]
        self._bundles = dict(node.objects.listed(names.BUNDLES))

    def unwanted(self, wanted: Collection[str]) -> list[str]:
        return [name for name in self._hints if names.id_in(name) not in wanted]

    def unwanted_bundles(self, wanted: Collection[str], pinned: Collection[str]) -> dict[str, int]:
        """Return the sizes of those that no wanted hint names."""
        self.summaries(wanted)
        return {name: size for name, size in self._unnamed().items() if names.id_in(name) not in pinned}

    def summaries(self, wanted: Collection[str]) -> dict[str, HintSummary]:
        """Read the wanted hints that are new, have another size, or may name a new bundle."""
        listed = self._node.objects.listed(names.HINTS) if self._bundles else []
        sizes = {snapshot: size for name, size in listed if (snapshot := str(names.id_in(name))) in wanted}
        self._known = {one: hint for one, hint in self._known.items() if sizes.get(one) == hint.size}
        rewritten = {names.id_in(name) for name in self._unnamed()}
        unread = [snapshot for snapshot in sizes if snapshot not in self._known or snapshot in rewritten]
        found = self._node.objects.each(partial(read_hint, self._node), unread)
        for snapshot, hint in zip(unread, found, strict=True):
            bundles = tuple(bundle.name for bundle in hint.bundles) if hint else ()
            self._known[snapshot] = HintSummary(sizes[snapshot], bundles)
        return self._known

    def _unnamed(self) -> dict[str, int]:
        named = {bundle for hint in self._known.values() for bundle in hint.bundles}
        return {name: size for name, size in self._bundles.items() if name not in named}
