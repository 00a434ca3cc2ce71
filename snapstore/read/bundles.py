"""Reading bundles: second copies of hot pages, which lie together in the order of their first touch.

A copy is found by its original's location, and what a location holds never changes. So a bundle serves
every snapshot that still has some of its pages, and one that is missing or damaged costs only time.
"""

import logging
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise

from snapstore.backends.objects import Objects
from snapstore.errors import Damaged, SnapstoreError
from snapstore.formats import fields
from snapstore.formats.bundle import BundleIndex
from snapstore.formats.frames import FrameCodec
from snapstore.formats.hint import BundleName
from snapstore.formats.table import Table
from snapstore.kernel.buffers import Words
from snapstore.kernel.locations import PACK_SHIFT, count_up, joined, keep_stored, sort, words
from snapstore.kernel.packs import PackNumbers
from snapstore.kernel.reader import Data, Fetched, Reader
from snapstore.limits import FRAME_PAGES
from snapstore.read.packs import Packs

_DECODED_FRAMES = 512
"""So many of a bundle's first frames are decoded as they arrive. The rest wait in the node's cache."""
_EXPECT_S = 0.5
PARTS_AHEAD = 6
"""Enough to keep a link busy, and few enough that the first parts arrive first."""

log = logging.getLogger(__name__)


class Bundle:
    def __init__(self, named: BundleName, packs: Packs, numbers: PackNumbers) -> None:
        self.named = named
        self.first_copy = numbers.number(named.name[-32:]) << PACK_SHIFT
        """Its slots have locations as a pack's do."""
        self.part_count = len(named.ends) - 1
        self._packs = packs
        self._numbers = numbers
        self._opened: tuple[BundleIndex, Data] | None = None
        self._opening = threading.Lock()
        self._failed = False
        self._bringing = [threading.Lock() for _ in range(self.part_count)]
        self._brought = [not packs.remote] * self.part_count
        self._was_cached = bool(
            packs.cache and self._open_from(packs.cache.read(named.name, 0, named.ends[0]))
        )

    def open(self) -> tuple[BundleIndex, Data] | None:
        """Fetch its index, which comes with the first part. Return None if it cannot be used."""
        with self._opening:
            if not self._opened and not self._failed:
                fetched = self._fetch(0, self.named.ends[1 if self._packs.remote else 0])
                if fetched and self._open_from(bytes(fetched.data[: self.named.ends[0]])):
                    self._decode(0, fetched)
                    self._brought[0] = True
                elif fetched:
                    self._fail("its index is damaged")
        return None if self._failed else self._opened

    def bring(self, part: int) -> None:
        """Have a part on this node. It is requested only once, and without waiting for the index."""
        with self._bringing[part]:
            if not part:
                self.open()
            if self._brought[part] or self._failed:
                return
            if not (self._was_cached and self._opened and not self._opened[1].absent(self._frames(part))):
                fetched = self._fetch(*self.named.ends[part : part + 2])
                if fetched and self.open():
                    self._decode(part, fetched)
            self._brought[part] = True

    def parts_of(self, copies: Words) -> Iterator[tuple[int, int, int]]:
        """Yield (part, start, stop) for each stretch of sorted locations that lies in one of its parts."""
        for part in range(self.part_count):
            frames = self._frames(part)
            start, stop = (
                bisect_left(copies, self.first_copy + at * FRAME_PAGES) for at in (frames.start, frames.stop)
            )
            if start < stop:
                yield part, start, stop

    def _frames(self, part: int) -> range:
        offsets = self._opened[0].offsets if self._opened else [0]
        start, stop = (max(0, bisect_right(offsets, end) - 1) for end in self.named.ends[part : part + 2])
        return range(start, stop)

    def _open_from(self, stored: bytes) -> bool:
        name, objects = self.named.name, self._packs.objects
        with suppress(Damaged):
            index = objects.open(name, partial(BundleIndex, self._numbers, self.named.ends[0]), stored)
            seal = FrameCodec(objects.sealer, name).seal
            self._opened = index, Data(seal, self._packs.path(name), index.slots, index.offsets)
        return self._opened is not None

    def _fetch(self, start: int, stop: int) -> Fetched | None:
        try:
            return self._packs.fetch(self.named.name, start, stop)
        except SnapstoreError as error:
            self._fail(error.cause if isinstance(error, Damaged) else str(error))
            return None

    def _decode(self, part: int, fetched: Fetched) -> None:
        if self._opened and self._packs.remote:
            slots = words(frame * FRAME_PAGES for frame in self._frames(part) if frame < _DECODED_FRAMES)
            self._opened[1].read(slots, slots[:], None, True, fetched)

    def _fail(self, cause: str) -> None:
        if not self._failed:
            self._failed = True
            log.info("pages are read from their packs, and not from %s: %s", self.named.name, cause)


