"""Scattered pages in files."""

import os
from collections.abc import Sequence

from snapstore.kernel.buffers import Bytes, Words, lib, u8, u64

FILE_SHIFT = 40
"""A target is (file index << FILE_SHIFT | page number)."""


def read_pages(fd: int, size: int, numbers: Words, out: Bytes) -> None:
    """Read pages into `out`, which has room for them. Raise EOFError if the file ends before `size`."""
    error = lib.ps_read_pages(fd, size, u64(numbers), len(numbers), u8(out))
    if error == lib.PS_MALFORMED:
        raise EOFError
    if error:
        raise OSError(error, os.strerror(error))


def write_pages(
    fds: Sequence[int], sizes: Sequence[int], locations: Words, targets: Words, pages: Bytes
) -> None:
    """Write to each target, which must start inside its file. `pages` has one for each distinct location."""
    if error := lib.ps_write_pages(
        list(fds), list(sizes), u64(locations), u64(targets), len(targets), u8(pages)
    ):
        raise OSError(error, os.strerror(error))


def start_writeback(fd: int) -> None:
    lib.ps_start_writeback(fd)
