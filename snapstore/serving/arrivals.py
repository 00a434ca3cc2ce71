"""Prefetched pages on their way into a mount's page cache.

They are decoded in bulk as each request ends, and announced to whoever asks the kernel to read them.
Those reads are then answered from here, several times as fast as from their frames.
"""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from snapstore.limits import PAGE
from snapstore.serving.working_set import RUN_PAGES, Runs, WorkingSet, pages_of, runs_of

if TYPE_CHECKING:
    from snapstore import Snapshot

_HELD_S = 5
"""Pages that a fault had already brought in are never asked for."""


class Arrivals:
    def __init__(self, snapshot: "Snapshot", working_set: WorkingSet) -> None:
        self._snapshot = snapshot
        self._working_set = working_set
        self._held: dict[str, dict[int, memoryview]] = {}
        self._batches: list[Runs] = []
        self._running = 0
        self._closed = threading.Event()
        self._progress = threading.Condition()

    def start(self, then: Callable[[], None]) -> None:
        def run() -> None:
            try:
                self._working_set.prefetch(self._fetch)
            finally:
                then()
                with self._progress:
                    self._running -= 1
                    self._progress.notify_all()
            self._closed.wait(_HELD_S)
            self._held = {}

        with self._progress:
            self._running += 1
        threading.Thread(target=run, name="prefetch", daemon=True).start()

    def after(self, count: int) -> list[Runs]:
        """Wait for batches of pages past the first `count`. Once the prefetch is over there are none."""
        with self._progress:
            self._progress.wait_for(lambda: len(self._batches) > count or not self._running)
            return self._batches[count:]

    def take(self, image: str, offset: int, length: int) -> bytes | None:
        """Return whole pages if all of them are held."""
        if not (held := self._held.get(image)) or offset % PAGE or length % PAGE:
            return None
        try:
            return b"".join([held.pop(page) for page in range(offset // PAGE, (offset + length) // PAGE)])
        except KeyError:
            return None

    def close(self) -> None:
        self._closed.set()

    def _fetch(self, hint: Mapping[str, Sequence[int]]) -> None:
        awaited = {name: pages_of(runs) for name, runs in self._working_set.placed.items()}

        def arrived(image: str, pages: Iterable[int]) -> None:
            with self._progress:
                ready = sorted(awaited[image].intersection(pages))
                awaited[image].difference_update(ready)
            if not ready:
                return
            data = memoryview(self._snapshot.image(image).read_pages(ready))
            decoded = {page: data[at * PAGE : (at + 1) * PAGE] for at, page in enumerate(ready)}
            with self._progress:
                self._held.setdefault(image, {}).update(decoded)
                self._batches.append({image: runs_of(ready, RUN_PAGES)})
                self._progress.notify_all()

        self._snapshot.prefetch(hint, arrived)
        # What is left needed no request: zero pages, or all the pages of a local store.
        for image, pages in awaited.items():
            rest = sorted(pages)
            for at in range(0, len(rest), 1024):
                arrived(image, rest[at : at + 1024])
