"""The index: this node's guesses at where a page id lies. Only saves import it.

LMDB has no checksums, and a damaged file can crash the process that reads it. So each user holds a
locked flag file, and whoever finds a flag that nobody holds starts a new index.
"""

import fcntl
import os
import struct
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import repeat
from operator import itemgetter
from typing import Any, TypeVar

import lmdb

from snapstore import accounts
from snapstore.kernel.buffers import Bytes
from snapstore.kernel.packs import INDEX_KEY_BYTES, INDEX_VALUE_BYTES, index_entries
from snapstore.local.cache import INDEX, Cache, remove_folder

_T = TypeVar("_T")

_MISS = bytes(INDEX_VALUE_BYTES)
_KEY = struct.Struct(f"{INDEX_KEY_BYTES}s")
_ENTRY = struct.Struct(f"{INDEX_KEY_BYTES}s{INDEX_VALUE_BYTES}s")
_LOCK_FILE_BYTES = 8192
_RECENT_ENTRIES = 1 << 16
"""Small saves go to a small tree first: in the large one, each entry would dirty a page of its own."""

_lock = threading.Lock()
_open: dict[str, "Index"] = {}
"""LMDB allows a process one handle on a file, so concurrent saves share it."""


class Index:
    """Once anything goes wrong, it misses every key and drops every write."""

    def __init__(self, cache: Cache | None) -> None:
        self._cache = cache
        self._folder = f"{cache.folder}/{INDEX}" if cache else ""
        self._users = 0
        self._env: Any = None
        self._flag: tuple[int, str] | None = None
        self._broken = False

    def lookup(self, keys: Bytes) -> bytes:
        """Return a value for each key, end to end; a miss is all zeros."""

        def ask(txn: Any) -> bytes:
            wanted = list(map(itemgetter(0), _KEY.iter_unpack(keys)))
            values: Iterable[bytes] = repeat(_MISS)
            for tree in (self._main, self._recent):
                if txn.stat(tree)["entries"]:
                    values = map(txn.get, wanted, values, repeat(tree))
            return b"" if isinstance(values, repeat) else b"".join(values)

        count = len(keys) // INDEX_KEY_BYTES
        hits = self._run(ask, b"")
        return hits if len(hits) == count * INDEX_VALUE_BYTES else _MISS * count

    def unlearned(self, ids: Iterable[str]) -> list[str]:
        """Return those of the packs or snapshots whose pages were never added."""
        asked = list(ids)
        return self._run(
            lambda txn: [one for one in asked if txn.get(one.encode(), db=self._learned) is None], []
        )

    def add(self, packs: Sequence[tuple[str, Bytes]], snapshots: Sequence[str] = ()) -> None:
        """Learn (pack, ids by slot) pairs, and note snapshots whose packs are now all learned."""

        def insert(txn: Any) -> None:
            entries = index_entries(packs)
            tree = self._recent
            if txn.stat(tree)["entries"] + len(entries) // _ENTRY.size > _RECENT_ENTRIES:
                tree = self._main
                txn.cursor(tree).putmulti(txn.cursor(self._recent).iternext())
                txn.drop(self._recent, delete=False)
            txn.cursor(tree).putmulti(_ENTRY.iter_unpack(entries), append=not txn.stat(tree)["entries"])
            for learned in [*(pack for pack, _ in packs), *snapshots]:
                txn.put(learned.encode(), b"", db=self._learned)

        before = self._file_bytes()
        self._run(insert, None, write=True)
        if self._cache and (grown := self._file_bytes() - before) > 0:
            self._cache.grew(grown)

    def _run(self, action: Callable[[Any], _T], otherwise: _T, *, write: bool = False) -> _T:
        if self._env is None or self._broken:
            return otherwise
        try:
            with self._env.begin(write=write) as txn:
                return action(txn)
        except (lmdb.Error, MemoryError):
            # A full index goes the same way as a damaged one, which is what bounds it.
            self._broken = True
            return otherwise

    def _file_bytes(self) -> int:
        try:
            return os.stat(f"{self._folder}/data.mdb").st_size
        except OSError:
            return 0

    def _start(self, cache: Cache) -> None:
        for _ in range(2):
            try:
                accounts.make_folders(cache.folder, 0o700)
                if self._was_left_by_a_crash():
                    remove_folder(self._folder)
                accounts.make_folders(self._folder)
                self._raise_flag()
                self._open_trees(cache.limit_bytes // 2)
                return
            except (lmdb.Error, OSError, MemoryError):
                self._broken = True
                self._stop()

    def _open_trees(self, limit_bytes: int) -> None:
        os.close(accounts.create(f"{self._folder}/data.mdb", os.O_RDONLY, 0o600))
        # LMDB writes its lock file through a mapping, which on a full disk raises SIGBUS.
        with open(accounts.create(f"{self._folder}/lock.mdb", os.O_RDWR, 0o600), "wb", buffering=0) as lock:
            os.posix_fallocate(lock.fileno(), 0, _LOCK_FILE_BYTES)
        self._env = lmdb.open(
            self._folder,
            map_size=max(limit_bytes, 1 << 17),
            max_dbs=3,
            max_spare_txns=0,
            sync=False,
            mode=0o600,
        )
        # Reading a mapped page past the end of the file would raise SIGBUS.
        if (self._env.info()["last_pgno"] + 1) * self._env.stat()["psize"] > self._file_bytes():
            raise OSError("the index was cut short")
        self._main, self._recent, self._learned = map(self._env.open_db, (b"main", b"recent", b"learned"))

    def _raise_flag(self) -> None:
        name = os.urandom(8).hex()
        fd = accounts.create(f"{self._folder}/new-{name}", os.O_WRONLY | os.O_EXCL, 0o600)
        self._flag = fd, f"{self._folder}/busy-{name}"
        fcntl.flock(fd, fcntl.LOCK_EX)
        os.rename(f"{self._folder}/new-{name}", self._flag[1])

    def _was_left_by_a_crash(self) -> bool:
        for name in os.listdir(self._folder) if os.path.isdir(self._folder) else ():
            if name.startswith("busy-"):
                with (
                    suppress(BlockingIOError, FileNotFoundError),
                    open(f"{self._folder}/{name}", "rb") as flag,
                ):
                    fcntl.flock(flag, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    if os.fstat(flag.fileno()).st_nlink:
                        return True
        return False

    def _stop(self) -> None:
        if self._env is not None:
            self._env.close()
        if self._flag:
            with suppress(OSError):
                os.unlink(self._flag[1])
            os.close(self._flag[0])
        if self._broken:
            remove_folder(self._folder)
        self._env, self._flag, self._broken = None, None, False


@contextmanager
def open_index(cache: Cache) -> Iterator[Index]:
    with _lock:
        index = _open.setdefault(cache.folder, Index(cache))
        if not index._users:
            index._start(cache)
        index._users += 1
    try:
        yield index
    finally:
        with _lock:
            index._users -= 1
            if not index._users:
                del _open[cache.folder]
                index._stop()
