"""Writing a snapshot's guide from its parent's, with no request."""

from collections.abc import Mapping
from contextlib import suppress

from snapstore.errors import Damaged
from snapstore.formats.guide import MOST_PACKS, Guide, MapRange
from snapstore.formats.table import Table
from snapstore.kernel.buffers import Words
from snapstore.kernel.locations import PACK_SHIFT, distinct, split
from snapstore.limits import MIB
from snapstore.read.packs import WouldWait
from snapstore.read.pages import Pages, plan

_NEWEST_PACKS = 16
_MOST_RANGE_BYTES = 2 * MIB


def next_guide(
    pages: Pages,
    counts: Mapping[str, int],
    order: list[str],
    roots: Words,
    new_tables: Mapping[str, Table],
    known_ranges: Mapping[str, MapRange],
) -> Guide:
    """`counts` gives the snapshot's pages by pack. `order` lists some of those packs, the newest first."""
    roots = distinct(roots)
    map_pages = {
        pages.numbers.pack(number): roots[start:stop]
        for number, start, stop in split(roots, PACK_SHIFT)
        if number
    }
    counts = {pack: len(some) for pack, some in map_pages.items()} | dict(counts)
    by_size = sorted(counts, key=lambda pack: (-counts[pack], pack))
    packs = [pack for pack in dict.fromkeys([*order, *by_size]) if pack in counts]
    wanted = [*packs[:_NEWEST_PACKS], *(pack for pack in by_size if pack in map_pages), *by_size]
    kept = set(list(dict.fromkeys(wanted))[:MOST_PACKS])
    ranges = {}
    for pack in kept & map_pages.keys():
        with suppress(Damaged, WouldWait):
            ranges[pack] = known_ranges.get(pack) or _range(
                new_tables.get(pack) or pages.store.table(pack, wait=False), map_pages[pack]
            )
    return Guide(
        {pack: counts[pack] for pack in packs if pack in kept},
        {
            pack: found
            for pack, found in sorted(ranges.items())
            if found.stop - found.start <= _MOST_RANGE_BYTES
        },
    )


def _range(table: Table, locations: Words) -> MapRange:
    frames = plan(table, locations)[0]
    return MapRange(table.generation, table.offsets[frames[0]], table.offsets[frames[-1] + 1])
