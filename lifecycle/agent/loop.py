"""A small event loop for coroutines.

asyncio would add about 8 MiB to every guest, and much code for an emulator to translate again after each
resume.
"""

from __future__ import annotations

import errno
import os
import select
import sys
import time
from collections.abc import Callable, Coroutine, Generator
from typing import Any

_EDGES = select.EPOLLIN | select.EPOLLOUT | select.EPOLLET
_GATHER_S = 0.01

_epoll = select.epoll()
_descriptors: dict[int, Descriptor] = {}
_timers: set[Timer] = set()
_ready: list[Task] = []


class Change:
    """Await it to sleep until `wake`. Sleepers must check their condition again."""

    def __init__(self) -> None:
        self.sleepers: list[Task] = []

    def __await__(self) -> Generator[Change, None, None]:
        yield self

    def wake(self) -> None:
        _ready.extend(self.sleepers)
        self.sleepers.clear()


# Await this to let other tasks run.
turn = Change()


class Task:
    def __init__(self, work: Coroutine[Any, Any, None]) -> None:
        self._work: Coroutine[Any, Any, None] | None = work
        self._awaited = turn
        _ready.append(self)

    def step(self) -> None:
        if self._work is None:
            return
        try:
            self._awaited = self._work.send(None)
            self._awaited.sleepers.append(self)
        except StopIteration:
            self._work = None
        except Exception:
            self._work = None
            report()

    def cancel(self) -> None:
        """End another task now. Its `finally` blocks run, and may not await."""
        work, self._work = self._work, None
        if self in self._awaited.sleepers:
            self._awaited.sleepers.remove(self)
        if work is not None:
            work.close()


class Timer:
    def __init__(self, delay_s: float, action: Callable[[], None]) -> None:
        self.due = time.monotonic() + delay_s
        self.action = action
        _timers.add(self)

    def cancel(self) -> None:
        _timers.discard(self)


async def sleep(delay_s: float) -> None:
    due = Change()
    Timer(delay_s, due.wake)
    await due


class Descriptor:
    """Owns a file descriptor. Edge-triggered, since a serial port with no host is always ready."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.changed = Change()
        os.set_blocking(fd, False)
        _epoll.register(fd, _EDGES)
        _descriptors[fd] = self

    def read_now(self, size: int) -> bytes | None:
        """Return bytes, b"" at the end, or None if there are none yet."""
        try:
            return os.read(self.fd, size)
        except BlockingIOError:
            return None
        except OSError as error:
            # A terminal ends with EIO, and a descriptor closed by another task with EBADF.
            if error.errno in (errno.EIO, errno.EBADF):
                return b""
            raise

    async def read(self, size: int) -> bytes:
        while (data := self.read_now(size)) is None:
            await self.changed
        return data

    async def gather(self) -> None:
        """Let input pile up for a moment, or until a hang-up.

        The agent outranks the writer, so it would otherwise wake, and send a frame, for every line.
        """
        _epoll.modify(self.fd, select.EPOLLET)
        timer = Timer(_GATHER_S, self.changed.wake)
        try:
            await self.changed
        finally:
            timer.cancel()
            if self.fd >= 0:
                _epoll.modify(self.fd, _EDGES)

    async def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            if self.fd < 0:
                raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE))
            try:
                rest = rest[os.write(self.fd, rest) :]
            except BlockingIOError:
                await self.changed

    def close(self) -> None:
        if self.fd >= 0:
            fd, self.fd = self.fd, -1
            del _descriptors[fd]
            _epoll.unregister(fd)
            os.close(fd)
            self.changed.wake()


def report() -> None:
    """Print the current exception on the console. The kernel panics if PID 1 exits."""
    sys.excepthook(*sys.exc_info())


def run() -> None:
    while True:
        try:
            _run_once()
        except Exception:
            report()


def _run_once() -> None:
    batch = _ready[:]
    _ready.clear()
    for task in batch:
        task.step()
    turn.wake()
    timeout_s = -1.0
    if _ready:
        timeout_s = 0
    elif _timers:
        timeout_s = min(max(min(timer.due for timer in _timers) - time.monotonic(), 0), 86400)
    for fd, _ in _epoll.poll(timeout_s, 32):
        _descriptors[fd].changed.wake()
    if _timers:
        now = time.monotonic()
        for timer in [timer for timer in _timers if timer.due <= now]:
            timer.cancel()
            timer.action()
