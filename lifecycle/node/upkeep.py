"""The cluster's scheduled upkeep: retention, leftovers of crashes, and gc. Nodes take turns."""

import asyncio
import logging
import random
from dataclasses import dataclass

from lifecycle import clock, meters
from lifecycle.cluster.claim import delete_branch
from lifecycle.errors import ServiceError
from lifecycle.records.models import UpkeepTurn
from lifecycle.records.records import Records
from lifecycle.records.registry import read
from lifecycle.records.states import Event, State
from lifecycle.sandbox.ownership import Ownership
from lifecycle.settings import NodeSettings
from lifecycle.tasks import Tasks
from snapstore.errors import Conflict, Damaged, NoSpace, NotFound, SnapstoreError, Unsupported
from snapstore.store import Store

log = logging.getLogger(__name__)

IDEMPOTENCY_S = 24 * 3600
STRAY_SNAPSHOT_S = 3600
SWEEP_S = 24 * 3600
"""How often a cluster with a database looks for stray branches. That reads every branch."""
TENDED_AT_ONCE = 8


@dataclass
class Upkeep:
    store: Store
    records: Records
    owned: Ownership
    settings: NodeSettings
    tasks: Tasks

    def __post_init__(self) -> None:
        self._stray_since: dict[str, float] = {}

    async def keep_running(self) -> None:
        interval_s = self.settings.upkeep_interval_s
        while interval_s:
            await asyncio.sleep(interval_s * random.uniform(1, 1.1))
            self.owned.leases.orphans_likely.set()
            await asyncio.wait([self.tasks.spawn(self._take_turn(interval_s), "upkeep")])

    async def _take_turn(self, interval_s: float) -> None:
        """The clock only spaces the turns out. Two at once are safe."""
        sweeps = True
        try:
            last = await self.records.turns.get("upkeep")
            if last is not None and 0 <= clock.now() - last.record.time < interval_s:
                return
            turn = UpkeepTurn(node=self.owned.leases.node, time=clock.now(), swept_at=clock.now())
            if self.records.database and last and 0 <= turn.time - last.record.swept_at < SWEEP_S:
                # A node that is waiting to see whether a branch is a stray must look again.
                sweeps, turn.swept_at = bool(self._stray_since), last.record.swept_at
            await self.records.turns.put("upkeep", turn, last.version if last else None)
        except Conflict:
            return
        except (Damaged, NoSpace) as error:
            log.warning("upkeep runs out of turn: %s", error)
        # One step that fails must not keep the others, and gc above all, from running.
        sweep = [self._delete_stray_branches] if sweeps else []
        for step in (self._tend_sandboxes, *sweep, self._forget_requests):
            try:
                await step()
            except SnapstoreError as error:
                log.warning("a step of upkeep failed: %s", error)
        collected = await asyncio.to_thread(self.store.gc)
        meters.FREED_BYTES.inc(collected.freed_bytes)
        log.info("upkeep is done", extra={"freed_bytes": collected.freed_bytes})

    async def _forget_requests(self) -> None:
        await self.records.requests.forget(IDEMPOTENCY_S)

    async def _tend_sandboxes(self) -> None:
        due = iter(await self.records.sandboxes.due())

        async def work() -> None:
            for sandbox_id in due:
                try:
                    await self._tend(sandbox_id)
                except (Conflict, NotFound):
                    log.debug("changed meanwhile", extra={"sandbox": sandbox_id})
                except (SnapstoreError, ServiceError) as error:
                    log.warning("upkeep failed: %s", error, extra={"sandbox": sandbox_id})

        await asyncio.gather(*(work() for _ in range(TENDED_AT_ONCE)))

    async def _tend(self, sandbox_id: str) -> None:
        # The epoch is read before the record: see `Retention.tidy_stored`.
        try:
            epoch = (await read(lambda: self.store.branch(f"sandboxes/{sandbox_id}"))).epoch
        except (NotFound, Damaged):
            epoch = None
        if (stored := await self.records.sandboxes.get(sandbox_id)) is None:
            return
        record = stored.record
        if record.gone:
            if record.state is not State.KILLED:
                stored = await self.records.sandboxes.swap(stored, lambda r: r.apply(Event.KILL))
                timed_out = record.expires_at == record.end_at
                why = "its timeout has passed" if timed_out else "its paused retention has ended"
                log.info("killed: %s", why, extra={"sandbox": record.id})
            if version := await self.owned.remove(stored):
                left = await self.records.sandboxes.get(sandbox_id)
                if left is not None and left.version == version:
                    await self.records.sandboxes.note_tended(left)
        elif record.state is State.PAUSED and epoch is not None:
            await self.records.sandboxes.note_tended(await self.owned.retention.tidy_stored(stored, epoch))

    async def _has_record(self, sandbox_id: str) -> bool:
        """A listing rests on the roster. A lost entry of that must not cost a sandbox its checkpoints."""
        try:
            return await self.records.sandboxes.get(sandbox_id) is not None
        except (Damaged, Unsupported):
            return True

    async def _delete_stray_branches(self) -> None:
        store = self.store
        # A sandbox's record is written before its branch, so branches are listed first.
        branches = await asyncio.to_thread(store.list, "sandboxes/")
        # A superseded owner deletes what its flush has rescued, unless it crashes first.
        branches += await asyncio.to_thread(store.list, "rescue/sandboxes/")
        recorded = await self.records.sandboxes.names(exact=False)
        for branch in branches:
            sandbox_id = branch.name.partition("sandboxes/")[2].partition("-")[0]
            if sandbox_id not in recorded and not await self._has_record(sandbox_id):
                log.info("deleted the branch %s: no sandbox has it", branch.name)
                await delete_branch(store, branch.name)
        # A snapshot's record is written after its branch, so that one gets time to appear.
        named, names = await self.records.snapshots.all(), await self.records.snapshots.names()
        if names - named.keys():
            return
        strays = {branch.name for branch in await asyncio.to_thread(store.list, "snapshots/")}
        strays -= {stored.record.branch for stored in named.values()}
        self._stray_since = {name: self._stray_since.get(name, clock.monotonic()) for name in strays}
        for name, since in self._stray_since.items():
            if clock.monotonic() - since > STRAY_SNAPSHOT_S:
                log.info("deleted the branch %s: no snapshot has it", name)
                await delete_branch(store, name)
