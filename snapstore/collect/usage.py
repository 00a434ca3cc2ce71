"""How many stored bytes some branches hold, and how many nothing else holds."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from snapstore.collect.reach import Reach
from snapstore.collect.survey import retained_by
from snapstore.collect.waste import bytes_of
from snapstore.errors import Damaged, InvalidInput
from snapstore.formats.branch import Line
from snapstore.read.pages import Pages
from snapstore.refs.node import ConnectedNode
from snapstore.results import Usage

_ATTEMPTS = 3


def usage(
    node: ConnectedNode, groups: Mapping[str, Collection[str]] | None, pins: bool = False
) -> dict[str, Usage]:
    """With no groups, each branch is one. With `pins`, so is each pinned snapshot."""
    counts = Counter(name for group in (groups or {}).values() for name in set(group))
    if twice := [name for name, count in counts.items() if count > 1]:
        raise InvalidInput(f"branch {twice[0]!r} is in two groups")
    attempts_left = _ATTEMPTS
    while True:
        before = node.handshake.read()[0].catalogue
        try:
            return _measure(node, groups, pins)
        except Damaged:
            # Nothing is pinned meanwhile, so gc may have removed what was released since it was listed.
            attempts_left -= 1
            if not attempts_left or node.handshake.read()[0].catalogue == before:
                raise


def _measure(
    node: ConnectedNode, groups: Mapping[str, Collection[str]] | None, pins: bool
) -> dict[str, Usage]:
    lines = {seen.name: seen.branch.lines for seen in node.branches.all()}
    groups = {name: [name] for name in lines} if groups is None else groups
    held = {label: _slots(node, [lines.pop(name, ()) for name in group]) for label, group in groups.items()}
    if pins:
        held |= {snapshot: _slots(node, [], [snapshot]) for snapshot in sorted(node.pins.pinned()[0])}
    # The pins of readers and of staged snapshots come and go, so they count only when pins are asked for.
    others = _slots(
        node, lines.values(), [] if pins else [pin.id for pin in node.pins.all() if pin.kind == "pin"]
    )
    seen, shared = dict(others), dict(others)
    for slots in held.values():
        for pack, bits in slots.items():
            shared[pack] = shared.get(pack, 0) | seen.get(pack, 0) & bits
            seen[pack] = seen.get(pack, 0) | bits
    packs = list({pack for slots in held.values() for pack in slots})
    tables = dict(zip(packs, node.objects.each(Pages(node).store.table, packs), strict=True))
    return {
        label: Usage(
            sum(bytes_of(tables[pack], bits) for pack, bits in slots.items()),
            sum(bytes_of(tables[pack], bits & ~shared[pack]) for pack, bits in slots.items()),
        )
        for label, slots in held.items()
    }


def _slots(
    node: ConnectedNode, branches: Iterable[tuple[Line, ...]], pinned: Collection[str] = ()
) -> dict[str, int]:
    retained, reach = retained_by(node, branches), Reach(node)
    reach.load({*retained, *pinned})
    reach.keep({*retained, *pinned}, retained)
    return reach.slots()
