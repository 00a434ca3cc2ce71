"""Copies of a remote store's objects on this node's disk.

Files hold objects as they are stored, at their own offsets, with holes for parts never fetched. Nothing
records which parts are present: a reader's own check refuses a hole as it refuses damage. So processes
share the files with no lock, and no failure here is worth reporting.
"""

import fcntl
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, suppress

from snapstore import accounts
from snapstore.backends.protocol import Bytes
from snapstore.formats.fields import is_hex
from snapstore.local.locks import locked

INDEX = "ids"
"""The first release keeps another kind of index in `index`, which is evicted like any unused entry."""
_USAGE = "usage"
_BLOCK_BYTES = 4096
_EVICT_TO = 0.85
_REFUSING_S = 5


def remove_folder(path: str) -> None:
    """Remove a folder at one stroke, so that nobody opens a half of it."""
    import shutil

    aside = f"{path}.{os.urandom(6).hex()}"
    with suppress(OSError):
        os.rename(path, aside)
    shutil.rmtree(aside, ignore_errors=True)


class Cache:
    """One store's part of the cache. The limit is for all stores under `root` together."""

    def __init__(self, root: str, store_key: str, limit_bytes: int) -> None:
        self._root = root
        self.folder = f"{root}/{store_key}"
        self.limit_bytes = limit_bytes
        self._ahead_bytes = limit_bytes // 4096
        self._refused_at = float("-inf")
        self._credit_bytes = 0
        self._crediting = threading.Lock()

    def use(self, name: str) -> str:
        """Return the path of an object's file, for a reader that opens it by itself."""
        with suppress(OSError):
            os.utime(self._path(name))
        return self._path(name)

    def read(self, name: str, offset: int = 0, length: int | None = None) -> bytes:
        try:
            fd = os.open(self._path(name), os.O_RDONLY)
            try:
                os.utime(fd)
                room = min(os.fstat(fd).st_size - offset, self.limit_bytes)
                return os.pread(fd, max(0, room if length is None else min(room, length)), offset)
            finally:
                os.close(fd)
        except OSError:
            return b""

    def write(self, name: str, parts: Sequence[Bytes], offset: int | None = None) -> None:
        """Store part of an object at `offset`, or with no offset the whole of it."""
        size = sum(map(len, parts))
        if size > self.limit_bytes // 4:
            self._refused_at = time.monotonic()
            return
        try:
            self.make_folder()
            fd = accounts.create(self._path(name), os.O_WRONLY, 0o600)
            try:
                os.pwritev(fd, parts, offset or 0)
                if offset is None:
                    os.ftruncate(fd, size)
            finally:
                os.close(fd)
            self.grew(size + 2 * _BLOCK_BYTES)
        except OSError:
            self._refused_at = time.monotonic()

    @property
    def refuses(self) -> bool:
        """Whether it lately failed to keep something, so that fetching ahead would be in vain."""
        return time.monotonic() - self._refused_at < _REFUSING_S

    def make_folder(self) -> None:
        if not os.path.isdir(self.folder):
            accounts.make_folders(self.folder, 0o700)

    def grew(self, size_bytes: int) -> None:
        """Count new bytes, and evict once the count passes the limit. The count errs on the high side."""
        with self._crediting:
            self._credit_bytes -= size_bytes
            if self._credit_bytes >= 0:
                return
            # Counting a little ahead spares most small writes the shared file.
            size_bytes, self._credit_bytes = self._ahead_bytes - self._credit_bytes, self._ahead_bytes
        with suppress(OSError), self._usage() as fd:
            counted = os.pread(fd, 32, 0)
            # Written twice, so that a damaged count is recounted and not believed.
            known = len(counted) == 16 and counted[:8] == counted[8:]
            total = int.from_bytes(counted[:8], "little") + size_bytes
            if not known or total > self.limit_bytes:
                total = self._evict()
            os.pwrite(fd, total.to_bytes(8, "little") * 2, 0)
            os.ftruncate(fd, 16)

    def _path(self, name: str) -> str:
        return f"{self.folder}/{name.replace('/', '-')}"

    def _usage(self) -> AbstractContextManager[int]:
        return locked(accounts.create(f"{self._root}/{_USAGE}", os.O_RDWR, 0o600), fcntl.LOCK_EX)

    def _evict(self) -> int:
        entries = sorted(self._entries())
        total = sum(size for _, size, _ in entries)
        for _, size, path in entries:
            if total <= self.limit_bytes * _EVICT_TO:
                break
            if os.path.isdir(path):
                remove_folder(path)
            else:
                with suppress(FileNotFoundError):
                    os.unlink(path)
            total -= size
        return total

    def _entries(self) -> Iterator[tuple[float, int, str]]:
        """Yield (last use, bytes, path), only for what we put there: the root may be any folder."""
        for store in os.listdir(self._root):
            if not (store.startswith("store-") and is_hex(store[6:])):
                continue
            with suppress(OSError):
                for entry in list(os.scandir(f"{self._root}/{store}")):
                    with suppress(OSError):
                        files = [
                            part.stat() for part in (list(os.scandir(entry)) if entry.is_dir() else [entry])
                        ]
                        used = max((file.st_mtime for file in files), default=0)
                        yield used, sum(file.st_blocks for file in files) * 512, entry.path
