"""Prefetch the pages that the last resume touched, and record the ones that this one touches.

The stored list of those pages is the hint. A page that is put into a VM's memory ahead of time never
faults, so we cannot learn whether it was needed, and the hint could only grow. So a random part of the hint
is put on trial: those pages are fetched to the node but not put into the VM. The ones that the VM then
touches stay in the hint, and the others leave it.
"""

import logging
import random
import threading
from collections.abc import Callable, Collection, Iterable
from contextlib import nullcontext
from typing import TYPE_CHECKING

from snapstore.errors import SnapstoreError
from snapstore.kernel.buffers import Words, checked, filled, lib, owned, u64
from snapstore.kernel.locations import distinct, joined, stretches, words
from snapstore.limits import MAX_WORKING_SET_PAGES, PAGE, page_count

if TYPE_CHECKING:
    from snapstore.read.snapshot import Snapshot

RECORD_S = 10.0

_RUN_PAGES = 32
"""The most that the kernel reads for one call of `posix_fadvise`."""
_ON_TRIAL = 1 / 8
_PLACED_PAGES = (64 << 20) // PAGE
_WORTH_SAVING = 0.02
_SCAN_PAGES = (16 << 20) // PAGE

Runs = dict[str, list[tuple[int, int]]]
"""(first page, count) pairs, by image."""

log = logging.getLogger(__name__)


class Touches:
    """The pages of one image that the VM asked for, in order. C records them."""

    def __init__(self) -> None:
        self.handle = owned(lib.ps_touches_new(), lib.ps_touches_free)

    def start(self) -> None:
        checked(lib.ps_touches_start(self.handle, MAX_WORKING_SET_PAGES))

    def add(self, first: int, count: int) -> None:
        lib.ps_touches_add(self.handle, first, count)

    def stop(self) -> Words:
        pages = filled(lib.ps_touches_stop(self.handle))
        lib.ps_touches_take(self.handle, u64(pages))
        return pages


class WorkingSet:
    """The hint of one open snapshot. It is only a hint, so failures are logged and never raised."""

    def __init__(
        self,
        snapshot: "Snapshot",
        *,
        images: Collection[str] | None = None,
        fill: bool = True,
        will_record: bool = True,
    ) -> None:
        """Cover `images`, or all. With `fill`, their other pages are fetched too once the VM misses one."""
        from snapstore.read.fill import Fill
        from snapstore.read.snapshot import view_of

        self._snapshot = snapshot
        self._view = view_of(snapshot)
        self._on_trial = _ON_TRIAL if will_record else 0
        self._pages = {name: page_count(image.size) for name, image in self._view.manifest.images.items()}
        self._images = [name for name in self._pages if images is None or name in images]
        self.touches = {name: Touches() for name in self._images}
        self._fill = Fill(self._view, self._images) if fill else None
        self._hint: dict[str, Words] | None = None
        self._placed: dict[str, list[int]] = {name: [] for name in self._images}
        self._timer: threading.Timer | None = None
        self._has_recorded = False
        self._fetched = False
        self._loading = threading.Lock()
        self._fetching = threading.Lock()
        self._saving = threading.Lock()

    def prefetch(self, place: Callable[[Runs], None]) -> None:
        """Bring the hint's pages to this node, once. As they come, `place` gets those to put in the VM."""
        with self._fetching:
            try:
                if not self._fetched:
                    self._fetch(
                        {name: pages for name, pages in self._load().items() if name in self._images}, place
                    )
                self._fetched = True
            except (SnapstoreError, OSError) as error:
                log.warning("cannot prefetch the working set of %s: %s", self._snapshot.id, error)

    def record(self, seconds: float) -> bool:
        """Start recording, for the first VM only. Later VMs find pages in place, and would fault on few."""
        if self._has_recorded or seconds <= 0:
            return False
        for touches in self.touches.values():
            touches.start()
        self._has_recorded = True
        self._timer = threading.Timer(seconds, self.save)
        self._timer.daemon = True
        self._timer.start()
        return True

    def save(self) -> None:
        """End the recording, and store the hint if it differs enough from the stored one."""
        with self._saving:
            # The timer refers back to this object, which would otherwise wait for Python's collector.
            timer, self._timer = self._timer, None
            if timer is None:
                return
            timer.cancel()
            try:
                self._store({name: touches.stop() for name, touches in self.touches.items()})
            except (SnapstoreError, OSError) as error:
                log.warning("cannot store the working set of %s: %s", self._snapshot.id, error)

    def close(self) -> None:
        if self._fill:
            self._fill.close()

    def _fetch(self, hint: dict[str, Words], place: Callable[[Runs], None]) -> None:
        share = min(1 - self._on_trial, _PLACED_PAGES / max(sum(map(len, hint.values())), 1))
        awaited: dict[str, set[int]] = {}
        announcing = threading.Lock()

        def arrived(image: str, pages: Iterable[int]) -> None:
            with announcing:
                if image not in awaited:
                    awaited[image] = pages_of(run for run in runs_of(hint[image]) if random.random() < share)
                ready = sorted(awaited[image].intersection(pages))
                awaited[image].difference_update(ready)
                self._placed[image] += ready
            if ready:
                place({image: runs_of(words(ready))})

        with self._fill.behind(self._locations(hint)) if self._fill else nullcontext():
            if hint:
                self._snapshot.prefetch(hint, arrived)
        # What is left needed no request: zero pages, or all the pages of a local store.
        for image, pages in hint.items():
            arrived(image, pages)

    def _locations(self, pages: dict[str, Words]) -> Words:
        view = self._view
        return joined(view.node.objects.each(lambda name: view.map(name).locate(pages[name]), pages))

    def _store(self, touched: dict[str, Words]) -> None:
        old = self._load()
        new: dict[str, Collection[int]] = dict(old)
        gained = 0
        for name, pages in touched.items():
            used = dict.fromkeys([*self._placed[name], *pages])
            # An image that was not used, or was read whole as by a copy or a Full, teaches nothing.
            if pages and len(used) <= max(_SCAN_PAGES, 0.9 * self._pages[name]):
                new[name] = used
                gained += len(used.keys() - set(old.get(name, ())))
        total = sum(map(len, old.values()))
        lost = total + gained - sum(map(len, new.values()))
        if gained > _WORTH_SAVING * total or lost > total / 4 or self._has_scattered(new):
            self._snapshot.save_working_set({name: pages for name, pages in new.items() if pages})

    def _has_scattered(self, hint: dict[str, Collection[int]]) -> bool:
        """An unchanged hint may still need a new bundle: release 0.1 wrote none, and saves replace pages."""
        from snapstore.read.bundling import is_scattered

        if not self._fetched:
            return False
        pages = self._view.pages
        locations = self._locations({name: distinct(some) for name, some in hint.items()})
        return is_scattered(pages, pages.unbundled(locations))

    def _load(self) -> dict[str, Words]:
        with self._loading:
            if self._hint is None:
                self._hint = self._snapshot.working_set()
            return self._hint


def pages_of(runs: Iterable[tuple[int, int]]) -> set[int]:
    return {page for first, count in runs for page in range(first, first + count)}


def runs_of(pages: Words) -> list[tuple[int, int]]:
    """Join neighbours into (first, count) pairs."""
    return [
        (at, min(_RUN_PAGES, first + count - at))
        for first, count in stretches(pages)
        for at in range(first, first + count, _RUN_PAGES)
    ]
