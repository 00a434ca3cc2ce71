"""What each node runs now. Nodes ask each other for it, so it costs the store nothing."""

import asyncio
from typing import Protocol

from pydantic import BaseModel

from lifecycle import clock
from lifecycle.cluster.leases import Leases
from lifecycle.records.models import CheckpointEntry, Lease

PATIENCE_S = 2


class Share(BaseModel):
    """What one team uses."""

    sandboxes: int = 0
    memory_mib: int = 0
    requests: int = 0
    """In the last minute."""

    def __add__(self, other: "Share") -> "Share":
        return Share(**{name: value + getattr(other, name) for name, value in self})


class Load(BaseModel):
    sandboxes: int
    max_sandboxes: int
    memory_mib: int
    max_memory_mib: int
    accepting: bool
    """False while the node drains, has no lease, or is short of disk."""
    teams: dict[str, Share]
    wanted: dict[str, Share]
    """For each team, the guest that the node is about to admit or refuse."""

    def room_for(self, memory_mib: int) -> int:
        """How many more guests of this size fit."""
        by_memory = (self.max_memory_mib - self.memory_mib) // max(memory_mib, 1)
        return max(0, min(self.max_sandboxes - self.sandboxes, by_memory)) if self.accepting else 0

    @property
    def fullness(self) -> float:
        return max(self.sandboxes / self.max_sandboxes, self.memory_mib / self.max_memory_mib)


class Remote(Protocol):
    """Calls to other nodes. The API makes them."""

    async def load(self, peer: Lease) -> Load | None:
        """None if the node does not answer."""

    async def fork(self, peer: Lease, parent_id: str, point: CheckpointEntry, timeout_s: int) -> str | None:
        """Starts a fork there and returns its id, or None if the node has no room or cannot be reached."""


class Loads:
    def __init__(self, leases: Leases) -> None:
        self.remote: Remote | None = None
        self._leases = leases
        self._last: dict[str, tuple[float, Load]] = {}
        """For each node, when it was asked and what it answered."""
        self._silent_until: dict[str, float] = {}

    async def of(self, peer: Lease) -> Load | None:
        """None if the node does not answer, or is of a release that cannot."""
        self._forget_dead()
        asked = clock.monotonic()
        if self.remote is None or not peer.reports_load or asked < self._silent_until.get(peer.node, asked):
            return None
        try:
            async with asyncio.timeout(PATIENCE_S):
                load = await self.remote.load(peer)
        except TimeoutError:
            # A hung node keeps its lease for a while, and must not hold up every start until then.
            self._silent_until[peer.node] = clock.monotonic() + PATIENCE_S
            return None
        if load is not None and asked >= self._last.get(peer.node, (asked,))[0]:
            self._last[peer.node] = asked, load
        return load

    async def refresh(self) -> None:
        await asyncio.gather(*map(self.of, list(self._leases.peers.values())))

    def last(self) -> list[Load]:
        """The newest answer of each other node that lives."""
        return [load for node, (_, load) in self._last.items() if node in self._leases.peers]

    def _forget_dead(self) -> None:
        """Each restart of a node brings a new id."""
        for known in (self._last, self._silent_until):
            for node in known.keys() - self._leases.peers.keys():
                del known[node]
