"""A sandbox that runs on this node, and its checkpoints on their way to the store."""

import asyncio
import functools
import logging
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from lifecycle.control import history, meters
from lifecycle.control.claim import Claim
from lifecycle.control.guest import Guest
from lifecycle.control.records import Checkpoint, Kind, Sandbox
from lifecycle.control.settings import Settings
from lifecycle.control.tasks import Tasks
from lifecycle.machine import Checkpoint as Cut
from snapstore.errors import Conflict, NoSpace, NotFound, Superseded
from snapstore.store import Store

log = logging.getLogger(__name__)

MAX_SAMPLES = 360
MEMORY_IMAGES = ("mem", "state")


def save_disk_alone(store: Store, branch: str, snapshot: str, epoch: int | None = None) -> str:
    """A child of `snapshot` that can only be booted."""
    info = store.show(snapshot)
    drop = [name for name in info.images if name in MEMORY_IMAGES]
    keep = [name for name in info.images if name not in drop]
    return store.save(branch, {}, parent=snapshot, keep=keep, drop=drop, labels=info.labels, epoch=epoch).id


class Running:
    def __init__(self, store: Store, settings: Settings, tasks: Tasks, claim: Claim, guest: Guest) -> None:
        self.claim = claim
        self.guest = guest
        self.staged: list[Checkpoint] = []
        """Cut and safe on this node, but not yet in the record."""
        self.halting = False
        """Frozen by a pause or a rollback. Traffic waits for the outcome."""
        self.lapsed = False
        """Frozen because the lease has run out."""
        self.last_cut = time.monotonic()
        self.samples: deque[dict[str, Any]] = deque(maxlen=MAX_SAMPLES)
        self.committing = asyncio.Lock()
        """Held by whatever changes the branch."""
        self._store = store
        self._settings = settings
        self._tasks = tasks

    @property
    def record(self) -> Sandbox:
        return self.claim.record

    async def cut(
        self,
        kind: Kind,
        label: str | None = None,
        retention_s: int | None = None,
        *,
        halt: bool = False,
        may_upload: bool = True,
    ) -> Checkpoint:
        """Stage a checkpoint. With `halt` the guest stays frozen until `carry_on` or its end.

        With `may_upload`, one that the spool has no room for goes straight to the store.
        """
        machine, channel, branch = self.guest.machine, self.guest.channel, self.record.branch
        loop = asyncio.get_running_loop()

        def on_cut() -> None:
            if not halt:
                loop.call_soon_threadsafe(channel.after_checkpoint)

        checkpoint = functools.partial(
            machine.checkpoint,
            branch,
            epoch=self.claim.epoch,
            labels={"kind": kind},
            stay_frozen=halt,
            on_cut=on_cut,
        )

        async def save() -> Cut:
            try:
                return await asyncio.to_thread(checkpoint, stage=True)
            except NoSpace:
                if not may_upload:
                    raise
            return await asyncio.to_thread(checkpoint, stage=False)

        parent, now = machine.base, time.time()
        self.halting = halt
        self.last_cut = time.monotonic()
        try:
            try:
                made = await save()
            except Superseded:
                raise
            except Conflict:
                # A rollback or pause that was reported as failed has moved the head after all.
                await self.move_head(str(machine.base))
                made = await save()
        except BaseException:
            self.halting = False
            channel.after_checkpoint()
            raise
        meters.FROZEN.observe(made.frozen_s)
        entry = Checkpoint(
            id=made.id,
            parent=parent,
            time=now,
            kind=kind,
            label=label,
            expires_at=None if retention_s is None else now + retention_s,
            frozen_s=made.frozen_s,
            new_bytes=0 if made.staged else made.new_bytes,
        )
        self.staged.append(entry)
        return entry

    async def carry_on(self) -> None:
        self.halting = False
        if not self.lapsed:
            await self.guest.thaw()

    async def move_head(self, snapshot: str) -> None:
        async with self.committing:
            await asyncio.to_thread(
                self._store.rollback, self.record.branch, snapshot, epoch=self.claim.epoch
            )

    async def flush(self) -> list[Checkpoint]:
        """Upload what is staged, and return it."""
        async with self.committing:
            entries = list(self.staged)
            if entries:
                by_id = {entry.id: entry for entry in entries}
                results = await asyncio.to_thread(self._store.flush, self.record.branch)
                if rescues := {result.branch for result in results if result.rescued_from is not None}:
                    for rescue in rescues:
                        await asyncio.to_thread(self._store.delete, rescue)
                    raise Superseded(f"another node has taken sandbox {self.record.id} over")
                for result in results:
                    if result.id in by_id:
                        by_id[result.id].new_bytes = result.new_bytes
            return entries

    async def settle(self, change: Callable[[Sandbox], None] = lambda record: None) -> None:
        """Make what is staged durable, and enter it in the record together with `change`."""
        await self.enter(await self.flush(), change)

    async def enter(self, entries: list[Checkpoint], change: Callable[[Sandbox], None]) -> None:
        async with self.committing:
            entries = [entry for entry in entries if entry in self.staged]

            def enter_all(record: Sandbox) -> None:
                for entry in entries:
                    history.add(record, entry)
                change(record)
                history.trim(record, self._settings.keep_checkpoints)

            before = {entry.id for entry in [*self.record.checkpoints, *entries]}
            await self.claim.update(enter_all)
            for entry in entries:
                self.staged.remove(entry)
                meters.CHECKPOINTS.labels(entry.kind).inc()
                meters.CHECKPOINT_BYTES.inc(entry.new_bytes)
                fields = {"sandbox": self.record.id, "checkpoint": entry.id, "new_bytes": entry.new_bytes}
                log.info("%s checkpoint is durable", entry.kind, extra=fields)
        if before - {entry.id for entry in self.record.checkpoints}:
            self._tasks.spawn(self._release(), "applying retention", self.record.id)

    async def _release(self) -> None:
        async with self.committing:
            keep = [entry.id for entry in self.record.checkpoints]
            # With a checkpoint in flight the list is incomplete. The next one to settle releases more.
            if self.staged or self.halting:
                return
            try:
                await asyncio.to_thread(
                    self._store.forget, self.record.branch, keep_last=1, keep=keep, epoch=self.claim.epoch
                )
            except (Superseded, NotFound):
                log.debug("killed, or resumed by an owner who now applies retention")
