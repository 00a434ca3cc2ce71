"""A scheduler for pyfuse3's coroutines, put in trio's place as pyfuse3's own asyncio adapter is.

Every fault of a guest passes through here. trio spends two scheduling passes and four system calls on
a request, which is more than answering it takes; this spends one `poll`.
"""

import os
import select
import time
import types
from collections import deque
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future
from contextlib import nullcontext
from typing import Any, Self, TypeVar

import pyfuse3

_T = TypeVar("_T")
_Task = Coroutine[Any, None, None]
_Park = Callable[[_Task], None]


@types.coroutine
def _parked(park: _Park) -> Generator[_Park, None, None]:
    yield park


class FuseLoop:
    def __init__(self) -> None:
        self._ready: deque[_Task] = deque()
        self._readers: deque[_Task] = deque()
        self._deadlines: dict[_Task, float] = {}
        self._finished: deque[tuple[_Task, Future[Any]]] = deque()
        self._awaited: dict[_Task, Future[Any]] = {}
        self._last: list[_Task] = []
        self._session: int | None = None
        self._closing = False
        self._wake = os.eventfd(0, os.EFD_CLOEXEC)
        self._poll = select.poll()
        self._poll.register(self._wake, select.POLLIN)

    def run(self, most_requests: int) -> None:
        """Serve until the mount is gone, or any thread calls `pyfuse3.terminate`."""
        vars(pyfuse3)["trio"] = self
        self._ready.append(pyfuse3.main(1, most_requests))
        while self._ready or self._readers or self._deadlines or self._last:
            if self._ready:
                self._step(self._ready.popleft())
            elif self._closing and self._readers:
                self._step(self._readers.popleft())
            elif self._readers or self._deadlines:
                self._wait()
            else:
                self._step(self._last.pop())

    async def result(self, future: Future[_T], patience_s: float) -> _T:
        """Serve other requests until the future is done. Raise TimeoutError if that takes too long."""

        def park(task: _Task) -> None:
            self._deadlines[task], self._awaited[task] = time.monotonic() + patience_s, future
            future.add_done_callback(lambda _: self._finish(task, future))

        await _parked(park)
        try:
            return future.result(timeout=0)
        finally:
            future.cancel()

    def _finish(self, task: _Task, future: Future[Any]) -> None:
        self._finished.append((task, future))
        os.eventfd_write(self._wake, 1)

    def _step(self, task: _Task) -> None:
        try:
            park = task.send(None)
        except StopIteration:
            return
        park(task)

    def _wait(self) -> None:
        timeout_ms = None
        if self._deadlines:
            task = min(self._deadlines, key=self._deadlines.__getitem__)
            if (timeout_ms := 1000 * (self._deadlines[task] - time.monotonic())) <= 0:
                return self._resume(task)
        # With every task busy, a waiting request must not end the poll at once.
        poll = self._poll if self._readers else _poll_of(self._wake)
        for descriptor, _ in poll.poll(timeout_ms):
            if descriptor != self._wake:
                self._step(self._readers.popleft())
                continue
            os.eventfd_read(self._wake)
            while self._finished:
                task, future = self._finished.popleft()
                if self._awaited.get(task) is future:
                    self._resume(task)

    def _resume(self, task: _Task) -> None:
        del self._deadlines[task], self._awaited[task]
        self._ready.append(task)

    # What pyfuse3 uses of trio.

    class ClosedResourceError(Exception):
        pass

    Lock = nullcontext
    """One reader is woken at a time, so they need no lock."""

    @property
    def lowlevel(self) -> Self:
        return self

    def current_trio_token(self) -> Self:
        return self

    def current_task(self) -> types.SimpleNamespace:
        return types.SimpleNamespace(name="fuse")

    async def wait_readable(self, session: int) -> None:
        if self._session is None:
            self._session = session
            self._poll.register(session, select.POLLIN)
        await _parked(self._readers.append)
        if self._closing:
            raise self.ClosedResourceError

    def notify_closing(self, session: int) -> None:
        self._closing = True
        os.eventfd_write(self._wake, 1)

    def open_nursery(self) -> Self:
        return self

    def start_soon(self, function: Callable[..., _Task], *arguments: object, name: str = "") -> None:
        self._ready.append(function(*arguments))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await _parked(self._last.append)


def _poll_of(descriptor: int) -> "select.poll":
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return poll
