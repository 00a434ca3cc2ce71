"""Fetching the rest of a snapshot behind its faults, so that a resume is never worse than a download.

The snapshot's packs are cut into chunks. First come the neighbours of pages that were just waited for, since
what was written together is read together. Then come the recently written packs, then the chunks in which
the working set lies, and then all others, until half of the node's cache is used.
"""

import heapq
import logging
import threading
import time
from collections.abc import Sequence
from itertools import count

from snapstore.errors import SnapstoreError
from snapstore.formats import names
from snapstore.kernel.buffers import Words
from snapstore.kernel.locations import PACK_SHIFT, distinct, set_bits, split, words
from snapstore.kernel.packs import SlotMarks
from snapstore.limits import PACK_SLOTS
from snapstore.read.maps import batches
from snapstore.read.view import View

_CHUNK_SHIFT = 9
_CHUNK_SLOTS = 1 << _CHUNK_SHIFT
_WORKERS = 4
_MISSES_TO_START = 2
"""A reader that wants one block does not set off a download."""
_NEIGHBOURS = 6
_RECENT_PAGES = 16384
_MOST_SEGMENTS = 8192
_KEPT_SEGMENTS = 1024
_MAY_BE_EVICTED_S = 30
_NEAR, _RECENT, _HOT, _REST = range(4)

log = logging.getLogger(__name__)


class Fill:
    def __init__(self, view: View, images: Sequence[str]) -> None:
        self._view = view
        self._images = images
        self._cache = view.node.object_cache
        self._lock = threading.Lock()
        self._planning = threading.Lock()
        self._slots: dict[int, int] | None = None
        """The slots that the snapshot uses in each chunk, as bits. A chunk is a location >> _CHUNK_SHIFT."""
        self._order: list[int] = []
        self._places: dict[int, int] = {}
        self._queue: list[tuple[int, int, int, int]] = []
        """A heap of (kind, rank, serial, chunk)."""
        self._serial = count()
        self._taken_at: dict[int, float] = {}
        self._misses: list[int] = []
        self._miss_count = 0
        self._hot = words()
        self._last_kind = _NEAR
        self._running = 0
        self._fetched_bytes = 0
        self._closed = False
        if self._cache:
            view.pages.missed = self._missed

    def begin(self, hot: Words) -> None:
        """Say where the working set lies, once it is here. One that predates the snapshot is widened."""
        head_start = self._view.head_start
        with self._lock:
            self._hot = distinct(hot)
            if head_start and not head_start.has_own_hint and self._recent_packs():
                self._last_kind = max(self._last_kind, _RECENT)
                self._start_workers()

    def close(self) -> None:
        self._closed = True
        self._view.pages.missed = None

    def _missed(self, location: int) -> None:
        with self._lock:
            self._misses.append(location >> _CHUNK_SHIFT)
            self._miss_count += 1
            if self._miss_count >= _MISSES_TO_START:
                self._last_kind = _REST
                self._start_workers()

    def _start_workers(self) -> None:
        for _ in range(_WORKERS - self._running):
            self._running += 1
            threading.Thread(target=self._work, name="fill", daemon=True).start()

    def _work(self) -> None:
        pages = self._view.pages
        try:
            with self._planning:
                slots = self._slots or self._plan()
            while (chunk := self._next()) is not None:
                locations = set_bits(slots[chunk], chunk << _CHUNK_SHIFT)
                for span in pages.spans(locations, locations[:], None):
                    fetched_bytes = pages.bring(span, wait_for_others=False)
                    self._fetched_bytes += fetched_bytes
        except SnapstoreError as error:
            # Whoever needs these pages will be told. The next miss starts another worker.
            log.debug("the fill of %s pauses: %s", self._view.manifest.link.id, error)
            with self._lock:
                self._running -= 1

    def _next(self) -> int | None:
        """Take the most urgent chunk. With none, the worker is counted as ended."""
        with self._lock:
            while self._misses:
                self._queue_neighbours(self._misses.pop(0))
            for chunk, start, stop in split(self._hot, _CHUNK_SHIFT):
                self._push(_HOT, start - stop, chunk)
            self._hot = words()
            cache = self._cache
            while self._queue and cache and not (self._closed or cache.refuses):
                kind, _, _, chunk = self._queue[0]
                if kind > (self._last_kind if self._fetched_bytes < cache.limit_bytes // 2 else _NEAR):
                    break
                heapq.heappop(self._queue)
                now, taken_at = time.monotonic(), self._taken_at.get(chunk)
                if taken_at is None or (kind == _NEAR and now - taken_at > _MAY_BE_EVICTED_S):
                    self._taken_at[chunk] = now
                    return chunk
            self._running -= 1
            return None

    def _queue_neighbours(self, chunk: int) -> None:
        if (place := self._places.get(chunk)) is not None:
            for at in range(max(0, place - _NEIGHBOURS // 2), min(place + _NEIGHBOURS + 1, len(self._order))):
                self._push(_NEAR, at - place if at >= place else 2 * (place - at), self._order[at])

    def _push(self, kind: int, rank: int, chunk: int) -> None:
        if chunk in self._places:
            heapq.heappush(self._queue, (kind, rank, -next(self._serial), chunk))

    def _plan(self) -> dict[int, int]:
        view, numbers = self._view, self._view.pages.numbers
        marks, room = SlotMarks(numbers), _MOST_SEGMENTS
        for page_map in map(view.map, self._images):
            occupied = page_map.occupied()[:room]
            room -= len(occupied)
            for indexes in batches(occupied):
                for segment in page_map.segments(indexes, keep=len(occupied) <= _KEPT_SEGMENTS):
                    marks.mark(segment)
        slots, recent = {}, self._recent_packs()
        # The packs of one save have neighbouring ids, in the order in which they were written.
        for pack, bits in sorted(marks.by_pack().items()):
            for first in range(0, PACK_SLOTS, _CHUNK_SLOTS):
                if some := bits >> first & (1 << _CHUNK_SLOTS) - 1:
                    slots[(numbers.number(pack) << PACK_SHIFT | first) >> _CHUNK_SHIFT] = some
        with self._lock:
            self._order = list(slots)
            self._places = {chunk: place for place, chunk in enumerate(self._order)}
            for chunk, place in self._places.items():
                rank = recent.get(numbers.pack(chunk >> PACK_SHIFT - _CHUNK_SHIFT))
                self._push(_REST if rank is None else _RECENT, place if rank is None else rank, chunk)
            self._slots = slots
        return slots

    def _recent_packs(self) -> dict[str, int]:
        """Rank the packs of the latest saves, if those were small: a guest soon rereads what it wrote."""
        counts = guide.packs if (guide := self._view.chain[-1].guide) else {}
        recent: dict[str, int] = {}
        room = _RECENT_PAGES
        by_writer: dict[str, list[str]] = {}
        for pack in counts:
            by_writer.setdefault(names.marker_of(pack), []).append(pack)
        for rank, packs in enumerate(by_writer.values()):
            room -= sum(counts[pack] for pack in packs)
            if room < 0:
                break
            recent |= dict.fromkeys(packs, rank)
        return recent
