"""The index: this node's guesses at where a page id lies. Only saves import it.

It is a few files that never change, each a sorted run. Adding to it merges the newest runs while they are
about as small as what is added, so their number grows only with the logarithm of its size. Nothing in a run
points anywhere, so damage can cause only a miss, or a hit that the caller's check refuses.
"""

import fcntl
import mmap
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, suppress

import xxhash

from snapstore import accounts
from snapstore.kernel.buffers import Bytes
from snapstore.kernel.index import KEY_BYTES, VALUE_BYTES, entries_of, find, merge
from snapstore.local.cache import INDEX, Cache
from snapstore.local.locks import locked

_ALWAYS_MERGED_BYTES = 64 << 10
_MOST_RUN_BYTES = 256 << 20
"""This bounds the time that one save can spend on a merge."""
_NO_SLOT = b"\xff" * 4
_NAME = re.compile(r"[0-9]{16}-([1-9][0-9]*)")
"""A run's number, and its size."""


def _mark(learned: str) -> bytes:
    """The entry that says that a pack's or a snapshot's pages were added."""
    return xxhash.xxh3_64_digest(learned.encode()) + bytes.fromhex(learned) + _NO_SLOT


class Index:
    """For one save. Where its files cannot be read or written, it misses keys and drops writes."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._folder = f"{cache.folder}/{INDEX}"
        self._runs: dict[str, mmap.mmap] = {}
        """By name, the newest first."""
        with suppress(OSError), self._locked(fcntl.LOCK_SH):
            self._map_runs()

    def lookup(self, keys: Bytes) -> bytes:
        """Return a value for each key, end to end; a miss is all zeros."""
        return find(list(self._runs.values()), keys)

    def unlearned(self, ids: Iterable[str]) -> list[str]:
        """Return those of the packs or snapshots whose pages were never added."""
        marks = {one: _mark(one) for one in ids}
        hits = self.lookup(b"".join(mark[:KEY_BYTES] for mark in marks.values()))
        starts = range(0, len(hits), VALUE_BYTES)
        return [
            one
            for one, at in zip(marks, starts, strict=True)
            if not hits.startswith(marks[one][KEY_BYTES:], at)
        ]

    def add(self, packs: Sequence[tuple[str, Bytes]], snapshots: Sequence[str] = ()) -> None:
        """Learn (pack, ids by slot) pairs, and note snapshots whose packs are now all learned."""
        marks = b"".join(sorted(map(_mark, [*(pack for pack, _ in packs), *snapshots])))
        if not marks:
            return
        entries = entries_of(packs)
        with suppress(OSError):
            accounts.make_folders(self._cache.folder, 0o700)
            accounts.make_folders(self._folder)
            with self._locked(fcntl.LOCK_EX):
                self._map_runs()
                self._write([marks, entries])
                self._map_runs()
            self._cache.grew(len(marks) + len(entries))

    def close(self) -> None:
        while self._runs:
            self._runs.popitem()[1].close()

    def _write(self, new: list[Bytes]) -> None:
        size, merged = sum(map(len, new)), []
        is_full = size + sum(map(len, self._runs.values())) > self._cache.limit_bytes // 2
        for name, run in () if is_full else self._runs.items():
            if len(run) > max(2 * size, _ALWAYS_MERGED_BYTES) or size + len(run) > _MOST_RUN_BYTES:
                break
            merged.append(name)
            size += len(run)
        aside, number = f"{self._folder}/new", int(next(iter(self._runs), "0").partition("-")[0]) + 1
        with suppress(FileNotFoundError):
            os.unlink(aside)
        try:
            with open(accounts.create(aside, os.O_WRONLY | os.O_EXCL, 0o600), "wb", buffering=0) as file:
                merge([*new, *map(self._runs.__getitem__, merged)], file.fileno())
            os.rename(aside, f"{self._folder}/{number:016}-{os.stat(aside).st_size}")
        except OSError:
            os.unlink(aside)
            raise
        # A full index starts again, which is what bounds it.
        for name in self._runs if is_full else merged:
            os.unlink(f"{self._folder}/{name}")

    def _map_runs(self) -> None:
        self.close()
        named = sorted(
            filter(None, map(_NAME.fullmatch, os.listdir(self._folder))), key=lambda it: it[0], reverse=True
        )
        # After a power cut a run may be short, and others may call its packs learned.
        is_whole = all(os.stat(f"{self._folder}/{it[0]}").st_size == int(it[1]) for it in named)
        for name in (it[0] for it in named):
            if is_whole:
                with open(f"{self._folder}/{name}", "rb") as file:
                    self._runs[name] = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
            else:
                os.unlink(f"{self._folder}/{name}")

    def _locked(self, mode: int) -> AbstractContextManager[int]:
        return locked(os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY), mode)
