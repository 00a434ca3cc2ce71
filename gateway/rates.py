"""Limits on how fast something may happen, and on how much of it may be held at once."""

import time


class TokenBucket:
    """Starts full, and fills again at `capacity` in each `period_s`."""

    def __init__(self, capacity: float, period_s: float) -> None:
        self.capacity = capacity
        self._period_s = period_s
        self._used = 0.0
        self._since = time.monotonic()

    def take(self, amount: float = 1) -> bool:
        now = time.monotonic()
        self._used = max(0.0, self._used - (now - self._since) * self.capacity / self._period_s)
        self._since = now
        if self._used + amount > self.capacity:
            return False
        self._used += amount
        return True

    @property
    def full(self) -> bool:
        return self.take(0) and not self._used


class Reserve:
    def __init__(self, size: int) -> None:
        self._left = size

    def take(self, wanted: int) -> int:
        """As much of it as is left."""
        taken = min(wanted, self._left)
        self._left -= taken
        return taken

    def give_back(self, amount: int) -> None:
        self._left += amount
