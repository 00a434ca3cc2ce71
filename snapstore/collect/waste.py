"""The dead pages in packs that are still needed: how many bytes they take, and which packs to thin."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

from snapstore.collect.reach import Reach
from snapstore.errors import Damaged
from snapstore.formats import names
from snapstore.formats.collection import State
from snapstore.formats.envelope import HEADER_BYTES
from snapstore.formats.table import Table
from snapstore.kernel.locations import set_bits
from snapstore.limits import ID_BYTES
from snapstore.read.marks import Marks
from snapstore.read.pages import Pages
from snapstore.refs.node import ConnectedNode

TOLERATED = 0.05
"""Packs are thinned, the emptiest first, until dead pages are this share of the live ones."""


def bytes_of(table: Table, slots: int) -> int:
    """Return the stored size of some of a pack's pages. Each counts for an equal share of its frame."""
    slots &= table.live
    if slots == table.live:
        return table.offsets[-1] - table.offsets[0] + ID_BYTES * slots.bit_count()
    frames, ends = table.slots.plan(set_bits(slots))
    kept, start = 0.0, 0
    for frame, end in zip(frames, ends, strict=True):
        kept += (table.offsets[frame + 1] - table.offsets[frame]) * (end - start) / table.frame_pages[frame]
        start = end
    return int(kept) + ID_BYTES * slots.bit_count()


def _waste_bytes(table: Table, needed: int) -> int:
    return 0 if needed == table.live else HEADER_BYTES + bytes_of(table, table.live) - bytes_of(table, needed)


def choose_thinning(
    node: ConnectedNode, state: State, pages: Pages, needed: Mapping[str, int]
) -> tuple[dict[str, int], dict[str, int]]:
    """Return the waste of the packs to thin, and of the rest. `needed` must have all their live slots."""
    catalogue = node.handshake.catalogue(state)

    def weigh(pack: str) -> tuple[float, int, int, str]:
        """Return (urgency, waste, size, pack); from an urgency of a half, it is thinned regardless."""
        with suppress(Damaged):
            table, thinned = pages.store.table(pack), catalogue.thinned(pack)
            if thinned is None or table.thinned < thinned:
                table = pages.store.current_table(pack)
            size = table.offsets[-1] + ID_BYTES * table.live.bit_count()
            waste = _waste_bytes(table, needed[pack])
            # Saves cannot use a pack whose thinning was cut short, and a lost one may be sound once thinned.
            unusable = thinned is None or table.thinned < thinned or (pack in state.lost and waste > 0)
            return 1 if unusable else waste / size, waste, size, pack
        return 0, 0, 0, pack

    weighed = sorted(node.objects.each(weigh, needed), reverse=True)
    waste_left = sum(waste for _, waste, _, _ in weighed)
    tolerated = TOLERATED * (sum(size for _, _, size, _ in weighed) - waste_left)
    chosen, rest = {}, {}
    for urgency, waste, _, pack in weighed:
        if urgency >= 0.5 or waste_left > tolerated:
            chosen[pack] = waste
            waste_left -= waste
        elif waste:
            rest[pack] = waste
    return chosen, rest


def any_is_unusable(node: ConnectedNode, state: State, pages: Pages, packs: Iterable[str]) -> bool:
    """Whether saves must keep away from one of these packs until it is thinned."""
    catalogue = node.handshake.catalogue(state)
    epochs = {pack: catalogue.thinned(pack) for pack in packs}
    # Each collection finishes the thinning of the one before, so only the last can have left any undone.
    lately = [pack for pack, epoch in epochs.items() if epoch == catalogue.epoch]
    if None in epochs.values() or not state.lost.isdisjoint(epochs):
        return True
    return any(
        table.thinned < catalogue.epoch for table in node.objects.each(pages.store.current_table, lately)
    )


def estimate_new_waste(
    node: ConnectedNode, reach: Reach, packs: Collection[str], heads: Iterable[str]
) -> dict[str, int]:
    """Return the most bytes that the released snapshots leave dead in packs that unread ones still use.

    Pages count as dead unless a near relative has them, or the snapshot that wrote their pack is alive.
    """
    writers = {summary.writer for summary in reach.summaries().values()}
    doubted = {
        pack: slots
        for pack, slots in reach.released_slots().items()
        if pack in packs and names.marker_of(pack) not in writers
    }
    if not (doubted := _without(doubted, reach.slots())):
        return {}
    released = reach.released
    children = {it.parent: snapshot for snapshot, it in reach.unread.items() if it.parent in released}
    relatives = {*heads, *children.values(), *(it.parent for it in released.values() if it.parent)}
    reach.load(near := relatives & reach.unread.keys())
    marks = Marks(reach.pages)
    for manifest in reach.manifests(sorted(near)):
        marks.add(manifest)
    dead = _without(doubted, marks.by_pack())
    tables = node.objects.each(reach.pages.store.table, dead)
    return {table.pack: bytes_of(table, dead[table.pack]) for table in tables}


def _without(slots: Mapping[str, int], needed: Mapping[str, int]) -> dict[str, int]:
    return {pack: left for pack, bits in slots.items() if (left := bits & ~needed.get(pack, 0))}
