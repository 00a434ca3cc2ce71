"""A sandbox's older checkpoints, which are kept in batches beside its record so that the record stays small.

A batch never changes. It is written first, then named by the sandbox's record, and deleted only after the
record has stopped naming it. So a crash leaves at most a batch that nothing names, and that goes when the
sandbox does.
"""

import asyncio
import bisect
import contextlib
import functools
import itertools
from collections.abc import Iterable, Sequence
from operator import attrgetter

from lifecycle import clock
from lifecycle.errors import BadRequest, Busy
from lifecycle.records.checkpoints import MAX_HELD, held, linked
from lifecycle.records.codec import Versioned
from lifecycle.records.models import BatchName, CheckpointEntry, Sandbox, new_id
from lifecycle.records.registry import RecordStore, Registry
from snapstore.errors import Conflict, Damaged, NotFound
from snapstore.local.lru import UNUSED_S, Lru

PREFIX = "checkpoints/"
BATCH_ENTRIES = 256
"""With the longest commands, so many still fit in one record."""
RECENT = 8
"""The newest checkpoints, which stay in the sandbox's record."""
MAX_CHECKPOINTS = 50_000
CACHED_ENTRIES = 60_000

number_of = attrgetter("number")


class BatchGone(Busy):
    """The sandbox's record has changed since it was read, or the store has lost the batch."""


class Batch(Versioned):
    entries: list[CheckpointEntry]
    """Oldest first."""

    def encode(self) -> bytes:
        return self.model_dump_json(exclude={"entries"})[:-1].encode() + b',"entries":[%s]}' % b",".join(
            entry.model_dump_json(exclude_defaults=True).encode() for entry in self.entries
        )

    @functools.cached_property
    def ids(self) -> str:
        """One text, in which the start of an id is quickly found."""
        return "".join(f" {entry.id}" for entry in self.entries)


class Archive:
    def __init__(self, records: RecordStore) -> None:
        self._records = records
        self._batches = Registry(records, PREFIX, Batch)
        self._cache: Lru[str, Batch] = Lru(CACHED_ENTRIES, UNUSED_S)
        """Batches that were replaced, or whose sandbox has gone, leave it by going unused."""

    async def read(self, sandbox_id: str, names: Sequence[BatchName]) -> list[Batch]:
        """Callers share the entries, and must not change them."""
        paths = [f"{sandbox_id}/{name.name}" for name in names]
        found = {path: batch for path in paths if (batch := self._cache.get(path))}
        if missing := [path for path in paths if path not in found]:
            found.update(zip(missing, await asyncio.gather(*map(self._fetch, missing)), strict=True))
        return [found[path] for path in paths]

    async def _fetch(self, path: str) -> Batch:
        if (stored := await self._batches.get(path)) is None:
            raise BatchGone(f"the record {PREFIX}{path}, which lists older checkpoints, is missing")
        self._cache.put(path, stored.record, len(stored.record.entries))
        return stored.record

    async def fill(self, record: Sandbox, entries: Sequence[CheckpointEntry], head: str) -> None:
        """Give a new sandbox a whole history, as `Timeline.all` gave it. The caller then stores `record`.

        Its stored record must already say `archived`, so that a crash leaves no batch for good.
        """
        entries = [entry.model_copy(update={"archived": False}) for entry in entries]
        numbers = [entry.number for entry in entries]
        known = set(numbers)
        if not entries or numbers != sorted(known) or numbers[0] < 1:
            raise BadRequest("a history's checkpoints are numbered upwards from 1")
        if any(
            e.previous is not None and not (e.previous in known and e.previous < e.number) for e in entries
        ):
            raise BadRequest("a checkpoint follows one that does not come before it")
        if len({entry.id for entry in entries}) < len(entries):
            raise BadRequest("a history has a checkpoint twice")
        stay = {entry.id for entry in entries if held(entry)} | {head, *(e.id for e in entries[-RECENT:])}
        if len(entries) > MAX_CHECKPOINTS or len(stay) > MAX_HELD + RECENT + 1:
            raise BadRequest(f"a sandbox keeps at most {MAX_CHECKPOINTS} checkpoints, {MAX_HELD} with labels")
        record.archive = await self.write(record.id, [entry for entry in entries if entry.id not in stay])
        record.checkpoints = [entry for entry in entries if entry.id in stay]
        record.head, record.last_number, record.dropped = head, numbers[-1], {}
        record.thin_at = clock.now()

    async def rewrite(self, record: Sandbox, moving: Sequence[CheckpointEntry]) -> None:
        """Move entries out of `record`, and leave out those that it has dropped.

        Only the batches that change are written. The caller stores `record`, then deletes the old ones.
        """
        names, dropped = record.archive, record.dropped
        arriving = {batch_of(names, entry.number) for entry in moving}
        changed = set(arriving)
        for index, batch in enumerate(await self.read(record.id, names) if dropped else []):
            if any(entry.number in dropped or entry.previous in dropped for entry in batch.entries):
                changed.add(index)
        # Thinning leaves small batches, which join their neighbours.
        beside = {near for index in changed for near in (index - 1, index + 1) if 0 <= near < len(names)}
        changed |= {index for index in beside if names[index].size < BATCH_ENTRIES // 4}
        rewritten: list[BatchName] = []
        for changes, group in itertools.groupby(range(len(names) or 1), changed.__contains__):
            run = list(group)
            old = names[run[0] : run[-1] + 1]
            if not changes:
                rewritten += old
                continue
            entries = {e.number: e for batch in await self.read(record.id, old) for e in batch.entries}
            for entry in moving:
                if run[0] <= batch_of(names, entry.number) <= run[-1]:
                    entries[entry.number] = entry.model_copy(update={"archived": False})
            kept = [linked(record, entries[number]) for number in sorted(entries.keys() - dropped.keys())]
            rewritten += await self.write(record.id, kept)
        moved = set(map(number_of, moving))
        record.checkpoints = [linked(record, e) for e in record.checkpoints if e.number not in moved]
        record.archive, record.dropped = rewritten, {}

    async def write(self, sandbox_id: str, entries: Sequence[CheckpointEntry]) -> list[BatchName]:
        """`entries` are in order. The sandbox's record must already say `archived`."""

        async def one(part: Sequence[CheckpointEntry]) -> BatchName:
            name, batch = new_id(), Batch(entries=list(part))
            await self._batches.put(f"{sandbox_id}/{name}", batch, None)
            self._cache.put(f"{sandbox_id}/{name}", batch, len(part))
            return BatchName(name, part[0].number, len(part))

        starts = range(0, len(entries), BATCH_ENTRIES)
        return [await one(entries[start : start + BATCH_ENTRIES]) for start in starts]

    async def delete(self, sandbox_id: str, names: Iterable[BatchName]) -> None:
        paths = [f"{sandbox_id}/{name.name}" for name in names]
        if paths:
            await asyncio.to_thread(self._delete, [PREFIX + path for path in paths])

    async def clear(self, record: Sandbox) -> None:
        """Delete every batch of a sandbox that needs none any more, named or not."""
        if record.archived:
            await asyncio.to_thread(lambda: self._delete(self._records.names(f"{PREFIX}{record.id}/")))

    def _delete(self, paths: Iterable[str]) -> None:
        for path in paths:
            with contextlib.suppress(Conflict, NotFound, Damaged):
                if found := self._records.get(path):
                    self._records.delete(path, expect=found.version)


def batch_of(names: Sequence[BatchName], number: int) -> int:
    """The index of the batch in which a checkpoint of this number belongs."""
    return max(bisect.bisect_right(names, number, key=attrgetter("first")) - 1, 0)
