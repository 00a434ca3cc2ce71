"""A thread pool that shrinks. The standard one never ends a thread that a burst has started."""

from __future__ import annotations

import atexit
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, ParamSpec, TypeVar
from weakref import WeakSet

_P = ParamSpec("_P")
_R = TypeVar("_R")

IDLE_S = 15.0

_POOLS: WeakSet[ThreadPool] = WeakSet()


class ThreadPool(ThreadPoolExecutor):
    """It has that base only because an event loop takes no other kind as its default."""

    def __init__(self, most: int, name: str) -> None:
        self._most = most
        self._name = name
        self._jobs: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._workers: set[threading.Thread] = set()
        self._sleepers: list[threading.Lock] = []
        self._closed = False
        self._lock = threading.Lock()
        _POOLS.add(self)

    def submit(self, function: Callable[_P, _R], /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_R]:
        future: Future[_R] = Future()
        with self._lock:
            if self._closed:
                raise RuntimeError(f"the {self._name} threads have been shut down")
            if self._sleepers:
                # The last to fall asleep, so that a trickle of jobs keeps only one thread alive.
                self._sleepers.pop().release()
            elif len(self._workers) < self._most:
                worker = threading.Thread(target=self._work, name=self._name, daemon=True)
                worker.start()
                self._workers.add(worker)
            self._jobs.append((future, partial(function, *args, **kwargs)))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._closed = True
            workers, waiting = list(self._workers), list(self._jobs)
            while self._sleepers:
                self._sleepers.pop().release()
        for future, _ in waiting if cancel_futures else ():
            future.cancel()
        for worker in workers if wait else ():
            worker.join()

    def _work(self) -> None:
        alarm = threading.Lock()
        alarm.acquire()
        while job := self._next(alarm):
            future, call = job
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except BaseException as error:
                    future.set_exception(error)
            del job, future, call  # A sleeping thread must not keep its last job's buffers.

    def _next(self, alarm: threading.Lock) -> tuple[Future[Any], Callable[[], Any]] | None:
        rested = False
        while True:
            with self._lock:
                if rested and alarm in self._sleepers:
                    self._sleepers.remove(alarm)
                elif rested:
                    alarm.acquire(blocking=False)  # It was woken just as its time ran out.
                if self._jobs:
                    return self._jobs.popleft()
                if rested or self._closed:
                    # Ctrl-C can stop `submit` before it has counted this thread.
                    self._workers.discard(threading.current_thread())
                    return None
                self._sleepers.append(alarm)
            rested = not alarm.acquire(timeout=IDLE_S)


@atexit.register
def _finish_jobs() -> None:
    """A job in C must not outlive the interpreter that owns its buffers."""
    for pool in list(_POOLS):
        pool.shutdown()
