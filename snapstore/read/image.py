"""Random access to one image of an open snapshot."""

import io
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from snapstore.errors import Damaged, InvalidInput, SnapstoreError
from snapstore.kernel.buffers import Bytes, Words, allocate
from snapstore.kernel.locations import distinct, groups, keep_stored, stretches, words
from snapstore.limits import MIB, PAGE, page_count
from snapstore.read.maps import Map
from snapstore.read.packs import WouldWait
from snapstore.read.pages import Urgency

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

PLAN_PAGES = 1 << 19
"""How many pages are put in stored order at a time, which bounds the memory of a full read."""

_READ_BYTES = 16 * MIB


def byte_ranges(numbers: Iterable[Words], size: int) -> list[tuple[int, int]]:
    """Return (offset, length) for each stretch of pages, given in rising order."""
    ranges: list[tuple[int, int]] = []
    for first, count in (stretch for some in numbers for stretch in stretches(some)):
        start, stop = first * PAGE, min((first + count) * PAGE, size)
        if ranges and sum(ranges[-1]) == start:
            start = ranges.pop()[0]
        ranges.append((start, stop - start))
    return ranges


def planned(parts: Iterable[tuple[Words, Words]]) -> Iterator[tuple[Words, Words]]:
    """Join (targets, locations) pairs into bounded ones of stored pages only."""
    all_targets, all_locations = words(), words()
    for targets, locations in parts:
        keep_stored(locations, targets)
        all_targets += targets
        all_locations += locations
        if len(all_targets) >= PLAN_PAGES:
            yield all_targets, all_locations
            all_targets, all_locations = words(), words()
    yield all_targets, all_locations


class Image:
    """Safe across threads. A read returns the exact bytes or raises; it never makes up zeros."""

    def __init__(self, name: str, page_map: Map, explain: Callable[[Damaged], SnapstoreError]) -> None:
        self.name = name
        self.size = page_map.size
        self._map = page_map
        self._explain = explain

    def read(self, offset: int, length: int) -> bytes:
        """Return `length` bytes from `offset`; fewer only where the image ends."""
        if length <= _READ_BYTES:
            return bytes(self._read(offset, length, "demand"))
        out = bytearray(max(0, min(length, self.size - offset)))
        self.readinto(offset, out)
        return bytes(out)

    def read_nowait(self, offset: int, length: int) -> Bytes | None:
        """As `read`, but return None rather than make a request to a bucket."""
        try:
            return self._read(offset, length, "nowait")
        except WouldWait:
            return None

    def read_pages(self, pages: Iterable[int]) -> bytearray:
        """Return some pages end to end, in rising order and each once. The last page is padded with zeros."""
        try:
            locations = self._map.locate(inside(pages, self.size), "background")
            return self._map.pages.read(locations, "background", keep=False)
        except Damaged as error:
            raise self._explain(error) from None

    def readinto(self, offset: int, buffer: "WriteableBuffer") -> int:
        out, done = memoryview(buffer).cast("B"), 0
        while part := self._read(offset + done, min(len(out) - done, _READ_BYTES), "demand"):
            out[done : done + len(part)] = part
            done += len(part)
        return done

    def file(self) -> io.RawIOBase:
        """Return a seekable binary file, with a position of its own."""
        return _ImageFile(self)

    def data_ranges(self) -> list[tuple[int, int]]:
        """Return the (offset, length) of all that is not zero pages."""
        try:
            return byte_ranges((numbers for numbers, _ in planned(self._map.scan())), self.size)
        except Damaged as error:
            raise self._explain(error) from None

    def stream(self, pages: Iterable[int] | None = None) -> Iterator[tuple[Words, Bytes]]:
        """Yield (page numbers, their bytes) for some pages or all, in the order that is fastest.

        Zero pages are left out, and the image's last page is padded with zeros.
        """
        try:
            for numbers, locations in planned(
                self._map.scan() if pages is None else [located(self._map, pages)]
            ):
                yield from self._map.pages.stream(locations, numbers, _spread)
        except Damaged as error:
            raise self._explain(error) from None

    def _read(self, offset: int, length: int, urgency: Urgency) -> Bytes:
        if offset < 0 or length < 0:
            raise InvalidInput(f"cannot read {length} bytes at offset {offset}")
        stop = min(offset + length, self.size)
        if offset >= stop:
            return b""
        first, skip = divmod(offset, PAGE)
        data: Bytes = allocate((page_count(stop) - first) * PAGE)
        try:
            if not self._map.reader.read(first, data):
                locations = self._map.between(first, page_count(stop), urgency)
                data = self._map.pages.read(locations, urgency, of=(self._map, first))
        except Damaged as error:
            raise self._explain(error) from None
        return data if len(data) == stop - offset else memoryview(data)[skip : skip + stop - offset]


def _spread(locations: Words, numbers: Words, pages: Bytes) -> tuple[Words, Bytes]:
    """Give each location a page of its own, where several share one."""
    if len(pages) == len(numbers) * PAGE:
        return numbers, pages
    places = {location: at * PAGE for at, location in enumerate(groups(locations, 0))}
    return numbers, b"".join(pages[places[location] : places[location] + PAGE] for location in locations)


def inside(pages: Iterable[int], size: int) -> Words:
    """Return the page numbers that an image of this size has, sorted and each once."""
    try:
        numbers = distinct(pages)
    except OverflowError:
        raise InvalidInput("a page number is negative or too large") from None
    return numbers[: bisect_left(numbers, page_count(size))]


def located(page_map: Map, pages: Iterable[int]) -> tuple[Words, Words]:
    numbers = inside(pages, page_map.size)
    return numbers, page_map.locate(numbers)


class _ImageFile(io.RawIOBase):
    def __init__(self, image: Image) -> None:
        self._image = image
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        count = self._image.readinto(self._position, buffer)
        self._position += count
        return count

    def readall(self) -> bytes:
        data = self._image.read(self._position, self._image.size)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._image.size}.get(whence)
        if origin is None or origin + offset < 0:
            raise InvalidInput(f"cannot seek to {offset} from {whence}")
        self._position = origin + offset
        return self._position
