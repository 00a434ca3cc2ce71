"""What a node does unasked: lease freezes, timeouts, automatic checkpoints, failover and drain."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from weakref import WeakKeyDictionary

from lifecycle.channel import ChannelError
from lifecycle.control import history, operations
from lifecycle.control.node import Elsewhere, Node, Raced
from lifecycle.control.running import Running
from lifecycle.control.states import State
from lifecycle.control.tasks import Tasks
from lifecycle.errors import CannotLoad, Full, Missing, ServiceError
from snapstore.errors import SnapstoreError, Superseded

log = logging.getLogger(__name__)

TICK_S = 0.1
RETRY_S = 2
SAMPLE_INTERVAL_S = 10
DRAINS_AT_ONCE = 8

Chore = Callable[[Running], Awaitable[None]]


async def sample(running: Running) -> None:
    with contextlib.suppress(ChannelError):
        running.samples.append(await running.guest.channel.metrics())


class Supervisor:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._loops = Tasks()
        self._not_before: WeakKeyDictionary[Running, dict[str, float]] = WeakKeyDictionary()

    def start(self) -> None:
        self._loops.spawn(self._keep_ticking(), "supervising")
        self._loops.spawn(self._keep_adopting(), "failover")

    async def close(self) -> None:
        await self._loops.cancel()

    async def _keep_ticking(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            for running in self._node.running.values():
                self._tick(running)

    def _tick(self, running: Running) -> None:
        leases, interval_s = self._node.leases, self._node.settings.checkpoint_interval_s
        if not leases.held:
            running.lapsed = True
            if not running.guest.machine.frozen:
                self._start(running, self._freeze)
        elif running.lapsed or running.record.owner != leases.node:
            self._start(running, self._regain)
        elif leases.draining or running.halting:
            return
        elif running.record.end_at <= time.time():
            self._start(running, self._expire)
        elif running.record.id in self._node.locks.names():
            return
        elif running.staged or history.expired(running.record):
            self._start(running, self._settle)
        elif interval_s and time.monotonic() - running.last_cut >= interval_s:
            self._start(running, self._checkpoint)
        else:
            self._start(running, sample, rest_s=SAMPLE_INTERVAL_S)

    def _start(self, running: Running, chore: Chore, rest_s: float = 0) -> None:
        """One at a time of each chore, with a rest after it, or after its failure."""
        name, not_before = chore.__name__.lstrip("_"), self._not_before.setdefault(running, {})
        if time.monotonic() < not_before.setdefault(name, time.monotonic() + rest_s):
            return
        not_before[name] = float("inf")

        async def run() -> None:
            wait_s: float = RETRY_S
            try:
                with contextlib.suppress(Elsewhere, Raced, Missing):
                    await chore(running)
                wait_s = rest_s
            except Superseded as error:
                await self._node.lose(running, error)
            finally:
                not_before[name] = time.monotonic() + wait_s

        self._node.tasks.spawn(run(), f"the {name} step", running.record.id)

    async def _freeze(self, running: Running) -> None:
        log.warning("frozen: this node cannot renew its lease", extra={"sandbox": running.record.id})
        await running.guest.freeze()
        running.lapsed = True

    async def _regain(self, running: Running) -> None:
        """While the lease record lasts nobody can take a sandbox. Once it has gone, it is a race."""
        leases = self._node.leases
        if running.record.owner != leases.node:
            await running.guest.freeze()
            await running.claim.move_to(leases.node)
        running.lapsed = False
        if not running.halting:
            await running.guest.thaw()
        log.info("running again under a renewed lease", extra={"sandbox": running.record.id})

    async def _expire(self, running: Running) -> None:
        async with self._node.hold(running.record.id) as held:
            await operations.expire(self._node, held)

    async def _settle(self, running: Running) -> None:
        await running.settle()

    async def _checkpoint(self, running: Running) -> None:
        """Only cuts. The upload is another chore, so that it holds up no request."""
        async with self._node.hold(running.record.id) as held:
            if held is running:
                await running.cut("automatic")

    async def _keep_adopting(self) -> None:
        while True:
            await self._node.orphans_likely.wait()
            self._node.orphans_likely.clear()
            try:
                await self._adopt_orphans()
            except (SnapstoreError, ServiceError, OSError) as error:
                log.warning("cannot look for orphans yet: %s", error)
                await asyncio.sleep(RETRY_S)
                self._node.orphans_likely.set()

    async def _adopt_orphans(self) -> None:
        node = self._node
        while not node.leases.held:
            await asyncio.sleep(TICK_S)
        for record, _ in (await node.sandboxes.all()).values():
            owned = record.id in node.running or record.owner in node.leases.peers
            if record.state in (State.CREATING, State.RUNNING) and not owned and not node.leases.draining:
                await asyncio.wait([node.tasks.spawn(self._adopt(record.id), "failover", record.id)])

    async def _adopt(self, sandbox_id: str) -> None:
        """One that does not fit here is left for another node, or for its next request."""
        with contextlib.suppress(Elsewhere, Raced, Missing, Full, CannotLoad):
            async with self._node.hold(sandbox_id) as held:
                if held.record.end_at <= time.time():
                    await operations.expire(self._node, held)
                else:
                    await self._node.here(held)

    async def drain(self) -> bool:
        """Pause every sandbox, and say whether all are durable."""
        node, turns = self._node, asyncio.Semaphore(DRAINS_AT_ONCE)
        node.leases.draining = True
        node.tasks.spawn(node.leases.renew(), "announcing the drain")

        async def pause(sandbox_id: str) -> bool:
            # The lock also waits out a create or a resume that is under way.
            async with turns, node.locks.hold(sandbox_id):
                try:
                    if (running := node.running.get(sandbox_id)) is not None:
                        await operations.pause(node, running, draining=True)
                except Exception as error:
                    log.error("not paused, so it falls back: %s", error, extra={"sandbox": sandbox_id})
                    return False
                return True

        # Twice, for the children of a fork that the first round waited for.
        failed: set[str] = set()
        for _ in range(2):
            ids = list({*node.running, *node.locks.names()} - failed)
            paused = await asyncio.gather(*map(pause, ids))
            failed.update(sandbox_id for sandbox_id, done in zip(ids, paused, strict=True) if not done)
        return not failed
