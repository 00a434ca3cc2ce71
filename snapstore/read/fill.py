"""Fetching the rest of a snapshot behind its faults, so that a resume is never worse than a download.

The snapshot's packs are cut into chunks, and each has a score that guesses how soon it is needed. A page
that a reader had to wait for raises the scores around it, both in its image and in its pack. Chunks that
hold hot or recently written pages start with a score. All others follow, until half of the cache is used.
"""

import heapq
import logging
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from snapstore.errors import Damaged, SnapstoreError
from snapstore.formats import names
from snapstore.kernel.buffers import Words
from snapstore.kernel.locations import PACK_SHIFT, distinct, groups, joined, set_bits, words
from snapstore.kernel.packs import SlotMarks
from snapstore.limits import SEGMENT_PAGES, page_count
from snapstore.read.maps import Map, batches
from snapstore.read.packs import WouldWait
from snapstore.read.view import View

_CHUNK_SHIFT = 8
"""A chunk is numbered by its locations, shifted by this much."""
_CHUNK_SLOTS = 1 << _CHUNK_SHIFT
_CHUNKS_IN_A_REQUEST = 4
_WORKERS = 8
_NEAR_CHUNKS = 16
_NEAR_PAGES = 256
_BEHIND = 0.3
"""What lies before a missed page scores this share of what lies after it."""
_LIKELY = 0.4
"""The score of a hot or recent chunk. That of a missed page's own chunk is ten times as high."""
_NEAR = 0.05
_RECENT_PAGES = 8192
_MOST_SEGMENTS = 8192
_KEPT_SEGMENTS = 1024
_MAY_BE_EVICTED_S = 30

log = logging.getLogger(__name__)


