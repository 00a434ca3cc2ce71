"""The cluster's scheduled tidying: retention, leftovers of crashes, and gc. Nodes take turns."""

import asyncio
import contextlib
import logging
import random
import time

from lifecycle.control import history, meters, operations
from lifecycle.control.claim import delete_branch
from lifecycle.control.node import Node
from lifecycle.control.origins import Origins
from lifecycle.control.records import Sandbox, UpkeepTurn
from lifecycle.control.registry import Registry, Stored
from lifecycle.control.states import Event, State
from snapstore.errors import Conflict, NotFound, SnapstoreError

log = logging.getLogger(__name__)

IDEMPOTENCY_S = 24 * 3600
STRAY_SNAPSHOT_S = 3600


class Upkeep:
    def __init__(self, node: Node, origins: Origins) -> None:
        self._node = node
        self._origins = origins
        self._turns = Registry(node.store, "", UpkeepTurn)
        self._stray_since: dict[str, float] = {}
        self._trimmed: dict[str, str] = {}
        """The version of each paused sandbox's record when its branch was last trimmed."""

    async def keep_running(self) -> None:
        interval_s = self._node.settings.upkeep_interval_s
        while interval_s:
            await asyncio.sleep(interval_s * random.uniform(1, 1.1))
            self._node.orphans_likely.set()
            await asyncio.wait([self._node.tasks.spawn(self._take_turn(interval_s), "upkeep")])

    async def _take_turn(self, interval_s: float) -> None:
        """The clock only spaces the turns out. Two at once are safe."""
        last = await self._turns.get("upkeep")
        if last is not None and 0 <= time.time() - last.record.time < interval_s:
            return
        turn = UpkeepTurn(node=self._node.leases.node, time=time.time())
        try:
            await self._turns.put("upkeep", turn, last.version if last else None)
        except Conflict:
            return
        await self._tend_sandboxes()
        await self._delete_stray_branches()
        requests = operations.create_requests(self._node)
        for name, (request, version) in (await requests.all()).items():
            if request.time < time.time() - IDEMPOTENCY_S:
                await requests.delete(name, version)
        collected = await asyncio.to_thread(self._node.store.gc)
        meters.FREED_BYTES.inc(collected.freed_bytes)
        log.info("upkeep is done", extra={"freed_bytes": collected.freed_bytes})

    async def _tend_sandboxes(self) -> None:
        # Epochs are read before records: see `_trim_paused`.
        epochs = {b.name: b.epoch for b in await asyncio.to_thread(self._node.store.list, "sandboxes/")}
        records = await self._node.sandboxes.all()
        self._trimmed = {name: version for name, version in self._trimmed.items() if name in records}
        for stored in records.values():
            record = stored.record
            try:
                if record.gone:
                    if record.state is not State.KILLED:
                        stored = await self._node.sandboxes.swap(stored, lambda r: r.apply(Event.KILL))
                        log.info("its retention has ended", extra={"sandbox": record.id})
                    await self._node.bury(stored)
                elif record.state is State.PAUSED and record.branch in epochs:
                    await self._trim_paused(stored, epochs[record.branch])
            except (Conflict, NotFound):
                log.debug("changed meanwhile", extra={"sandbox": record.id})
            except SnapstoreError as error:
                log.warning("upkeep failed: %s", error, extra={"sandbox": record.id})

    async def _trim_paused(self, stored: Stored[Sandbox], epoch: int) -> None:
        """`epoch` is older than the paused record, so any resume since then makes `forget` fail."""
        if history.expired(stored.record):
            keep = self._node.settings.keep_checkpoints
            stored = await self._node.sandboxes.swap(stored, lambda record: history.trim(record, keep))
        record = stored.record
        if self._trimmed.get(record.id) != stored.version:
            ids = [entry.id for entry in record.checkpoints]
            await asyncio.to_thread(
                self._node.store.forget, record.branch, keep_last=1, keep=ids, epoch=epoch
            )
            self._trimmed[record.id] = stored.version

    async def _delete_stray_branches(self) -> None:
        store = self._node.store
        # A sandbox's record is written before its branch, so branches are listed first.
        branches = await asyncio.to_thread(store.list, "sandboxes/")
        recorded = await self._node.sandboxes.names()
        for branch in branches:
            if branch.name.removeprefix("sandboxes/") not in recorded:
                await delete_branch(store, branch.name)
        # A snapshot's record is written after its branch, so that one gets time to appear.
        named, names = await self._origins.snapshots.all(), await self._origins.snapshots.names()
        if names - named.keys():
            return
        strays = {branch.name for branch in await asyncio.to_thread(store.list, "snapshots/")}
        strays -= {stored.record.branch for stored in named.values()}
        self._stray_since = {name: self._stray_since.get(name, time.monotonic()) for name in strays}
        for name, since in self._stray_since.items():
            if time.monotonic() - since > STRAY_SNAPSHOT_S:
                with contextlib.suppress(NotFound):
                    await delete_branch(store, name)
