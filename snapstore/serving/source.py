"""Reads of a stored image on behalf of a VM, which cannot be told to try again later."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from snapstore.errors import Denied, SnapstoreError, Unavailable
from snapstore.kernel.buffers import Bytes

if TYPE_CHECKING:
    from snapstore import Snapshot

DEADLINE_S = 60.0

_BLOCK = 1 << 20
_SEQUENTIAL_BYTES = 512 << 10
_MAX_BLOCKS_AHEAD = 8

_T = TypeVar("_T")
_readers = ThreadPoolExecutor(_MAX_BLOCKS_AHEAD, "read-ahead")


class WouldWait(Exception):
    """The bytes are not on this node."""


def retrying(attempt: Callable[[], _T], deadline_s: float) -> _T:
    """Repeat `attempt` while the store is down. An attempt may outlast the deadline: time it outside too."""
    give_up = time.monotonic() + deadline_s
    pause_s = 0.05
    while True:
        try:
            return attempt()
        except (Unavailable, Denied):
            if time.monotonic() + pause_s > give_up:
                raise
        time.sleep(pause_s)
        pause_s = min(pause_s * 2, 1)


class Source:
    """One image of an open snapshot. Ahead of a sequential reader, blocks are decoded on other threads."""

    def __init__(self, snapshot: "Snapshot", name: str, deadline_s: float) -> None:
        self.name = name
        self.image = snapshot.image(name)
        self.size: int = self.image.size
        self.deadline_s = deadline_s
        self._streak_start = self._streak_end = 0
        self._ahead: dict[int, Future[Bytes]] = {}
        self._lock = threading.Lock()

    def read_now(self, offset: int, length: int) -> Bytes:
        self._follow(offset, length)
        if blocks := self._blocks(offset, length):
            if not all(block.done() for block in blocks):
                raise WouldWait
            if (data := _cut(blocks, offset, length)) is not None:
                return data
        if (data := self.image.read_nowait(offset, length)) is None:
            raise WouldWait
        return data

    def read(self, offset: int, length: int) -> Bytes:
        blocks = self._blocks(offset, length)
        # A block that has not begun may be queued behind other VMs' blocks, so it is not waited for.
        begun = blocks and all(block.running() or block.done() for block in blocks)
        if begun and (data := _cut(blocks, offset, length)) is not None:
            return data
        return retrying(lambda: self.image.read(offset, length), self.deadline_s)

    def _blocks(self, offset: int, length: int) -> list[Future[Bytes]]:
        """The blocks that cover a range, or none."""
        with self._lock, suppress(KeyError):
            return [self._ahead[n] for n in range(offset // _BLOCK, (offset + length - 1) // _BLOCK + 1)]
        return []

    def _follow(self, offset: int, length: int) -> None:
        with self._lock:
            if not self._streak_end - _SEQUENTIAL_BYTES <= offset <= self._streak_end:
                self._streak_start = self._streak_end = offset
            self._streak_end = max(self._streak_end, offset + length)
            count = min((self._streak_end - self._streak_start) // _SEQUENTIAL_BYTES, _MAX_BLOCKS_AHEAD)
            first = offset // _BLOCK
            end = min(first + 1 + count, -(-self.size // _BLOCK)) if count else first
            for number in [number for number in self._ahead if not first <= number < end]:
                self._ahead.pop(number).cancel()
            for number in range(first + 1, end):
                if number not in self._ahead:
                    self._ahead[number] = _readers.submit(self._read_block, number)

    def _read_block(self, number: int) -> Bytes:
        data = self.image.read_nowait(number * _BLOCK, _BLOCK)
        return self.image.read(number * _BLOCK, _BLOCK) if data is None else data


def _cut(blocks: list[Future[Bytes]], offset: int, length: int) -> Bytes | None:
    """None if a block has failed: that may concern other pages than these."""
    try:
        parts = [memoryview(block.result()) for block in blocks]
    except (SnapstoreError, OSError, CancelledError):
        return None
    parts[0] = parts[0][offset % _BLOCK :]
    if len(parts) == 1:
        return parts[0][:length]
    parts[-1] = parts[-1][: (offset + length - 1) % _BLOCK + 1]
    return b"".join(parts)