def check_bundle(objects: Objects, named: BundleName) -> int:
    """Read a bundle back from the store, and return its size. One that gc has removed is no damage."""
    if (stored := objects.stored(named.name)) is None:
        return 0
    start, codec = named.ends[0], FrameCodec(objects.sealer, named.name)
    index = objects.open(named.name, partial(BundleIndex, PackNumbers(), start), stored[:start])
    for frame, (pages, span) in enumerate(zip(index.slots.frame_pages, pairwise(index.offsets), strict=True)):
        if not codec.open(frame, stored[slice(*span)], pages):
            raise Damaged(named.name, f"frame {frame} fails its check")
    return len(stored)


def in_turn(parts: list[tuple[Bundle, int]]) -> list[tuple[Bundle, int]]:
    """Order the parts of several bundles so that all advance together."""
    return sorted(parts, key=lambda found: found[1] / found[0].part_count)


class Bundles:
    """The bundles of one open snapshot."""

    def __init__(self, packs: Packs, numbers: PackNumbers, reader: Reader) -> None:
        self._packs = packs
        self._numbers = numbers
        self._reader = reader
        self._known: dict[str, Bundle] = {}
        self._in_use: list[Bundle] = []
        self._outlines: dict[str, bytes] = {}
        self._tables: dict[str, Table] = {}
        self._lock = threading.Lock()
        self.settled = threading.Event()
        """Clear it while bundles are being looked for, so that readers wait a moment for them."""
        self.settled.set()

    def named(self, names: Sequence[BundleName]) -> list[Bundle]:
        """Makes no request."""
        with self._lock:
            for named in names:
                if named.name not in self._known:
                    self._known[named.name] = Bundle(named, self._packs, self._numbers)
            return [self._known[named.name] for named in names]

    def use(self, names: Sequence[BundleName]) -> list[Bundle]:
        """Have the native reader prefer these bundles from now on. Return those that can be read."""
        bundles = self.named(names)
        opened = dict(zip(bundles, self._packs.objects.each(Bundle.open, bundles), strict=True))
        usable = {bundle: found for bundle, found in opened.items() if found}
        with self._lock:
            if list(usable) != self._in_use:
                for bundle, (_, data) in usable.items():
                    self._reader.add(bundle.first_copy >> PACK_SHIFT, data)
                originals = joined(index.originals for index, _ in usable.values())
                copies = joined(count_up(it.first_copy, len(usable[it][0].originals)) for it in usable)
                keep_stored(originals, copies)
                sort(originals, copies)
                self._reader.set_copies(originals, copies)
                self._outlines = {
                    pack: outline for index, _ in usable.values() for pack, outline in index.outlines.items()
                }
                self._in_use = list(usable)
        return list(usable)

    def has_outline(self, pack: str) -> bool:
        return pack in self._outlines

    def outline(self, pack: str) -> Table | None:
        """Return a pack's table without its ids. Like any copy of a table, it may predate a thinning."""
        if pack not in self._tables and (outline := self._outlines.get(pack)):
            with suppress(*fields.MALFORMED):
                self._tables.setdefault(pack, Table(pack, outline, is_outline=True))
        return self._tables.get(pack)

    def parts(self, locations: Words, targets: Words) -> list[tuple[Bundle, int, Words]]:
        """Return (bundle, part, targets) for each part that holds copies of these locations."""
        if not (bundles := self._in_use):
            return []
        copies, targets = self._reader.copies(locations), targets[:]
        sort(copies, targets)
        return [
            (it, part, targets[start:stop]) for it in bundles for part, start, stop in it.parts_of(copies)
        ]

    def bring(self, locations: Words) -> bool:
        """Wait for the parts that hold copies of these locations. Return whether there are any."""
        self.settled.wait(_EXPECT_S)
        parts = self.parts(locations, locations)
        for bundle, part, _ in parts:
            bundle.bring(part)
        return bool(parts)
