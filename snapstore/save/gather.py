"""Choosing scattered pages to store again together.

Each checkpoint leaves a few lasting pages in a pack of its own, and a cold resume pays two requests for
each such pack. Gathering them now and then keeps that cost from growing with history.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

from snapstore.kernel.buffers import Words
from snapstore.kernel.locations import (
    PACK_SHIFT,
    count_up,
    distinct,
    groups,
    joined,
    keep_stored,
    packs_of,
    sort,
    split,
    words,
)
from snapstore.limits import SEGMENT_PAGES, SEGMENT_SHIFT
from snapstore.read.image import inside
from snapstore.read.maps import Map, segment_length
from snapstore.read.pages import Pages

EVERY_DEPTH = 16
_BUDGET_PAGES = 4096
_WORTH_A_REQUEST_PAGES = 128
"""A pack with this many wanted pages is left alone, so forks keep sharing their template's pages."""
_SMALL_PACK_SLOTS = 4096
_TOLERATED_PACKS = 6
_MOST_SEGMENTS = 128

_ByPack = dict[int, dict[str, Words]]
"""Page numbers, by pack and image."""


class Scattered(NamedTuple):
    pages: Words
    """To be stored again."""
    anchors: Words
    """One page of each hot segment, so that those are stored again as well."""


def scattered(
    pages: Pages,
    maps: Mapping[str, Map],
    working_set: Mapping[str, Words],
    touched: Mapping[str, list[int]],
) -> dict[str, Scattered]:
    """Choose among the hot pages, and among what small packs still hold of the `touched` segments.

    The second kind needs no working set, and so also covers pages that turn out to be hot only later.
    """
    hot = {name: inside(working_set.get(name, ()), page_map.size) for name, page_map in maps.items()}
    hot_segments = {name: groups(numbers, SEGMENT_SHIFT) for name, numbers in hot.items()}
    hot_pages = _by_pack(maps, hot)
    for name, indexes in hot_segments.items():
        for pack in packs_of(joined(map(maps[name].window, indexes))):
            hot_pages.setdefault(pack, {})
    near = {name: _pages_of(maps[name], touched[name][:_MOST_SEGMENTS]) for name in maps}
    chosen = [
        *_sparse(hot_pages, lambda _: True),
        *_sparse(_by_pack(maps, near), lambda pack: pages.table(pack).slots.count <= _SMALL_PACK_SLOTS),
    ]
    return {
        name: Scattered(
            distinct(joined(images[name] for images in chosen if name in images)),
            words(index * SEGMENT_PAGES for index in hot_segments[name]),
        )
        for name in (maps if chosen else ())
    }


def _pages_of(page_map: Map, segments: list[int]) -> Words:
    return joined(count_up(index * SEGMENT_PAGES, segment_length(page_map.size, index)) for index in segments)


def _by_pack(maps: Mapping[str, Map], wanted: Mapping[str, Words]) -> _ByPack:
    found: _ByPack = {}
    for name, some in wanted.items():
        numbers, locations = some[:], maps[name].locate(some)
        keep_stored(locations, numbers)
        sort(locations, numbers)
        for pack, start, stop in split(locations, PACK_SHIFT):
            found.setdefault(pack, {})[name] = numbers[start:stop]
    return found


def _sparse(by_pack: _ByPack, qualifies: Callable[[int], bool]) -> list[dict[str, Words]]:
    """Return the pages of the packs that hold the fewest, within the budget, if there are many such packs."""
    counts = Counter({pack: sum(map(len, images.values())) for pack, images in by_pack.items()})
    chosen, budget = [], _BUDGET_PAGES // 2
    for pack, count in reversed(counts.most_common()):
        if count >= _WORTH_A_REQUEST_PAGES or count > budget:
            break
        if qualifies(pack):
            chosen.append(by_pack[pack])
            budget -= count
    return chosen if len(chosen) > _TOLERATED_PACKS else []
