"""Where a save's pages come from: files, Diff files, patches, or another snapshot."""

import errno
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple, Protocol

import xxhash

from snapstore.errors import InvalidInput
from snapstore.kernel.buffers import Bytes, Words
from snapstore.kernel.files import read_pages
from snapstore.kernel.locations import count_up, words
from snapstore.kernel.recycling import page_buffer
from snapstore.limits import MAX_IMAGE_BYTES, PAGE, page_count
from snapstore.read.maps import Map
from snapstore.results import Delta, StrPath
from snapstore.save.changes import Stamp
from snapstore.settings import expand
from snapstore.sparse import data_ranges

BATCH_PAGES = 1024

Batch = tuple[Words, Bytes]
"""Rising page numbers, and those pages end to end."""


class Source(Protocol):
    size: int
    is_delta: bool
    """Whether the pages that it leaves out are the base's, rather than zeros."""
    pages: int
    """How many it will yield."""

    def batches(self) -> Iterator[Callable[[], Batch]]:
        """Yield, in rising order, reads that may run on any thread."""

    def check(self) -> None:
        """Raise if what was read can no longer be trusted."""


class _File:
    def __init__(self, path: StrPath, stack: ExitStack, *, is_layer: bool = False) -> None:
        """A layer's maker holds it open and never maps it, so its times are trusted."""
        self.path = os.fspath(path)
        try:
            # Without O_NONBLOCK, opening a pipe would wait for a writer before it could be refused.
            self.fd = os.open(expand(path), os.O_RDONLY | os.O_NONBLOCK)
            stack.callback(os.close, self.fd)
            self.stamp = Stamp(expand(path), self.fd)
            mode = os.fstat(self.fd).st_mode
            self.is_device = stat.S_ISBLK(mode)
            if not (self.is_device or stat.S_ISREG(mode)):
                kind = "a folder" if stat.S_ISDIR(mode) else "neither a regular file nor a block device"
                raise InvalidInput(f"cannot save {self.path}: it is {kind}")
            self.size = os.lseek(self.fd, 0, os.SEEK_END)
            self.needs_second_read = not (is_layer or self.stamp.shows_every_write())
        except OSError as error:
            raise self.unreadable(error) from None

    def unreadable(self, error: OSError) -> InvalidInput:
        return InvalidInput(f"cannot read {self.path}: {error.strerror}")

    def changed(self, how: str) -> InvalidInput:
        return InvalidInput(f"{self.path} {how} while it was being saved; stop whatever writes to it")

    def data_ranges(self) -> list[tuple[int, int]]:
        try:
            found = list(data_ranges(self.fd))
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise self.unreadable(error) from None
            found = [(0, self.size)]  # The file system knows no holes.
        return [(start, min(length, self.size - start)) for start, length in found if start < self.size]


class _Extent(NamedTuple):
    first: int
    stop: int
    file: _File


class FileSource:
    def __init__(self, size: int, extents: list[_Extent], files: Sequence[_File], *, is_delta: bool) -> None:
        self.size = size
        self.is_delta = is_delta
        self.pages = sum(extent.stop - extent.first for extent in extents)
        self._extents = extents
        self._files = files
        self._reads_twice = any(file.needs_second_read for file in files)
        self._digests: dict[int, int] = {}
        """Of each batch as it was first read, by its first page."""

    def batches(self) -> Iterator[Callable[[], Batch]]:
        return (partial(self._read_first, parts) for parts in self._parts())

    def _parts(self) -> Iterator[list[tuple[_File, Words]]]:
        parts: list[tuple[_File, Words]] = []
        room = BATCH_PAGES
        for first, stop, file in self._extents:
            while first < stop:
                count = min(stop - first, room)
                if not parts or parts[-1][0] is not file:
                    parts.append((file, words()))
                parts[-1][1].extend(count_up(first, count))
                first, room = first + count, room - count
                if not room:
                    yield parts
                    parts, room = [], BATCH_PAGES
        if parts:
            yield parts

    def _read_first(self, parts: list[tuple[_File, Words]]) -> Batch:
        numbers, pages = self._read(parts)
        if self._reads_twice:
            self._digests[numbers[0]] = xxhash.xxh3_64_intdigest(pages)
        return numbers, pages

    def _read(self, parts: list[tuple[_File, Words]]) -> Batch:
        numbers, pages = words(), page_buffer(sum(len(some) for _, some in parts))
        for file, some in parts:
            try:
                read_pages(file.fd, self.size, some, pages[len(numbers) * PAGE :])
            except EOFError:
                raise file.changed("changed size") from None
            except OSError as error:
                raise file.unreadable(error) from None
            numbers += some
        return numbers, pages

    def check(self) -> None:
        for file in self._files:
            if how := file.stamp.change():
                raise file.changed(how)
        for parts in self._parts() if self._reads_twice else ():
            numbers, pages = self._read(parts)
            if xxhash.xxh3_64_intdigest(pages) != self._digests[numbers[0]]:
                suspects = [file for file, _ in parts if file.needs_second_read]
                raise (suspects or [parts[0][0]])[0].changed("changed")