class Fill:
    def __init__(self, view: View, images: Sequence[str]) -> None:
        self._view = view
        self._images = images
        self._cache = view.node.object_cache
        self._lock = threading.Lock()
        self._planning = threading.Lock()
        self._chunks: list[tuple[int, int]] = []
        """(chunk, the snapshot's slots in it as bits), in the order in which they were written."""
        self._places: dict[int, int] | None = None
        self._scores: list[float] = []
        self._queue: list[tuple[float, int]] = []
        """A heap of (-score, place). A place whose score has risen is in it again."""
        self._taken_at: dict[int, float] = {}
        self._misses: list[tuple[Map, int, int]] = []
        self._hot = words()
        # A reader that wants one block of a snapshot should not set off a download.
        self._misses_to_start = 2
        self._holds_back = False
        self._running = 0
        self._fetched_bytes = 0
        self._paused = False
        self._closed = False
        if self._cache:
            view.pages.missed = self._missed

    @contextmanager
    def behind(self, hot: Words) -> Iterator[None]:
        """Leave the link to a working set meanwhile, but for what lies right beside a miss.

        Afterwards the recently written pages follow, and the first miss starts the rest.
        """
        with self._lock:
            self._misses_to_start -= bool(hot)
            self._holds_back = True
        try:
            yield
        finally:
            with self._lock:
                self._holds_back, self._hot = False, distinct(hot)
                if self._misses_to_start <= 0 or self._recent_packs():
                    self._start_workers()

    def close(self) -> None:
        self._closed = True
        self._view.pages.missed = None

    def _missed(self, page_map: Map, page: int, location: int) -> None:
        with self._lock:
            self._misses.append((page_map, page, location))
            self._misses_to_start -= 1
            self._paused = False
            if self._misses_to_start <= 0:
                self._start_workers()

    def _start_workers(self) -> None:
        """Each starts the next, so that the reader who missed waits for only one to start."""
        if self._cache and self._running < _WORKERS:
            self._running += 1
            threading.Thread(target=self._work, name="fill", daemon=True).start()

    def _work(self) -> None:
        pages = self._view.pages
        try:
            with self._planning:
                if self._places is None:
                    self._plan()
            while chunks := self._next():
                locations = joined(set_bits(bits, chunk << _CHUNK_SHIFT) for chunk, bits in chunks)
                for span in pages.spans(locations, locations[:], None):
                    fetched_bytes = pages.bring(span, wait_for_others=False)
                    self._fetched_bytes += fetched_bytes
        except SnapstoreError as error:
            # Whoever needs these pages will be told. The next miss starts the fill again.
            log.debug("the fill of %s pauses: %s", self._view.manifest.link.id, error)
            with self._lock:
                self._running -= 1
                self._paused = not isinstance(error, Damaged)

    def _next(self) -> list[tuple[int, int]]:
        """Take the best chunk and the good ones after it. With none, the worker is counted as ended."""
        with self._lock:
            if started := self._misses_to_start <= 0:
                for chunk in groups(self._hot, _CHUNK_SHIFT):
                    self._raise(chunk, _LIKELY)
                for miss in self._misses:
                    for chunk, score in self._around(*miss):
                        self._raise(chunk, score)
                self._hot, self._misses = words(), []
            while self._queue and self._queue[0][1] in self._taken_at:
                heapq.heappop(self._queue)
            cache = self._cache
            if self._queue and cache and not (self._closed or self._paused or cache.refuses):
                score, first = -self._queue[0][0], self._queue[0][1]
                has_room = started and self._fetched_bytes < cache.limit_bytes // 2
                if score >= (2 * _LIKELY if self._holds_back else 0 if has_room else _NEAR):
                    self._start_workers()
                    return [self._chunks[place] for place in self._take(first, score / 2)]
            self._running -= 1
            return []

    def _take(self, first: int, least_score: float) -> Iterator[int]:
        for place in range(first, min(first + _CHUNKS_IN_A_REQUEST, len(self._chunks))):
            apart = (self._chunks[place][0] ^ self._chunks[first][0]) >> PACK_SHIFT - _CHUNK_SHIFT
            if apart or place in self._taken_at or self._scores[place] < least_score:
                return
            self._taken_at[place] = time.monotonic()
            yield place

    def _around(self, page_map: Map, page: int, location: int) -> Iterator[tuple[int, float]]:
        """Yield (chunk, score). Scores fall with the square of the distance."""
        if (place := (self._places or {}).get(location >> _CHUNK_SHIFT)) is not None:
            for at in range(max(0, place - _NEAR_CHUNKS), min(place + _NEAR_CHUNKS + 1, len(self._chunks))):
                yield self._chunks[at][0], (1 if at >= place else _BEHIND) / (1 + abs(at - place)) ** 2
        start = page - page % SEGMENT_PAGES
        first = max(start, page - _NEAR_PAGES)
        stop = min(start + SEGMENT_PAGES, page + _NEAR_PAGES, page_count(page_map.size))
        best: dict[int, float] = {}
        with suppress(WouldWait, SnapstoreError):
            for at, found in enumerate(page_map.between(first, stop, "nowait"), first):
                score = (3 if at >= page else 3 * _BEHIND) / (1 + abs(at - page) / 32) ** 2
                if score > best.get(found >> _CHUNK_SHIFT, 0):
                    best[found >> _CHUNK_SHIFT] = score
        yield from best.items()

    def _raise(self, chunk: int, score: float) -> None:
        if (place := (self._places or {}).get(chunk)) is None:
            return
        if score >= _NEAR and time.monotonic() - self._taken_at.get(place, float("inf")) > _MAY_BE_EVICTED_S:
            del self._taken_at[place]
            self._scores[place] = 0
        if place not in self._taken_at:
            self._scores[place] += score
            heapq.heappush(self._queue, (-self._scores[place], place))

    def _plan(self) -> None:
        view, numbers = self._view, self._view.pages.numbers
        marks, room = SlotMarks(numbers), _MOST_SEGMENTS
        for page_map in map(view.map, self._images):
            occupied = page_map.occupied()[:room]
            room -= len(occupied)
            for indexes in batches(occupied):
                for segment in page_map.segments(indexes, keep=len(occupied) <= _KEPT_SEGMENTS):
                    marks.mark(segment)
        chunks, scores, recent = [], [], self._recent_packs()
        # The packs of one save have neighbouring ids, in the order in which they were written.
        for pack, bits in sorted(marks.by_pack().items()):
            start = numbers.number(pack) << PACK_SHIFT
            for first in range(0, bits.bit_length(), _CHUNK_SLOTS):
                if some := bits >> first & (1 << _CHUNK_SLOTS) - 1:
                    chunks.append(((start | first) >> _CHUNK_SHIFT, some))
                    scores.append(_LIKELY if pack in recent else 0)
        with self._lock:
            self._chunks, self._scores = chunks, scores
            self._queue = sorted((-score, place) for place, score in enumerate(scores))
            self._places = {chunk: place for place, (chunk, _) in enumerate(chunks)}

    def _recent_packs(self) -> set[str]:
        """The packs of the latest saves, if those were small: a guest soon reads again what it wrote."""
        guide, head_start = self._view.chain[-1].guide, self._view.head_start
        if not (guide and head_start and head_start.lacks_own_hint):
            return set()
        by_writer: dict[str, list[str]] = {}
        for pack in guide.packs:
            by_writer.setdefault(names.marker_of(pack), []).append(pack)
        recent, room = set(), _RECENT_PAGES
        for packs in by_writer.values():
            if (room := room - sum(guide.packs[pack] for pack in packs)) < 0:
                break
            recent.update(packs)
        return recent
