"""Choosing small packs to merge, so that reading a snapshot costs the same at any depth.

Each checkpoint leaves a few lasting pages in a pack of its own, and a cold reader pays two requests for each
pack. So every few saves, the pages that the smallest packs still hold are stored again together. A page moves
only into a pack that is at least four times as full, which bounds how often it moves. Merges are paid from a
credit that each save earns in proportion to its own bytes.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

from snapstore.formats import names
from snapstore.formats.guide import MOST_PACKS
from snapstore.formats.hint import Hint
from snapstore.formats.snapshot import Manifest
from snapstore.kernel.buffers import Words
from snapstore.kernel.locations import distinct, joined, packs_of, take, words
from snapstore.kernel.packs import PackCounts, PackSet
from snapstore.limits import ID_BYTES, MIB, PAGE, SEGMENT_PAGES
from snapstore.read.image import inside
from snapstore.read.maps import Map, batches
from snapstore.read.packs import WouldWait
from snapstore.read.pages import Pages

EVERY_DEPTH = 8
EARNED_SHARE = 0.22
MOST_CREDIT_BYTES = 16 * MIB
_SMALL_PACK_PAGES = 2048
"""A fuller pack is worth its requests. Leaving it alone keeps forks sharing their template's pages."""
_FEW_HOT_PAGES = 256
_LEAST_PACKS = 4
_MOST_PAGES = 8192
_MOST_SEGMENTS = 2048


class Merge(NamedTuple):
    hot: Words
    """The locations to store again that are in the working set. They go first."""
    cold: Words
    emptied: set[int]
    """The numbers of the packs that will hold nothing of the new snapshot."""
    pages: dict[str, Words]
    """The pages of each image that move, and one of each segment whose own pages do."""
    census: dict[str, int] | None
    """How many pages the base has in each other pack, if all its maps were read."""


def is_due(base: Manifest) -> bool:
    if (base.link.depth + 1) % EVERY_DEPTH:
        return False
    counts = base.guide.packs.values() if base.guide else None
    return (
        counts is None
        or len(counts) == MOST_PACKS
        or sum(n < _SMALL_PACK_PAGES for n in counts) > _LEAST_PACKS
    )


class Planner:
    def __init__(
        self, pages: Pages, base: Manifest, maps: Mapping[str, Map], lost: Collection[str], credit_bytes: int
    ) -> None:
        """`maps` are those of the base that the new snapshot builds on. `lost` packs cannot be read."""
        self._pages = pages
        self._base = base
        self._maps = maps
        self._lost = lost
        self._credit_bytes = credit_bytes
        self._segments = [(name, index) for name, page_map in maps.items() for index in page_map.occupied()]
        self._is_whole = len(self._segments) <= _MOST_SEGMENTS
        if not self._is_whole:
            turns = -(-len(self._segments) // _MOST_SEGMENTS)
            start = base.link.depth // EVERY_DEPTH % turns * _MOST_SEGMENTS
            self._segments = self._segments[start : start + _MOST_SEGMENTS]
        self._windows = {(name, index): maps[name].window(index) for name, index in self._segments}
        # Map pages compress to about half.
        self._segment_bytes = sum(map(len, self._windows.values())) * PAGE // 2 // max(1, len(self._segments))

    def plan(self, hint: Hint) -> Merge:
        """Hot pages have the first call on the credit, since a resume needs all their packs at once."""
        numbers, maps = self._pages.numbers, self._maps
        hot = {name: inside(hint.pages.get(name, ()), page_map.size) for name, page_map in maps.items()}
        hot_locations = {name: maps[name].locate(some) for name, some in hot.items()}
        all_hot = distinct(joined(hot_locations.values()))
        # A page that a bundle holds costs a resume nothing where it is.
        self._pages.bundles.use(hint.bundles)
        gathered = self._choose(self._count([self._pages.unbundled(all_hot)]), _FEW_HOT_PAGES)
        counts = self._count(chain((segment for *_, segment in self._scan()), self._windows.values()))
        emptied = self._choose(counts, _SMALL_PACK_PAGES)

        in_gathered, in_emptied = PackSet(numbers, gathered), PackSet(numbers, emptied)
        pages = {name: take(hot[name], in_gathered.select(hot_locations[name], 0)) for name in maps}
        cold = words()
        for name, index, segment in self._scan() if emptied else ():
            pages[name] += (found := in_emptied.select(segment, index * SEGMENT_PAGES))
            cold += take(segment, found, index * SEGMENT_PAGES)
            if not emptied.isdisjoint(packs_of(self._windows[name, index])):
                pages[name].append(index * SEGMENT_PAGES)
        moved_hot = take(all_hot, PackSet(numbers, gathered | emptied).select(all_hot, 0))
        census = {numbers.pack(number): count for number, count in counts.items() if number not in emptied}
        pages = {name: distinct(some) for name, some in pages.items()}
        return Merge(moved_hot, cold, emptied, pages, census if self._is_whole else None)

    def _scan(self) -> Iterator[tuple[str, int, Words]]:
        for name, page_map in self._maps.items():
            for indexes in batches([index for image, index in self._segments if image == name]):
                for index, segment in zip(indexes, page_map.segments(indexes, keep=False), strict=True):
                    yield name, index, segment

    def _count(self, parts: Iterable[Words]) -> dict[int, int]:
        counts = PackCounts(self._pages.numbers)
        for locations in parts:
            counts.add(locations)
        return counts.by_number()

    def _choose(self, counts: dict[int, int], below: int) -> set[int]:
        """Take as many of the packs with the fewest pages as the credit pays for, and spend it."""
        smallest = sorted((count, n) for n, count in counts.items() if count < below and self._may_move(n))
        taken = total = data_bytes = spent_bytes = 0
        for place, (count, number) in enumerate(smallest, 1):
            total += count
            data_bytes += count * self._page_bytes(number)
            # Moving pages rewrites their segments.
            map_bytes = min(len(self._segments), max(place, total // 4)) * self._segment_bytes
            if data_bytes + map_bytes > self._credit_bytes or total > _MOST_PAGES:
                # If much of the credit would go on maps, a later, larger merge makes better use of it.
                if self._credit_bytes < min(4 * map_bytes, MOST_CREDIT_BYTES // 2):
                    return set()
                break
            if _LEAST_PACKS * count <= total:
                taken, spent_bytes = place, data_bytes + map_bytes
        self._credit_bytes -= spent_bytes
        return {number for _, number in smallest[:taken]}

    def _may_move(self, number: int) -> bool:
        """Most of what the parent wrote is about to be overwritten."""
        pack = self._pages.numbers.pack(number)
        return names.marker_of(pack) != self._base.writer and pack not in self._lost

    def _page_bytes(self, number: int) -> int:
        with suppress(WouldWait):
            table = self._pages.table(number, wait=False)
            return ID_BYTES + table.offsets[-1] // max(1, table.live.bit_count())
        return PAGE // 2
