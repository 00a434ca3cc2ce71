"""Each template's latest builds, failed ones too, with their logs, and how often it was used."""

import contextlib
import logging
import time
from collections.abc import Callable
from typing import Literal, TypeVar

from lifecycle.callers import scoped, unscoped
from lifecycle.errors import Full, Missing
from lifecycle.records.codec import Fields, Versioned
from lifecycle.templates.log import LogLine
from lifecycle.templates.names import Name
from lifecycle.templates.records import Template
from snapstore.errors import Conflict, Damaged, NotFound
from snapstore.store import Store

log = logging.getLogger(__name__)

KEPT_ATTEMPTS = 50
WAITS_S = 6 * 3600
"""For its start, once a build is registered. The caller uploads its files meanwhile."""
_PREFIX = "template-history/"
_LOGS = "build-logs/"

Status = Literal["waiting", "building", "ready", "error"]
T = TypeVar("T")


class Attempt(Fields):
    """One build, from when it is asked for."""

    id: str
    tags: list[str]
    cpus: int
    memory_mib: int
    created: float
    updated: float
    status: Status = "waiting"
    max_cpus: int | None = None
    max_memory_mib: int | None = None
    free_disk_mib: int = 0
    disk_mib: int | None = None
    node: str | None = None
    """The one that runs it."""
    reason: str | None = None
    step: str | None = None
    """Where it failed."""

    def fail(self, reason: str, step: str | None = None) -> None:
        self.status, self.updated, self.step = "error", time.time(), step
        self.reason = reason.encode(errors="replace").decode()


class History(Versioned):
    attempts: list[Attempt] = []
    """Newest first."""
    build_count: int = 0
    spawn_count: int = 0
    last_spawned: float | None = None

    def attempt(self, build_id: str) -> Attempt:
        for attempt in self.attempts:
            if attempt.id == build_id:
                if attempt.status == "waiting" and attempt.created < time.time() - WAITS_S:
                    attempt.fail(f"the build was not started within {WAITS_S // 3600} hours")
                return attempt
        raise Missing(f"the template has no build {build_id[:100]}")


class StoredLog(Versioned):
    lines: list[LogLine] = []
    before: Template | None = None
    """Of a failed build: the guest as its last good step left it."""
    user: str | None = None
    workdir: str | None = None


class Histories:
    """Every method blocks."""

    def __init__(self, store: Store) -> None:
        self._records = store.records

    def get(self, name: Name) -> History:
        return self._read(_PREFIX + name.stored)[0]

    def names(self, team: str) -> list[str]:
        found = (
            unscoped(stored.removeprefix(_PREFIX)) for stored in self._records.names(_PREFIX + scoped(team))
        )
        return [name for owner, name in found if owner == team]

    def change(self, name: Name, edit: Callable[[History], T]) -> T:
        while True:
            history, version = self._read(_PREFIX + name.stored)
            result = edit(history)
            with contextlib.suppress(Conflict):
                self._records.put(_PREFIX + name.stored, history.encode(), expect=version)
                return result

    def add(self, name: Name, attempt: Attempt) -> None:
        def edit(history: History) -> list[Attempt]:
            others = [other for other in history.attempts if other.id != attempt.id]
            over = [a for a in others if a.status != "building" or a.updated < time.time() - WAITS_S]
            dropped = over[-1:] if len(others) >= KEPT_ATTEMPTS else []
            if len(others) - len(dropped) >= KEPT_ATTEMPTS:
                raise Full(f"{KEPT_ATTEMPTS} builds of {name.name} are under way")
            history.attempts = [attempt, *(other for other in others if other not in dropped)]
            history.build_count += 1
            return dropped

        for old in self.change(name, edit):
            self._delete(_LOGS + old.id)

    def delete(self, name: Name) -> bool:
        """Says whether the template had been asked to build."""
        attempts = self.get(name).attempts
        self._delete(_PREFIX + name.stored)
        for attempt in attempts:
            self._delete(_LOGS + attempt.id)
        return bool(attempts)

    def log(self, build_id: str) -> StoredLog:
        record = self._records.get(_LOGS + build_id)
        return StoredLog.decode(record.name, record.value) if record else StoredLog()

    def write_log(self, build_id: str, lines: list[LogLine], before: Template | None = None) -> None:
        """Only the node that runs a build writes its log."""
        stored = StoredLog(lines=lines, before=before)
        if before is not None:
            stored.user, stored.workdir = before.user, before.workdir
        old = self._records.get(_LOGS + build_id)
        self._records.put(_LOGS + build_id, stored.encode(), expect=old.version if old else None)

    def delete_log(self, build_id: str) -> None:
        self._delete(_LOGS + build_id)

    def _read(self, stored: str) -> tuple[History, str | None]:
        record = None
        try:
            record = self._records.get(stored)
            return (History.decode(stored, record.value), record.version) if record else (History(), None)
        except Damaged as error:
            log.warning("a template's history begins again: %s", error)
            self._records.discard_damaged(stored)
            return History(), record.version if record else None

    def _delete(self, stored: str) -> None:
        while not self._records.discard_damaged(stored) and (record := self._records.get(stored)):
            with contextlib.suppress(Conflict, NotFound):
                return self._records.delete(stored, expect=record.version)
