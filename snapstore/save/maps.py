"""Building an image's map as its pages get locations. Only the segments that change are written."""

from bisect import bisect_left
from collections.abc import Callable

from snapstore.errors import Damaged
from snapstore.formats.snapshot import ImageMap
from snapstore.kernel.buffers import Bytes, Words, filled
from snapstore.kernel.locations import UNCHANGED, ZERO, count_up, joined, put, split, words
from snapstore.kernel.packs import PackNumbers
from snapstore.limits import PAGE, SEGMENT_PAGES, SEGMENT_SHIFT, WINDOW_PAGES
from snapstore.read.maps import Map, batches, segment_count, segment_length

_HELD_CHANGES = 1 << 17
_HELD_MAP_PAGES = 2048


class _Changes:
    """Rising page numbers with their new locations."""

    def __init__(self, numbers: Words, locations: Words) -> None:
        self.numbers = numbers
        self.locations = locations

    def pop_below(self, page: int) -> dict[int, tuple[Words, Words]]:
        """Remove the changes before a page, and return them by segment."""
        count = bisect_left(self.numbers, page)
        numbers, locations = self.numbers[:count], self.locations[:count]
        del self.numbers[:count], self.locations[:count]
        return {
            index: (numbers[start:stop], locations[start:stop])
            for index, start, stop in split(numbers, SEGMENT_SHIFT)
        }


class MapWriter:
    def __init__(
        self,
        size: int,
        numbers: PackNumbers,
        store_pages: Callable[[Bytes], Words],
        *,
        base: Map | None,
        patch_base: bool,
        over_parent: bool,
        can_share: Callable[[Words], bool],
    ) -> None:
        """Pages that get no location are the base's with `patch_base`, left open with `over_parent`,
        and else zeros. `can_share` says whether a segment of the base may stay in the pages it has.
        """
        self._size = size
        self._numbers = numbers
        self._store_pages = store_pages
        self._base = base
        self._patch_base = patch_base
        self._over_parent = over_parent
        self._can_share = can_share
        self.root = base.root[:] if base and patch_base else filled(segment_count(size) * WINDOW_PAGES)
        self._stored_pages = base.stored.stored_pages if base and patch_base else 0
        self._moved = _Changes(words(), words())
        self._changed = _Changes(words(), words())
        self.written_segments = 0
        self.moved_segments = 0
        """Those among the written ones in which no page changed."""
        self._encoded = bytearray()
        self._root_places: list[Words] = []

    def base_locations(self, numbers: Words) -> Words | None:
        """Say where the base has these pages, for a full save to compare with."""
        if self._patch_base or not self._base:
            return None
        try:
            return self._base.locate(numbers)
        except Damaged:
            self._base = None  # A full save can do without it, and must: it is the way back to health.
            return None

    def move(self, numbers: Words, locations: Words) -> None:
        """Before any `set`, give unchanged pages other locations. Their segments are looked at again."""
        self._moved = _Changes(numbers, locations)

    def set(self, numbers: Words, locations: Words) -> None:
        self._changed.numbers += numbers
        self._changed.locations += locations
        if len(self._changed.numbers) >= _HELD_CHANGES:
            self._encode_below(numbers[-1] - numbers[-1] % SEGMENT_PAGES)

    def finish(self) -> ImageMap:
        self._encode_below(segment_count(self._size) * SEGMENT_PAGES)
        self._store_encoded()
        return ImageMap(self._size, self._stored_pages, self._numbers.encode(self.root), self._over_parent)

    def _encode_below(self, page: int) -> None:
        layers = [self._moved.pop_below(page), self._changed.pop_below(page)]
        for indexes in batches(sorted({*layers[0], *layers[1]})):
            olds = self._base.segments(indexes, keep=False) if self._base else [None] * len(indexes)
            for index, old in zip(indexes, olds, strict=True):
                empty = filled(segment_length(self._size, index), UNCHANGED if self._over_parent else ZERO)
                segment = (old if old and self._patch_base else empty)[:]
                for layer in layers:
                    if index in layer:
                        self._stored_pages += put(segment, *layer[index], index * SEGMENT_PAGES)
                window = words()
                if self._base and segment == old and self._can_share(shared := self._base.window(index)):
                    window = shared
                elif segment != empty:
                    self._queue(index, self._numbers.encode(segment))
                    self.written_segments += 1
                    self.moved_segments += index not in layers[1]
                start = index * WINDOW_PAGES
                self.root[start : start + WINDOW_PAGES] = window + filled(WINDOW_PAGES - len(window))
            if len(self._encoded) >= _HELD_MAP_PAGES * PAGE:
                self._store_encoded()

    def _queue(self, index: int, runs: bytes) -> None:
        self._encoded += runs
        self._encoded += bytes(-len(runs) % PAGE)
        self._root_places.append(count_up(index * WINDOW_PAGES, -(-len(runs) // PAGE)))

    def _store_encoded(self) -> None:
        if self._encoded:
            put(self.root, joined(self._root_places), self._store_pages(self._encoded))
            self._encoded, self._root_places = bytearray(), []
