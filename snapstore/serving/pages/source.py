"""Reads of a stored image on behalf of a VM, which cannot be told to try again later."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from snapstore.errors import Denied, Unavailable
from snapstore.limits import PAGE

if TYPE_CHECKING:
    from snapstore.read.snapshot import Snapshot

DEADLINE_S = 60.0

_T = TypeVar("_T")


def retrying(attempt: Callable[[], _T], deadline_s: float) -> _T:
    """Repeat `attempt` while the store is down. One attempt may overrun, so callers also watch the time."""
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


class ServedImage:
    """One image of an open snapshot. `reader` serves what is on this node, and `fetch` gets the rest."""

    def __init__(self, snapshot: "Snapshot", name: str, deadline_s: float) -> None:
        from snapstore.read.snapshot import view_of

        self.name = name
        self._image = snapshot.image(name)
        self.reader = view_of(snapshot).map(name).reader
        self.size: int = self._image.size
        self.deadline_s = deadline_s

    def fetch(self, first: int, count: int) -> bytes:
        """Return whole pages. The image's last page is padded with zeros."""
        data = retrying(lambda: self._image.read(first * PAGE, count * PAGE), self.deadline_s)
        return data.ljust(count * PAGE, b"\0")
