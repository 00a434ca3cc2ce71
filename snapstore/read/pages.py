"""From locations to pages, in the order in which they are stored and in few requests."""

from bisect import bisect_left
from collections.abc import Callable, Generator, Iterator
from typing import Literal, NamedTuple, TypeVar

from snapstore.errors import Damaged
from snapstore.formats import names
from snapstore.formats.table import Table
from snapstore.host import CORES, Pool
from snapstore.kernel.buffers import Bytes, Words
from snapstore.kernel.locations import FIRST_STORED, PACK_SHIFT, count_up, keep_stored, sort, split
from snapstore.kernel.packs import PackNumbers
from snapstore.kernel.recycling import page_buffer
from snapstore.limits import FRAME_PAGES, ID_BYTES, KIB, PAGE
from snapstore.read.packs import Packs, WouldWait
from snapstore.refs.node import Node

_R = TypeVar("_R")

Urgency = Literal["demand", "nowait", "background"]
"""`demand` makes its requests at once; `nowait` makes none; `background` starts no thread."""

_REMOTE_GAP_BYTES = 192 * KIB
"""Skipping this much inside a request costs about the processor time of another request."""
_LOCAL_GAP_BYTES = 16 * KIB
_AHEAD_BYTES = 256 * KIB
_REMOTE_SPAN_PAGES = 1024
_LOCAL_SPAN_PAGES = 512
_SPAN_BYTES = 4096 * KIB
_REMOTE_SPANS_AHEAD = 16
_SCAN_PAGES = 64
_ZERO_PAGE = bytes(PAGE)


class Span(NamedTuple):
    """Wanted pages that one request can fetch."""

    packs: Packs
    table: Table
    locations: Words
    targets: Words


