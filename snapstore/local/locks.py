"""Locks that exclude other threads and processes."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def locked(fd: int, mode: int) -> Iterator[int]:
    """Hold `flock` on a descriptor, and close it afterwards."""
    try:
        fcntl.flock(fd, mode)
        yield fd
    finally:
        fcntl.flock(fd, fcntl.LOCK_UN)  # A forked child would otherwise keep it.
        os.close(fd)
