"""Maps: where each page of an image lies.

A segment gives the locations of 4,096 pages. Its bytes are stored as pages themselves, so packs hold
nothing but pages, and the root is just those pages' locations, in a window for each segment.
"""

import threading
from collections.abc import Iterator, Sequence
from functools import cached_property

from snapstore.errors import Damaged
from snapstore.formats import names
from snapstore.formats.snapshot import ImageMap, Manifest
from snapstore.kernel.buffers import Words, filled
from snapstore.kernel.locations import UNCHANGED, ZERO, count_up, groups, joined, overlay, split, take, words
from snapstore.kernel.reader import ImageReader
from snapstore.limits import MIB, PAGE, SEGMENT_PAGES, SEGMENT_SHIFT, WINDOW_PAGES, page_count
from snapstore.local.lru import Lru
from snapstore.read.pages import Pages, Urgency

BATCH_SEGMENTS = 64


def segment_count(size: int) -> int:
    return -(-size // (PAGE * SEGMENT_PAGES))


def segment_length(size: int, index: int) -> int:
    return min(SEGMENT_PAGES, page_count(size) - index * SEGMENT_PAGES)


def batches(indexes: Sequence[int]) -> Iterator[Sequence[int]]:
    return (indexes[at : at + BATCH_SEGMENTS] for at in range(0, len(indexes), BATCH_SEGMENTS))


class Map:
    """Segments that it returns are shared: copy one before changing it."""

    def __init__(self, pages: Pages, manifest: Manifest, image: str, under: "Map | None" = None) -> None:
        """`under` is the parent's map, if this one is staged and has only what changed."""
        self.pages = pages
        self.stored: ImageMap = manifest.images[image]
        self.size = self.stored.size
        self._name = names.SNAPSHOTS + manifest.link.id
        self._under = under
        self._lock = threading.Lock()
        self._reader: ImageReader | None = None
        self._segments: Lru[int, Words] = Lru(32 * MIB)

    @cached_property
    def root(self) -> Words:
        return self._decode(self.stored.root, segment_count(self.size) * WINDOW_PAGES, allow_unchanged=False)

    @property
    def reader(self) -> ImageReader:
        """The native reader, which knows each segment that was loaded with `keep`."""
        with self._lock:
            self._reader = self._reader or ImageReader(
                self.pages.reader, page_count(self.size), self.occupied()
            )
            return self._reader

    def window(self, index: int) -> Words:
        """Return the locations of the pages that hold a segment; none if it is empty."""
        window = self.root[index * WINDOW_PAGES : (index + 1) * WINDOW_PAGES]
        return window[: window.index(ZERO)] if not window[-1] else window

    def own_occupied(self) -> list[int]:
        return [index for index, location in enumerate(self.root[::WINDOW_PAGES]) if location]

    def occupied(self) -> list[int]:
        """Return the segments that may hold more than zeros."""
        return sorted({*self.own_occupied(), *(self._under.occupied() if self._under else ())})

    def own_segments(self, indexes: Sequence[int], urgency: Urgency = "demand") -> list[Words]:
        """Read segments as they are stored, which in the spool leaves pages `UNCHANGED`."""
        windows = [self.window(index) for index in indexes]
        encoded = memoryview(self.pages.read(joined(windows), urgency, keep=False))
        over_parent, segments, start = self.stored.over_parent, [], 0
        for index, window in zip(indexes, windows, strict=True):
            length, stop = segment_length(self.size, index), start + len(window) * PAGE
            if window:
                segments.append(self._decode(encoded[start:stop], length, allow_unchanged=over_parent))
            else:
                segments.append(filled(length, UNCHANGED if over_parent else ZERO))
            start = stop
        return segments

    def segments(
        self, indexes: Sequence[int], urgency: Urgency = "demand", *, keep: bool = True
    ) -> list[Words]:
        found = {index: segment for index in indexes if (segment := self._segments.get(index))}
        if missing := [index for index in indexes if index not in found]:
            loaded = self.own_segments(missing, urgency)
            if self._under:
                loaded = list(map(overlay, loaded, self._under.segments(missing, urgency, keep=False)))
            found.update(zip(missing, loaded, strict=True))
            for index in missing if keep else ():
                self._segments.put(index, found[index], 8 * SEGMENT_PAGES)
                self.reader.add(index, found[index])
        return [found[index] for index in indexes]

    def scan(self) -> Iterator[tuple[Words, Words]]:
        """Yield (page numbers, locations), which the caller may change, for each occupied segment."""
        for indexes in batches(self.occupied()):
            for index, segment in zip(indexes, self.segments(indexes, keep=False), strict=True):
                yield count_up(index * SEGMENT_PAGES, len(segment)), segment[:]

    def between(self, first: int, stop: int, urgency: Urgency) -> Words:
        """Return the locations of a range of pages."""
        index, start = divmod(first, SEGMENT_PAGES)
        if start + stop - first <= SEGMENT_PAGES and (segment := self._segments.get(index)):
            self.reader.add(index, segment)  # It may have lost its place there.
            return segment[start : start + stop - first]
        return self.locate(count_up(first, stop - first), urgency)

    def locate(self, numbers: Words, urgency: Urgency = "demand") -> Words:
        """Return the locations of sorted page numbers, all inside the image."""
        parts, locations = split(numbers, SEGMENT_SHIFT), words()
        for indexes in batches(groups(numbers, SEGMENT_SHIFT)):
            for segment, (index, start, stop) in zip(self.segments(indexes, urgency), parts, strict=False):
                locations += take(segment, numbers[start:stop], index * SEGMENT_PAGES)
        return locations

    def _decode(self, runs: bytes | memoryview, count: int, *, allow_unchanged: bool) -> Words:
        try:
            return self.pages.numbers.decode(runs, count, allow_unchanged=allow_unchanged)
        except ValueError:
            raise Damaged(self._name, "one of its maps is malformed") from None
