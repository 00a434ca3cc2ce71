"""Clocks, randomness and threads, in one place so that a simulation can stand in for them."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol, TypeVar

if TYPE_CHECKING:
    from snapstore.threads import ThreadPool

_T = TypeVar("_T")
_R = TypeVar("_R")
_R_co = TypeVar("_R_co", covariant=True)

Pool = Literal["compute", "transfer", "demand", "upkeep"]
"""A job never waits for another in its own pool. Demand has its own so as not to queue behind prefetch,
and upkeep so that saves do not queue behind gc."""

CORES = min(len(os.sched_getaffinity(0)), 16)
_THREADS: dict[Pool, int] = {"compute": CORES, "transfer": 32, "demand": 16, "upkeep": 16}


class Job(Protocol[_R_co]):
    def result(self) -> _R_co: ...
    def exception(self) -> BaseException | None: ...
    def cancel(self) -> bool: ...


class Done(Generic[_R]):
    """A job that ran in the caller's thread."""

    def __init__(self, value: _R) -> None:
        self._value = value

    def result(self) -> _R:
        return self._value

    def exception(self) -> None:
        return None

    def cancel(self) -> bool:
        return False


def abandon(jobs: Iterable[Job[Any]]) -> None:
    """Return once none of the jobs is running, so that what they use can be closed."""
    for job in [job for job in jobs if not job.cancel()]:
        job.exception()


class Host:
    def __init__(self) -> None:
        self._pools: dict[Pool, ThreadPool] = {}
        self._lock = threading.Lock()

    def random(self, count: int) -> bytes:
        return os.urandom(count)

    def below(self, count: int) -> int:
        return int.from_bytes(self.random(6), "little") % count

    def some(self, items: list[_T], count: int) -> list[_T]:
        """Return at most `count` neighbours, from a random place."""
        start = self.below(len(items)) if len(items) > count else 0
        return (items[start:] + items[:start])[:count]

    def time(self) -> float:
        return round(time.time(), 3)

    def monotonic(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def every(self, seconds: float, action: Callable[[], None]) -> Callable[[], None]:
        """Repeat `action` in the background until the returned function is called."""
        stopped = threading.Event()

        def repeat() -> None:
            while not stopped.wait(seconds):
                action()

        thread = threading.Thread(target=repeat, name="snapstore-renew", daemon=True)
        thread.start()

        def stop() -> None:
            stopped.set()
            thread.join()

        return stop

    def submit(self, pool: Pool, function: Callable[..., _R], *arguments: Any) -> Job[_R]:
        with self._lock:
            if pool not in self._pools:
                from snapstore.threads import ThreadPool

                self._pools[pool] = ThreadPool(_THREADS[pool], f"snapstore-{pool}")
            return self._pools[pool].submit(function, *arguments)

    def map(
        self, pool: Pool | None, function: Callable[[_T], _R], items: Iterable[_T], ahead: int | None = None
    ) -> Generator[_R, None, None]:
        """Yield results in order, with at most `ahead` jobs under way. With no pool, use no thread."""
        if pool is None or (isinstance(items, list) and len(items) < 2):
            yield from map(function, items)
            return
        jobs: deque[Job[_R]] = deque()
        try:
            for item in items:
                jobs.append(self.submit(pool, function, item))
                if len(jobs) >= (ahead or _THREADS[pool]):
                    yield jobs[0].result()
                    jobs.popleft()
            while jobs:
                yield jobs[0].result()
                jobs.popleft()
        finally:
            abandon(jobs)

    def close(self) -> None:
        with self._lock:
            pools, self._pools = self._pools, {}
        for pool in pools.values():
            pool.shutdown()
