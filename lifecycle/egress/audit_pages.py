"""Reading the audit log: filters, pages, and following it as it grows."""

import json
import re
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import chain, islice
from typing import Any, NamedTuple, Self

from lifecycle.egress.subjects import split_subject
from lifecycle.errors import BadRequest
from lifecycle.records.audit import BATCH_NAME, PREFIX, AuditStore
from lifecycle.records.codec import Versioned
from snapstore.errors import Damaged

LATE_S = 60
"""How far a follower looks back: several nodes write one log, so its batches can land out of order."""
MAX_REMEMBERED = 40
MAX_TOKEN_LENGTH = 8000
_BATCHES_A_PAGE = 200
_LAST_NAME = "9999999999999999-ffffffff"
_TOKEN = re.compile(rf"({BATCH_NAME.pattern})\.([0-9]{{1,9}})((?:\.{BATCH_NAME.pattern})*)")

Line = dict[str, Any]


def line_time(seconds: float) -> str:
    """The form of a line's `time`, which sorts as text."""
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _first_name(seconds: float) -> str:
    """No batch that was cut at this time or later sorts before this."""
    return f"{min(max(int(seconds * 1e6), 0), 10**16 - 1):016d}-00000000"


@dataclass(frozen=True)
class Filter:
    """A line must match all that is given. Lines that stand for damage always match."""

    action: str | None = None
    kind: str | None = None
    host: str | None = None
    """A name, an address, or `*.domain`."""
    rule: str | None = None
    status: int | None = None
    since: float | None = None
    until: float | None = None

    def matches(self, line: Line) -> bool:
        if line.get("kind") == "damage":
            return True
        exact = {"action": self.action, "kind": self.kind, "rule": self.rule, "status": self.status}
        return (
            all(wanted in (None, line.get(name)) for name, wanted in exact.items())
            and (
                self.host is None or any(self._names(line.get(key)) for key in ("host", "claimed", "address"))
            )
            and (self.since is None or str(line.get("time")) >= line_time(self.since))
            and (self.until is None or str(line.get("time")) < line_time(self.until))
        )

    def _names(self, host: object) -> bool:
        wanted = str(self.host)
        return isinstance(host, str) and (host.endswith(wanted[1:]) if wanted[:2] == "*." else host == wanted)


class Cursor(NamedTuple):
    """Where a reader stands. It has read `skip` lines of `batch`, and all of the batches in `done`."""

    batch: str = ""
    skip: int = 0
    start: str = ""
    """It wants no batch before this one."""
    done: Collection[str] = ()

    @classmethod
    def parse(cls, token: str | None) -> Self:
        if not token:
            return cls()
        if not (found := _TOKEN.fullmatch(token)):
            raise BadRequest("nextToken is not one that this route gave")
        start, *done = found[3].split(".")[1:] or [found[1]]
        return cls(found[1], int(found[2]), start, done)


class Page(NamedTuple):
    lines: list[Line]
    next_token: str | None


def read_page(
    batches: AuditStore, subject: str, cursor: Cursor, limit: int, wanted: Filter, follow: bool
) -> Page:
    """With `follow`, the last page has a token too, for what is written later."""
    start = max(cursor.start, "" if wanted.since is None else _first_name(wanted.since))
    horizon = _first_name(time.time() - LATE_S)
    lines: list[Line] = []
    done = set(cursor.done)

    def token(batch: str, skip: int) -> str:
        if not follow:
            return f"{batch}.{skip}"
        forgotten = sorted(done)[-MAX_REMEMBERED] if len(done) > MAX_REMEMBERED else ""
        first = min(batch, max(start, horizon, forgotten))
        return ".".join([batch, str(skip), first, *sorted(name for name in done if name >= first)])

    found = batches.read(subject, start, set(done))
    if cursor.skip and cursor.batch > start:
        # A token has room for one batch that is half read, so that one is finished first.
        others = batches.read(subject, start, {*done, cursor.batch})
        found = chain(islice(batches.read(subject, cursor.batch), 1), others)
    for count, (name, content) in enumerate(found):
        if count == _BATCHES_A_PAGE:
            return Page(lines, token(name, 0))
        for index, line in enumerate(_lines(subject, name, content)):
            if (name == cursor.batch and index < cursor.skip) or not wanted.matches(line):
                continue
            if len(lines) == limit:
                return Page(lines, token(name, index))
            lines.append(line)
        done.add(name)
    return Page(lines, token(_LAST_NAME, 0) if follow else None)


def _lines(subject: str, batch: str, content: bytes | Damaged) -> list[Line]:
    """What cannot be read becomes a line that says so, and hides none of the others."""
    name = f"{PREFIX}{subject}/{batch}"

    def damage(reason: str) -> Line:
        when, sandbox = line_time(int(batch[:10])), split_subject(subject)[1]
        return {"time": when, "sandbox": sandbox, "kind": "damage", "action": "failed", "reason": reason}

    def parse(line: bytes) -> Line:
        with suppress(ValueError):
            if isinstance(fields := json.loads(line), dict):
                return fields
        return damage(f"a line of record {name} is damaged")

    if isinstance(content, Damaged):
        return [damage(str(content))]
    header, _, lines = content.partition(b"\n")
    try:
        Versioned.decode(name, header)
    except Damaged as error:
        return [damage(str(error))]
    return [parse(line) for line in lines.splitlines()]
