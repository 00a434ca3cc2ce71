"""Sparse files, and runs of pages."""

import errno
import os
from collections.abc import Iterable, Iterator

PAGE = 4096

Buffer = bytes | bytearray | memoryview


def page_count(size: int) -> int:
    return -(-size // PAGE)


def runs_of(pages: Iterable[int], longest: int) -> list[tuple[int, int]]:
    """Join neighbours into (first, count) pairs, in the order given."""
    runs = []
    first = count = 0
    for page in pages:
        if page != first + count or count == longest:
            if count:
                runs.append((first, count))
            first, count = page, 0
        count += 1
    if count:
        runs.append((first, count))
    return runs


def data_ranges(descriptor: int) -> Iterator[tuple[int, int]]:
    """The (offset, length) of everything that is not a hole."""
    end = 0
    while True:
        try:
            start = os.lseek(descriptor, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = os.lseek(descriptor, start, os.SEEK_HOLE)
        yield start, end - start


def write_all(descriptor: int, data: Buffer, offset: int) -> None:
    done = os.pwrite(descriptor, data, offset)
    while done < len(data):
        done += os.pwrite(descriptor, memoryview(data)[done:], offset + done)


def copy_ranges(source: int, target: int, ranges: Iterable[tuple[int, int]]) -> None:
    """Copy bytes to the same offsets. Zeros are written too: in a Diff they are not holes."""
    for offset, length in ranges:
        end = offset + length
        while offset < end:
            data = os.pread(source, min(end - offset, 1 << 20), offset)
            if not data:
                raise OSError(errno.EIO, "a file shrank while it was being copied")
            write_all(target, data, offset)
            offset += len(data)
