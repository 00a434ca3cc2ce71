"""The audit log: one JSON line for each decision, kept as a record for each batch."""

import asyncio
import json
import logging
import os
import re
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from lifecycle.control.records import Versioned
from lifecycle.egress.threads import in_thread
from lifecycle.errors import BadRequest
from snapstore.errors import Conflict, Damaged, NotFound, SnapstoreError
from snapstore.store import Store

FLUSH_S = 2
BATCH_BYTES = 256 * 1024
MAX_UNWRITTEN_BATCHES = 16
RETENTION_S = 30 * 86400
_SWEEP_S = 6 * 3600
_FIRST_SWEEP_S = 600
_BATCHES_A_PAGE = 200
_TOKEN = re.compile(r"([0-9]{16}-[0-9a-f]{8})\.([0-9]{1,9})")

_log = logging.getLogger(__name__)


@dataclass
class _Backlog:
    lines: bytearray = field(default_factory=bytearray)
    batches: deque[tuple[str, bytes]] = field(default_factory=deque)
    dropped: int = 0


class AuditLog:
    def __init__(self, store: Store, node: str) -> None:
        self._store = store
        self._node = node
        self._backlogs: dict[str, _Backlog] = {}
        self._due = asyncio.Event()
        self._flushing = asyncio.Lock()
        self._last_us = 0

    def add(self, sandbox: str, decision: dict[str, object]) -> bool:
        """False if too much is unwritten. A later line then says how many were left out."""
        backlog = self._backlogs.get(sandbox) or self._backlogs.setdefault(sandbox, _Backlog())
        if len(backlog.batches) >= MAX_UNWRITTEN_BATCHES:
            backlog.dropped += 1
            return False
        self._append(sandbox, backlog, decision)
        if len(backlog.lines) >= BATCH_BYTES:
            self._cut(sandbox, backlog)
            self._due.set()
        return True

    def _append(self, sandbox: str, backlog: _Backlog, fields: dict[str, object]) -> None:
        now = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        line = {"time": now, "sandbox": sandbox, "node": self._node, **fields}
        backlog.lines += json.dumps(line).encode() + b"\n"

    def _cut(self, sandbox: str, backlog: _Backlog) -> None:
        self._last_us = max(self._last_us + 1, time.time_ns() // 1000)
        name = f"audit/{sandbox}/{self._last_us:016d}-{os.urandom(4).hex()}"
        backlog.batches.append((name, Versioned().encode() + b"\n" + backlog.lines))
        backlog.lines.clear()

    async def flush(self) -> None:
        """What cannot be written stays for the next try."""
        async with self._flushing:
            results = await asyncio.gather(*map(self._write, list(self._backlogs)), return_exceptions=True)
        if failure := next(filter(None, results), None):
            _log.warning("cannot write the audit log: %s", failure)

    async def _write(self, sandbox: str) -> None:
        backlog = self._backlogs[sandbox]
        # Older batches first, so that an outage does not cut the log into many small ones.
        await self._put(backlog)
        if backlog.dropped:
            self._append(sandbox, backlog, {"kind": "gap", "action": "deny", "count": backlog.dropped})
            backlog.dropped = 0
        if backlog.lines:
            self._cut(sandbox, backlog)
            await self._put(backlog)
        if not (backlog.lines or backlog.batches or backlog.dropped):
            del self._backlogs[sandbox]

    async def _put(self, backlog: _Backlog) -> None:
        for _ in range(len(backlog.batches)):
            name, batch = backlog.batches[0]
            # The name is random, so a conflict means that an earlier try landed after all.
            with suppress(Conflict):
                await in_thread(self._store.records.put, name, batch, expect=None)
            backlog.batches.popleft()

    async def keep_writing(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(FLUSH_S):
                    await self._due.wait()
            self._due.clear()
            await self.flush()

    async def keep_sweeping(self) -> None:
        await asyncio.sleep(_FIRST_SWEEP_S)
        while True:
            try:
                await self.sweep(time.time() - RETENTION_S)
            except SnapstoreError as error:
                _log.warning("cannot remove old audit batches: %s", error)
            await asyncio.sleep(_SWEEP_S)

    async def sweep(self, before_s: float) -> None:
        records = self._store.records
        for name in await in_thread(records.names, "audit/"):
            old = name.rpartition("/")[2] < f"{int(before_s * 1e6):016d}"
            if old and (record := await in_thread(records.get, name)):
                with suppress(Conflict, NotFound):
                    await in_thread(records.delete, name, expect=record.version)

    async def read(
        self, sandbox: str, token: str | None, limit: int, action: str | None = None
    ) -> tuple[list[dict[str, Any]], str | None]:
        """A page of lines, oldest first, and the token of the next."""
        found = _TOKEN.fullmatch(token or "")
        if token and not found:
            raise BadRequest("nextToken is not one that this route gave")
        await self.flush()
        start, skip = (found[1], int(found[2])) if found else ("", 0)
        return await in_thread(self._page, f"audit/{sandbox}/", start, skip, limit, action)

    def _page(
        self, prefix: str, start: str, skip: int, limit: int, action: str | None
    ) -> tuple[list[dict[str, Any]], str | None]:
        page: list[dict[str, Any]] = []
        batches = sorted(name.removeprefix(prefix) for name in self._store.records.names(prefix))
        for count, batch in enumerate(batch for batch in batches if batch >= start):
            if count == _BATCHES_A_PAGE:
                return page, f"{batch}.0"
            for index, line in enumerate(self._lines(prefix + batch)):
                if (batch == start and index < skip) or action not in (None, line.get("action")):
                    continue
                if len(page) == limit:
                    return page, f"{batch}.{index}"
                page.append(line)
        return page, None

    def _lines(self, name: str) -> list[dict[str, Any]]:
        record = self._store.records.get(name)
        if record is None:
            return []
        header, _, lines = record.value.partition(b"\n")
        Versioned.decode(name, header)
        try:
            return [json.loads(line) for line in lines.splitlines()]
        except ValueError:
            raise Damaged(f"record {name}", "a line is not JSON") from None
