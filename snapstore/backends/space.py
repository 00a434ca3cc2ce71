"""Room to work on a full disk: freeing space in a store starts with writing to it."""

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from snapstore import accounts
from snapstore.formats import names
from snapstore.limits import GIB, MIB

_SMALL_BYTES = MIB
"""Enough for the collector's own objects."""
_LARGE_BYTES = 40 * MIB
"""Enough to thin a whole pack too. It is held only once the disk has less than `_LOW_BYTES` free."""
_LOW_BYTES = GIB
_SPARE_INODES = 6
_KEEP_SIZE = 1
_PUNCH_HOLE = 2


class Reserve:
    """Blocks and inodes that a store holds, and gives up for a write that helps to free space.

    The blocks are allocated past the end of `config`, whose bytes stay as they are. So a backup does not
    copy them, and every file in a store is still an object. The inodes are empty folders.
    """

    def __init__(self, store: str) -> None:
        self._config = f"{store}/{names.CONFIG}"
        self._folder = f"{store}/{names.RESERVE}".rstrip("/")
        self._lock = threading.Lock()
        self.lent_bytes = 0

    def fill(self) -> None:
        """Do what the disk allows: take back what was lent, but otherwise at most half of what is free."""
        with self._lock, suppress(OSError):
            held, disk = os.lstat(self._config).st_blocks * 512, os.statvfs(self._config)
            free, size = disk.f_bavail * disk.f_frsize, disk.f_blocks * disk.f_frsize
            ideal = min(_SMALL_BYTES if free > _LOW_BYTES else _LARGE_BYTES, size // 8)
            wanted = min(ideal, max((held + free) // 2, min(self.lent_bytes, held + free * 9 // 10)))
            if wanted - held < 2 * disk.f_frsize:
                return
            with _opened(self._config) as fd:
                _fallocate(fd, _KEEP_SIZE, 0, wanted)
            self.lent_bytes = 0
            for number in range(_SPARE_INODES):
                accounts.make_folders(f"{self._folder}/{number}")

    def lend(self) -> None:
        with self._lock:
            with suppress(OSError), _opened(self._config) as fd:
                status = os.fstat(fd)
                self.lent_bytes = max(self.lent_bytes, status.st_blocks * 512)
                os.ftruncate(fd, status.st_size)
            for number in range(_SPARE_INODES):
                with suppress(OSError):
                    os.rmdir(f"{self._folder}/{number}")


def punch_holes(path: str, ranges: Iterable[tuple[int, int]]) -> int:
    """Free the blocks under (offset, length) ranges, where the file system can. Return the bytes freed."""
    with suppress(OSError), _opened(path) as fd:
        before = os.fstat(fd)
        # Another link may be a backup's, which still needs those bytes.
        for offset, length in ranges if before.st_nlink == 1 else ():
            _fallocate(fd, _KEEP_SIZE | _PUNCH_HOLE, offset, length)
        return max(0, before.st_blocks - os.fstat(fd).st_blocks) * 512
    return 0


@contextmanager
def _opened(path: str) -> Iterator[int]:
    fd = os.open(path, os.O_WRONLY | os.O_NOFOLLOW)
    try:
        yield fd
    finally:
        os.close(fd)


def _fallocate(fd: int, mode: int, offset: int, length: int) -> None:
    import ctypes

    if ctypes.CDLL(None, use_errno=True).fallocate(fd, mode, ctypes.c_int64(offset), ctypes.c_int64(length)):
        raise OSError(ctypes.get_errno(), "fallocate failed")
