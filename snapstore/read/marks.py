"""Which slots of which packs some snapshots need."""

from snapstore.formats.snapshot import Manifest
from snapstore.kernel.packs import SlotMarks
from snapstore.read.maps import Map, batches
from snapstore.read.pages import Pages


class Marks:
    def __init__(self, pages: Pages) -> None:
        self._pages = pages
        self._slots = SlotMarks(pages.numbers)
        self._seen: set[bytes] = set()

    def add(self, manifest: Manifest) -> None:
        """Mark a snapshot's pages, reading only the segments that no earlier one shared."""
        for name in manifest.images:
            page_map = Map(self._pages, manifest, name)
            self._slots.mark(page_map.root)
            windows = {page_map.window(index).tobytes(): index for index in page_map.own_occupied()}
            unseen = [index for window, index in windows.items() if window not in self._seen]
            for indexes in batches(unseen):
                for segment in page_map.own_segments(indexes):
                    self._slots.mark(segment)
            self._seen.update(windows)

    def by_pack(self) -> dict[str, int]:
        """Return each needed pack's slots as the bits of a number."""
        return self._slots.by_pack()
