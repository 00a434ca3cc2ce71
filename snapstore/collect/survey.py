"""What a store holds, and what of that is held."""

from collections.abc import Iterable
from typing import NamedTuple

from snapstore.formats import names
from snapstore.formats.branch import Line
from snapstore.refs.node import Node


class PackObjects(NamedTuple):
    tables: dict[str, int]
    """Sizes by pack."""
    data: dict[str, dict[str, int]]
    """Sizes by pack and object name. An interrupted thinning leaves a pack two."""

    def packs(self) -> list[str]:
        return sorted({*self.tables, *self.data})

    def size(self, pack: str) -> int:
        return self.tables.get(pack, 0) + sum(self.data.get(pack, {}).values())


def list_packs(node: Node) -> PackObjects:
    found = PackObjects({}, {})
    for name, size in node.backend.list(names.PACKS):
        if names.is_id(table := name.removeprefix(names.PACKS)):
            found.tables[table] = size
    for name, size in node.objects.listed(names.DATA):
        if pack := names.id_in(name):
            found.data.setdefault(pack, {})[name] = size
    return found


def retained_by(node: Node, lines: Iterable[Line]) -> set[str]:
    walked = node.objects.each(lambda line: list(node.snapshots.retained(line)), dict.fromkeys(lines))
    return {snapshot for some in walked for snapshot in some}


def retained_by_branches(node: Node) -> set[str]:
    return retained_by(node, (line for seen in node.branches.all() for line in seen.branch.lines))