def _check_size(size: int, what: str) -> None:
    if not 0 <= size <= MAX_IMAGE_BYTES:
        raise InvalidInput(f"{what} has {size} bytes; an image has at most {MAX_IMAGE_BYTES}")


def _extents(file: _File, ranges: Iterable[tuple[int, int]]) -> list[_Extent]:
    """Return the pages that the ranges touch, sorted and joined."""
    extents: list[_Extent] = []
    for offset, length in sorted(ranges):
        first, stop = offset // PAGE, page_count(offset + length)
        if extents and first <= extents[-1].stop:
            first, earlier_stop, _ = extents.pop()
            stop = max(stop, earlier_stop)
        if first < stop:
            extents.append(_Extent(first, stop, file))
    return extents


def _changed(file: _File, ranges: Sequence[tuple[int, int]] | None, size: int) -> list[_Extent]:
    if ranges is None:
        if file.is_device:
            raise InvalidInput(f"{file.path} cannot be a Diff: a block device has no holes")
        if file.size != size:
            raise InvalidInput(f"the Diff {file.path} has {file.size} bytes, but its image has {size}")
        ranges = file.data_ranges()
    for offset, length in ranges:
        stop = offset + length
        if not 0 <= offset <= stop <= min(size, file.size):
            raise InvalidInput(
                f"{file.path}: {length} changed bytes at {offset} lie outside the file or the image"
            )
        # The rest of such a page is unchanged, but would be read from the file as zeros.
        if offset % PAGE or (stop % PAGE and stop != size):
            raise InvalidInput(
                f"{file.path}: {length} changed bytes at {offset} are not whole {PAGE}-byte pages"
            )
    return _extents(file, ranges)


def _laid_over(under: list[_Extent], over: list[_Extent]) -> list[_Extent]:
    merged, covers = list(over), iter(over)
    cover = next(covers, None)
    for first, stop, file in under:
        while cover and cover.first < stop:
            if cover.first > first:
                merged.append(_Extent(first, cover.first, file))
            first = max(first, cover.stop)
            if cover.stop > stop:
                break
            cover = next(covers, None)
        if first < stop:
            merged.append(_Extent(first, stop, file))
    return sorted(merged, key=lambda extent: extent.first)


def open_source(image: StrPath | Delta, *, is_diff: bool, stack: ExitStack) -> FileSource:
    if isinstance(image, Delta):
        _check_size(image.size, "a delta")
        files = [_File(patch.path, stack, is_layer=patch.ranges is not None) for patch in image.patches]
        extents: list[_Extent] = []
        for file, patch in zip(files, image.patches, strict=True):
            extents = _laid_over(extents, _changed(file, patch.ranges, image.size))
        return FileSource(image.size, extents, files, is_delta=True)
    file = _File(image, stack)
    _check_size(file.size, file.path)
    if is_diff:
        return FileSource(file.size, _changed(file, None, file.size), [file], is_delta=True)
    ranges = [(0, file.size)] if file.is_device else file.data_ranges()
    return FileSource(file.size, _extents(file, ranges), [file], is_delta=False)


def unchanged(size: int) -> FileSource:
    return FileSource(size, [], [], is_delta=True)


class MapSource:
    """Some pages of a stored or staged image."""

    def __init__(self, page_map: Map, numbers: Callable[[], Iterable[Words]], *, is_delta: bool) -> None:
        self.size = page_map.size
        self.is_delta = is_delta
        self.pages = sum(map(len, numbers()))
        self._map = page_map
        self._numbers = numbers

    def batches(self) -> Iterator[Callable[[], Batch]]:
        for numbers in self._numbers():
            locations = self._map.locate(numbers)
            self._map.pages.prefetch(locations[:], numbers[:])
            for at in range(0, len(numbers), BATCH_PAGES):
                yield partial(self._read, numbers[at : at + BATCH_PAGES], locations[at : at + BATCH_PAGES])

    def _read(self, numbers: Words, locations: Words) -> Batch:
        # Only the batches of a whole, scattered image come back to the same frames.
        keep = not self.is_delta and self.pages > BATCH_PAGES
        return numbers, self._map.pages.read(locations, "background", keep=keep)

    def check(self) -> None:
        pass
