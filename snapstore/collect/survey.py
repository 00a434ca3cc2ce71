"""What a store holds, and what of that is held."""

from collections.abc import Iterable
from typing import NamedTuple

from snapstore.formats import names
from snapstore.formats.branch import Line
from snapstore.refs.node import ConnectedNode


class PackObjects(NamedTuple):
    tables: dict[str, int]
    """Sizes by pack."""
    data: dict[str, dict[str, int]]
    """Sizes by pack and object name. An interrupted thinning leaves a pack two."""

    def packs(self) -> list[str]:
        return sorted({*self.tables, *self.data})

    def size(self, pack: str) -> int:
        return self.tables.get(pack, 0) + sum(self.data.get(pack, {}).values())


def list_packs(node: ConnectedNode) -> PackObjects:
    found = PackObjects({}, {})
    for name, size in node.backend.list(names.PACKS):
        if names.is_id(table := name.removeprefix(names.PACKS)):
            found.tables[table] = size
    for name, size in node.objects.listed(names.DATA):
        if pack := names.id_in(name):
            found.data.setdefault(pack, {})[name] = size
    return found


def retained_by(node: ConnectedNode, branches: Iterable[tuple[Line, ...]]) -> set[str]:
    """Return what some branches retain, given the lines of each."""
    return set().union(*node.objects.each(node.snapshots.retained, dict.fromkeys(branches)))
