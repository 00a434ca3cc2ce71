"""When to send a request again, on another connection, because its answer is slow to start."""

import threading
from collections import deque

FIRST_DELAY_S = 0.06
"""Until there is a history. A bucket in the same region has usually begun to answer by then."""
LEAST_DELAY_S = 0.04
"""A shorter wait is more often a busy machine than a stalled request."""
MOST_HEDGES = 3
"""For one request, since a hedge may stall too."""
BURST = 16
SHARE = 0.125
"""Hedges are at most `BURST` plus this share of requests, so that a slow server is not made slower."""
_REMEMBERED = 32


class Hedging:
    def __init__(self) -> None:
        self.sent = 0
        self._allowance = float(BURST)
        self._waits: dict[str, deque[float]] = {}
        self._delays: dict[str, float] = {}
        self._lock = threading.Lock()

    def delay_s(self, method: str) -> float:
        """How long a request may go without a sign of life before it counts as late."""
        return self._delays.get(method) or max(self._delays.get("GET", 0), FIRST_DELAY_S)

    def allow(self) -> bool:
        with self._lock:
            if self._allowance < 1:
                return False
            self._allowance -= 1
            self.sent += 1
            return True

    def record(self, method: str, wait_s: float) -> None:
        """Note how long the copy that won waited for its first byte. So stalls do not raise the delay."""
        with self._lock:
            self._allowance = min(self._allowance + SHARE, BURST)
            waits = self._waits.setdefault(method, deque(maxlen=_REMEMBERED))
            waits.append(wait_s)
            ranked, last = sorted(waits), len(waits) - 1
            self._delays[method] = max(LEAST_DELAY_S, 2 * ranked[last // 2], 1.25 * ranked[last * 9 // 10])
