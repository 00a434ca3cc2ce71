"""The few system calls that Python does not wrap."""

from __future__ import annotations

import ctypes
import os

_library = ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: int | bytes | ctypes.c_int64) -> int:
    result: int = getattr(_library, name)(*arguments)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result


def reserve(fd: int, size: int) -> None:
    """Set aside room for a file's first `size` bytes, and leave its length and content as they are."""
    keep_size = 1
    call("fallocate", fd, keep_size, ctypes.c_int64(0), ctypes.c_int64(size))
