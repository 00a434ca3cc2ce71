"""Which slots of which packs some snapshots need."""

from collections import Counter

from snapstore.formats.snapshot import Manifest
from snapstore.kernel.locations import packs_of
from snapstore.kernel.packs import SlotMarks
from snapstore.read.maps import Map, batches
from snapstore.read.pages import Pages


class Marks:
    def __init__(self, pages: Pages, *, counting: bool = False) -> None:
        """Only with `counting` does it know `uses`."""
        self._pages = pages
        self._counting = counting
        self._slots = SlotMarks(pages.numbers)
        self._packs_in: dict[bytes, tuple[int, ...]] = {}
        """By the window of each segment that has been read."""
        self._segment_uses: Counter[bytes] = Counter()
        self._root_uses: Counter[int] = Counter()

    def add(self, manifest: Manifest) -> None:
        """Mark a snapshot's pages, reading only the segments that no earlier one shared."""
        in_roots: list[int] = []
        segments: list[bytes] = []
        for name in manifest.images:
            page_map = Map(self._pages, manifest, name)
            self._slots.mark(page_map.root)
            windows = {page_map.window(index).tobytes(): index for index in page_map.own_occupied()}
            unseen = {index: window for window, index in windows.items() if window not in self._packs_in}
            for indexes in batches(list(unseen)):
                for index, segment in zip(indexes, page_map.own_segments(indexes), strict=True):
                    self._slots.mark(segment)
                    self._packs_in[unseen[index]] = tuple(packs_of(segment)) if self._counting else ()
            if self._counting:
                in_roots += packs_of(page_map.root)
                segments += windows
        # Last, so that a snapshot which cannot be read counts for nothing.
        self._root_uses.update(in_roots)
        self._segment_uses.update(segments)

    def by_pack(self) -> dict[str, int]:
        """Return each needed pack's slots as the bits of a number."""
        return self._slots.by_pack()

    def uses(self) -> Counter[str]:
        """Return how many roots and segments name each pack. Each snapshot adds the same in any company."""
        by_number = self._root_uses.copy()
        for window, uses in self._segment_uses.items():
            for number in self._packs_in[window]:
                by_number[number] += uses
        return Counter({self._pages.numbers.pack(number): uses for number, uses in by_number.items()})
