"""Sparse files."""

import errno
import os
from collections.abc import Iterable, Iterator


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
        if end <= start:
            return
        yield start, end - start


def write_all(descriptor: int, data: bytes | bytearray | memoryview, offset: int) -> None:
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