class Pages:
    def __init__(self, node: Node) -> None:
        self._node = node
        self.numbers = PackNumbers()
        self.store = Packs(node.objects, node.object_cache, node.tables)
        self._spooled: dict[str, Packs] = {}
        self._sources: dict[int, tuple[str, Packs]] = {}
        self._prefetches: list[None] = []

    def add_spooled(self, writer: str, packs: Packs) -> None:
        self._spooled[writer] = packs

    def source(self, number: int) -> tuple[str, Packs]:
        """Return a numbered pack's id, and where it is read from."""
        found = self._sources.get(number)
        if found is None:
            pack = self.numbers.pack(number)
            found = self._sources[number] = pack, self._spooled.get(names.marker_of(pack), self.store)
        return found

    def table(self, number: int, *, wait: bool = True) -> Table:
        pack, packs = self.source(number)
        return packs.table(pack, wait=wait)

    def page(self, location: int, urgency: Urgency) -> Bytes:
        """Return one page: the path of a fault, so it is short when the frame is decoded."""
        if location < FIRST_STORED:
            return _ZERO_PAGE
        table = self.table(location >> PACK_SHIFT, wait=urgency != "nowait")
        place = table.slots.place(location % FIRST_STORED)
        if place and (frame := self._node.frames.get((table.data_name, place[0]))):
            return frame[place[1] * PAGE : (place[1] + 1) * PAGE]
        return self.read(count_up(location, 1), urgency)

    def read(self, locations: Words, urgency: Urgency, *, keep: bool = True) -> bytearray:
        """Return the pages end to end. With `keep`, their decoded frames stay in memory for a while."""
        out = bytearray(len(locations) * PAGE)
        pool: Pool | None = "demand" if urgency == "demand" and self.store.remote else None
        spans = list(self._spans(locations[:], count_up(0, len(locations)), pool, wait=urgency != "nowait"))
        for _ in self._node.host.map(
            pool, lambda span: self._decode(span, span.targets, out, urgency, keep), spans
        ):
            pass
        return out

    def stream(
        self, locations: Words, targets: Words, consume: Callable[[Words, Bytes], _R]
    ) -> Generator[_R, None, None]:
        """Call `consume(targets, pages)` on other threads for all stored pages. Reorders its arguments."""

        def run(span: Span) -> _R:
            out = page_buffer(len(span.targets))
            self._decode(span, count_up(0, len(span.targets)), out, "background", False)
            return consume(span.targets, out)

        pool: Pool = "transfer" if self.store.remote else "compute"
        spans = self._spans(locations, targets, pool if self.store.remote else None)
        return self._node.host.map(
            pool, run, spans, _REMOTE_SPANS_AHEAD if self.store.remote else 2 * CORES + 2
        )

    def prefetch(
        self, locations: Words, targets: Words, arrived: Callable[[Words], None] = lambda _: None
    ) -> None:
        """Bring frames into the node's cache undecoded, calling `arrived(targets)` after each request."""

        def fetch(span: Span) -> None:
            self._with_current_table(
                span, lambda table: span.packs.frames(table, _plan(table, span.locations)[0])
            )
            arrived(span.targets)

        if not self.store.remote:
            return
        self._prefetches.append(None)
        try:
            # All are queued at once, so that no thread waits for a long request before it.
            spans = self._spans(locations, targets, "transfer")
            for _ in self._node.host.map("transfer", fetch, spans, len(locations)):
                pass
        finally:
            self._prefetches.pop()

    def ids(self, locations: Words) -> bytes:
        """Return the pages' ids end to end, from the tables alone."""
        out = bytearray(len(locations) * ID_BYTES)
        pool: Pool | None = "transfer" if self.store.remote else None
        for span in self._spans(locations[:], count_up(0, len(locations)), pool):
            span.table.slots.spread_ids(span.locations, span.targets, out)
        return bytes(out)

    def _spans(
        self, locations: Words, targets: Words, pool: Pool | None, *, wait: bool = True
    ) -> Iterator[Span]:
        keep_stored(locations, targets)
        sort(locations, targets)
        groups = list(split(locations, PACK_SHIFT))
        tables = self._node.host.map(pool, lambda group: self.table(group[0], wait=wait), groups)
        for (number, start, stop), table in zip(groups, tables, strict=True):
            packs = self.source(number)[1]
            some = locations[start:stop]
            for first, last in _cut(table, some, packs.remote):
                yield Span(packs, table, some[first:last], targets[start + first : start + last])

    def _decode(self, span: Span, targets: Words, out: Bytes, urgency: Urgency, keep: bool) -> None:
        kept, wait = self._node.frames, urgency != "nowait"
        # Beside a prefetch, reading ahead would mostly fetch the same bytes twice.
        ahead = urgency == "demand" and span.packs.remote and not self._prefetches
        ahead_bytes = _AHEAD_BYTES if ahead else 0

        def decode(table: Table) -> None:
            frames, ends = _plan(table, span.locations)
            # A read that wants most of several frames is a scan, and will not come back for them.
            if not keep or len(targets) > max(_SCAN_PAGES, len(frames) * FRAME_PAGES // 2):
                compressed = span.packs.frames(table, frames, ahead_bytes, wait=wait)
                try:
                    return table.slots.unpack(compressed, ends, span.locations, targets, out)
                except ValueError:
                    raise Damaged(table.data_name, "a frame does not decode to its pages") from None
            held = {frame: kept.get((table.data_name, frame)) for frame in frames}
            missing = [frame for frame in frames if not held[frame]]
            fetched = iter(span.packs.frames(table, missing, ahead_bytes, wait=wait))
            codec, start = span.packs.codec(table), 0
            for frame, end in zip(frames, ends, strict=True):
                if not (decoded := held[frame]):
                    decoded = codec.decode(frame, next(fetched), table.frame_pages[frame])
                    kept.put((table.data_name, frame), decoded, len(decoded))
                table.slots.pick(decoded, span.locations[start:end], targets[start:end], out)
                start = end

        self._with_current_table(span, decode, wait=wait)

    def _with_current_table(self, span: Span, use: Callable[[Table], object], *, wait: bool = True) -> None:
        """Thinning and repair move a pack's frames, so a failure stands only if its table has not changed."""
        table, retried = span.table, False
        while True:
            try:
                use(table)
                return
            except Damaged:
                if span.packs.remote and not wait:
                    raise WouldWait from None
                failed, table = table, span.packs.current_table(table.pack)
                if table.data_name == failed.data_name:
                    if retried:
                        raise
                    retried = True  # The bytes may have been spoiled on their way.


def _plan(table: Table, locations: Words) -> tuple[Words, Words]:
    try:
        return table.slots.plan(locations)
    except ValueError:
        raise Damaged(names.PACKS + table.pack, "it lacks a page that a map names") from None


def _cut(table: Table, locations: Words, remote: bool) -> Iterator[tuple[int, int]]:
    """Split one pack's sorted locations at wide gaps, and into parts of bounded size."""
    frames, ends = _plan(table, locations)
    gap_bytes, most_pages = (
        (_REMOTE_GAP_BYTES, _REMOTE_SPAN_PAGES) if remote else (_LOCAL_GAP_BYTES, _LOCAL_SPAN_PAGES)
    )
    offsets, start = table.offsets, 0
    while start < len(locations):
        first = last = bisect_left(ends, start + 1)
        while (
            last + 1 < len(frames)
            and ends[last + 1] - start <= most_pages
            and offsets[frames[last + 1]] - offsets[frames[last] + 1] <= gap_bytes
            and offsets[frames[last + 1] + 1] - offsets[frames[first]] <= _SPAN_BYTES
        ):
            last += 1
        stop = min(ends[last], start + most_pages)
        yield start, stop
        start = stop
