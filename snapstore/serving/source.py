"""Reads of a stored image on behalf of a VM, which cannot be told to try again later."""

import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from snapstore.errors import Denied, SnapstoreError, Unavailable
from snapstore.serving.sparse import PAGE, Buffer, page_count

if TYPE_CHECKING:
    from snapstore import Snapshot

DEADLINE_S = 60.0

_SEQUENTIAL_BYTES = 256 << 10
_MAX_AHEAD_BYTES = 16 << 20

_T = TypeVar("_T")
log = logging.getLogger(__name__)


class WouldWait(Exception):
    """The bytes are not on this node."""


def retrying(attempt: Callable[[], _T], deadline_s: float) -> _T:
    """Repeat `attempt` while the store is down. One attempt may outlast the deadline: callers time it too."""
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
    """One image of an open snapshot."""

    def __init__(self, snapshot: "Snapshot", name: str, deadline_s: float) -> None:
        self.name = name
        self.image = snapshot.image(name)
        self.size: int = self.image.size
        self.deadline_s = deadline_s
        self._snapshot = snapshot
        self._streak_start = self._streak_end = 0

    def read_now(self, offset: int, length: int) -> Buffer:
        self._follow(offset, length)
        data: Buffer | None = self.image.read_nowait(offset, length)
        if data is None:
            raise WouldWait
        return data

    def read(self, offset: int, length: int) -> Buffer:
        self._follow(offset, length)
        streak = self._streak_end - self._streak_start
        if streak >= _SEQUENTIAL_BYTES:
            self._fetch_ahead(offset, min(4 * streak, _MAX_AHEAD_BYTES))
        return retrying(lambda: self.image.read(offset, length), self.deadline_s)

    def _follow(self, offset: int, length: int) -> None:
        # Read-ahead arrives slightly out of order, so "sequential" has some slack.
        if abs(offset - self._streak_end) > _SEQUENTIAL_BYTES + length or offset < self._streak_start:
            self._streak_start = self._streak_end = offset
        self._streak_end = max(self._streak_end, offset + length)

    def _fetch_ahead(self, offset: int, length: int) -> None:
        pages = range(offset // PAGE, page_count(min(offset + length, self.size)))
        try:
            self._snapshot.prefetch({self.name: pages})
        except (SnapstoreError, OSError) as error:
            # The read that follows reports whatever concerns its own pages.
            log.debug("reading ahead in %s failed: %s", self.name, error)
