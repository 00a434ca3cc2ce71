"""A limit on a rate, as a token bucket."""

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
