"""Prefetch the pages that the last resume touched, and record the ones that this one touches.

A page put into a VM's memory ahead of time never faults, so nobody learns whether it was needed.
Some pages of the hint are therefore only brought to the node, and stay in the hint only if they are
then touched. Stale pages leave that way, and a page that is in use is never dropped on a guess.
"""

import logging
import random
import threading
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from snapstore.errors import SnapstoreError
from snapstore.limits import PAGE, page_count

if TYPE_CHECKING:
    from snapstore import Snapshot

RECORD_S = 10.0

RUN_PAGES = 32
"""What the kernel reads for one piece of advice."""
_ON_TRIAL = 1 / 8
_PLACED_PAGES = (64 << 20) // PAGE
_WORTH_SAVING = 0.02
_SCAN_PAGES = (16 << 20) // PAGE

Runs = dict[str, list[tuple[int, int]]]
Touched = Callable[[], Mapping[str, Iterable[tuple[int, int]]]]

log = logging.getLogger(__name__)


class WorkingSet:
    """The hint of one open snapshot. It is only a hint, so failures are logged and never raised."""

    def __init__(self, snapshot: "Snapshot") -> None:
        self._snapshot = snapshot
        self._pages = {name: page_count(image.size) for name, image in snapshot.info.images.items()}
        self._hint: dict[str, list[int]] | None = None
        self.placed: Runs = {}
        self._touched: Runs | None = None
        self._elsewhere: Touched = dict
        self._timer: threading.Timer | None = None
        self._fetched = False
        self._loading = threading.Lock()
        self._fetching = threading.Lock()
        self._saving = threading.Lock()

    def prefetch(self, fetch: Callable[[Mapping[str, Sequence[int]]], None] | None = None) -> Runs:
        """Bring the hint's pages to this node, once. Return those to put in place ahead of their faults."""
        with self._fetching:
            try:
                hint = self._load()
                if hint and not self._fetched:
                    (fetch or self._snapshot.prefetch)(hint)
                self._fetched = True
            except (SnapstoreError, OSError) as error:
                log.warning("cannot prefetch the working set of %s: %s", self._snapshot.id, error)
                return {}
        return self.placed

    def record(self, seconds: float, elsewhere: Touched = dict) -> bool:
        """Start the only recording: later VMs find pages in place, and would show too little.

        `elsewhere` is asked at its end for the pages that were touched without a call to `touch`.
        """
        if self._timer is not None or seconds <= 0:
            return False
        self._touched = {name: [] for name in self._pages}
        self._elsewhere = elsewhere
        self._timer = threading.Timer(seconds, self.save)
        self._timer.daemon = True
        self._timer.start()
        return True

    def touch(self, image: str, first: int, count: int) -> None:
        if (touched := self._touched) is not None:
            touched[image].append((first, count))

    def save(self) -> None:
        """End the recording, and store the hint if it has gained enough."""
        with self._saving:
            touched, self._touched = self._touched, None
            if touched is None or self._timer is None:
                return
            self._timer.cancel()
            for name, runs in self._elsewhere().items():
                touched[name] += runs
            self._elsewhere = dict
            try:
                self._store({name: pages_of(runs) for name, runs in touched.items()})
            except (SnapstoreError, OSError) as error:
                log.warning("cannot store the working set of %s: %s", self._snapshot.id, error)

    def _store(self, touched: dict[str, set[int]]) -> None:
        old = self._load()
        new = {}
        gained = 0
        for name, pages in touched.items():
            before = set(old.get(name, ()))
            # An image that was not used, or was read whole as by a copy or a Full, teaches nothing.
            used = pages | pages_of(self.placed.get(name, ()))
            if not pages or len(used) > max(_SCAN_PAGES, 0.9 * self._pages[name]):
                new[name] = before
                continue
            new[name] = used
            gained += len(pages - before)
        total = sum(map(len, old.values()))
        lost = total + gained - sum(map(len, new.values()))
        if gained > _WORTH_SAVING * total or lost > total / 4:
            hint = {name: array("Q", sorted(pages)) for name, pages in new.items() if pages}
            self._snapshot.save_working_set(hint)

    def _load(self) -> dict[str, list[int]]:
        with self._loading:
            if self._hint is None:
                # An inherited hint may name images and pages that this snapshot lacks.
                hint = {
                    name: sorted(page for page in pages if page < self._pages[name])
                    for name, pages in self._snapshot.working_set().items()
                    if name in self._pages
                }
                total = sum(map(len, hint.values()))
                share = min(1 - _ON_TRIAL, _PLACED_PAGES / max(total, 1))
                self.placed = {
                    name: [run for run in runs_of(pages, RUN_PAGES) if random.random() < share]
                    for name, pages in hint.items()
                }
                self._hint = hint
            return self._hint


def pages_of(runs: Iterable[tuple[int, int]]) -> set[int]:
    return {page for first, count in runs for page in range(first, first + count)}


def runs_of(pages: Iterable[int], longest: int) -> list[tuple[int, int]]:
    """Join neighbours into (first, count) pairs, in the order given."""
    runs = []
    first = count = 0
    for page in pages:
        if page != first + count or count == longest:
            if count:
                runs.append((first, count))
            first, count = page, 0
        count += 1
    if count:
        runs.append((first, count))
    return runs
