"""Choosing hot pages to store again together.

Each checkpoint leaves a few pages of the working set in a pack of its own, and a cold resume pays two
requests for each such pack. Gathering them now and then keeps that cost from growing with history.
"""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from snapstore.kernel.buffers import Words
from snapstore.kernel.locations import PACK_SHIFT, distinct, joined, keep_stored, packs_of, sort, split
from snapstore.limits import SEGMENT_SHIFT
from snapstore.read.image import located
from snapstore.read.maps import Map

EVERY_DEPTH = 16
_BUDGET_PAGES = 4096
_WORTH_A_REQUEST_PAGES = 128
"""A pack with this many hot pages is left alone, so forks keep sharing their template's pages."""
_TOLERATED_PACKS = 6


class Scattered(NamedTuple):
    pages: Words
    """To be stored again."""
    anchors: Words
    """One page of each hot segment, so that those are stored again as well."""


def scattered(maps: Mapping[str, Map], working_set: Mapping[str, Words]) -> dict[str, Scattered]:
    hot = {name: located(maps[name], pages) for name, pages in working_set.items() if name in maps}
    counts: Counter[int] = Counter()
    anchors = {}
    for name, (numbers, locations) in hot.items():
        segments = list(split(numbers, SEGMENT_SHIFT))
        anchors[name] = distinct(numbers[start] for _, start, _ in segments)
        counts.update(packs_of(joined(maps[name].window(index) for index, _, _ in segments)))
        keep_stored(locations, numbers)
        sort(locations, numbers)
        counts.update({pack: stop - start for pack, start, stop in split(locations, PACK_SHIFT)})
    chosen, budget = set(), _BUDGET_PAGES
    for count, pack in sorted(
        (count, pack) for pack, count in counts.items() if count < _WORTH_A_REQUEST_PAGES
    ):
        if (budget := budget - count) >= 0:
            chosen.add(pack)
    if len(chosen) <= _TOLERATED_PACKS:
        return {}
    return {
        name: Scattered(
            distinct(
                joined(
                    numbers[start:stop]
                    for pack, start, stop in split(locations, PACK_SHIFT)
                    if pack in chosen
                )
            ),
            anchors[name],
        )
        for name, (numbers, locations) in hot.items()
    }
