"""Questions that wait for a person. They are records, so any node lists and answers them."""

import asyncio
import hashlib
import json
import logging
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Literal

from gateway.dependencies import Question
from gateway.errors import Unreachable
from lifecycle.callers import DEFAULT_TEAM
from lifecycle.egress.damage import all_readable, readable
from lifecycle.egress.subjects import split_subject
from lifecycle.egress.threads import in_thread
from lifecycle.errors import BadRequest, Missing, WrongState
from lifecycle.records.codec import Versioned
from snapstore.errors import Conflict, Damaged, NotFound, SnapstoreError
from snapstore.results import Record
from snapstore.store import Store

Answer = Literal["once", "sandbox", "deny"]

POLL_S = 1.0
FORGET_S = 60
MAX_QUESTIONS = 128
_SHOWN_TARGET = 2000
_CACHED_GRANTS = 65536
_ID = re.compile(r"[0-9a-f]{32}")

_log = logging.getLogger(__name__)


class Approval(Versioned):
    """A question as it is stored. It lists its own fields, so that no change of `Question` alters the format.

    It outlives the request that asked, so an answer given during a pause applies when the client tries again.
    """

    id: str
    sandbox: str
    team: str = DEFAULT_TEAM
    rule: str
    reason: str
    host: str
    port: int
    method: str | None
    target: str | None
    asked_at: datetime
    expires_at: datetime | None = None
    """When the request stops waiting. Release 0.1 records neither this nor the next two."""
    headers: tuple[str, ...] | None = None
    secrets: tuple[str, ...] | None = None
    answer: Answer | None = None
    answered_by: str = ""
    """The name of the key that answered."""

    @property
    def name(self) -> str:
        return f"approvals/{self.sandbox}/{self.id}"

    def outdates(self, stored: "Approval") -> bool:
        """A retry finds the question of a request that gave up, whose time or secrets may be wrong now."""
        lapsed = stored.expires_at is None or stored.expires_at < self.asked_at
        changed = (stored.headers, stored.secrets) != (self.headers, self.secrets)
        return stored.asked_at < self.asked_at and (lapsed or changed)

    @property
    def grant_name(self) -> str:
        """A grant for the sandbox covers what this rule asks about this host and port."""
        return f"grants/{self.sandbox}/{_digest([self.rule, self.reason, self.host, self.port])}"


@dataclass
class _Holders:
    """This node's requests that wait on one question."""

    count: int = 0
    denials: int = 0
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)


class Approvals:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._grants: dict[str, str] = {}
        """Who gave each grant."""
        self._holders: dict[str, _Holders] = {}
        self._answered = asyncio.Event()
        self._askers: set[str] = set()
        """The sandboxes that have asked on this node."""
        self._killed: set[str] = set()

    async def ask(self, question: Question, timeout_s: float) -> str | None:
        # The id leaves out the headers and secrets, so that it is the one that release 0.1 gives.
        now, question_id = datetime.now(UTC), _digest(question[: Question._fields.index("headers")])
        expires_at = now + timedelta(seconds=timeout_s)
        approval = Approval(id=question_id, asked_at=now, expires_at=expires_at, **question._asdict())
        approval.team, approval.sandbox = split_subject(question.sandbox)
        if approval.grant_name in self._grants:
            return self._grants[approval.grant_name]
        if approval.target and len(approval.target) > _SHOWN_TARGET:
            approval.target = (
                f"{approval.target[:_SHOWN_TARGET]} (cut from {len(approval.target)} characters)"
            )
        if len(self._askers) >= _CACHED_GRANTS:
            self._askers.clear()
        self._askers.add(approval.sandbox)
        holders = self._holders.setdefault(approval.name, _Holders())
        holders.count += 1
        try:
            return await self._hold(approval, holders, time.monotonic() + timeout_s)
        except SnapstoreError as error:
            _log.warning("cannot ask for approval: %s", error, extra={"sandbox": question.sandbox})
            raise Unreachable("it needs approval, and the store is full or does not answer") from None
        finally:
            holders.count -= 1
            if not holders.count:
                del self._holders[approval.name]

    async def _hold(self, approval: Approval, holders: _Holders, deadline: float) -> str | None:
        denials = holders.denials
        while True:
            answered = self._answered
            async with holders.turn:
                # One denial answers all that wait with it. One `once` lets just one of them go.
                if holders.denials != denials:
                    return None
                late = time.monotonic() >= deadline
                answer, by = await in_thread(self._collect, approval, withdraw=late and holders.count == 1)
                holders.denials += answer == "deny"
            if answer == "sandbox":
                if len(self._grants) >= _CACHED_GRANTS:
                    self._grants.clear()
                self._grants[approval.grant_name] = by
            if answer:
                return None if answer == "deny" else by
            if late:
                raise TimeoutError
            with suppress(TimeoutError):
                async with asyncio.timeout(min(POLL_S, deadline - time.monotonic())):
                    await answered.wait()

    def _collect(self, approval: Approval, *, withdraw: bool) -> tuple[Answer | None, str]:
        """Takes the answer, and who gave it, if there is one. Otherwise the question must stand."""
        records = self._store.records
        while True:
            try:
                record = records.get(approval.name)
            except Damaged as error:
                _log.warning("a damaged question is asked again: %s", error)
                with suppress(Conflict):
                    records.discard_damaged(approval.name)
                continue
            asked = record and _decode(record)
            answer, by = (asked.answer, asked.answered_by) if asked else (None, "")
            if answer is None and (grant := readable(self._store, approval.grant_name)):
                if granted := _decode(grant):
                    answer, by = granted.answer, granted.answered_by
                else:
                    self._delete([grant])
            try:
                if record and (answer or withdraw):
                    # Only one request wins this swap, which is what makes `once` once.
                    records.delete(record.name, expect=record.version)
                elif not (answer or withdraw) and (not asked or approval.outdates(asked)):
                    self._make_room(approval.sandbox)
                    records.put(approval.name, approval.encode(), expect=record.version if record else None)
            except (Conflict, NotFound):
                continue
            return answer, by

    def _make_room(self, sandbox: str) -> None:
        prefix = f"approvals/{sandbox}/"
        if len(self._store.records.names(prefix)) >= MAX_QUESTIONS:
            unheld = [found for found in self._questions(prefix) if found[0].name not in self._holders]
            unheld.sort(key=lambda found: (found[1].answer is not None, found[1].asked_at))
            self._delete([record for record, _ in unheld[: MAX_QUESTIONS // 2]])

    def _questions(self, prefix: str) -> list[tuple[Record, Approval]]:
        found = ((record, _decode(record)) for record in all_readable(self._store, prefix))
        return [(record, approval) for record, approval in found if approval and approval.name == record.name]

    async def waiting(self, team: str, sandbox: str | None = None) -> list[Approval]:
        found = await in_thread(self._questions, f"approvals/{sandbox}/" if sandbox else "approvals/")
        return sorted(
            (one for _, one in found if one.team == team and not one.answer), key=lambda one: one.asked_at
        )

    async def find(self, team: str, id_prefix: str) -> Approval:
        """The one unanswered question whose id begins so."""
        names = [
            name
            for name in await in_thread(self._store.records.names, "approvals/")
            if _ID.fullmatch(found := name.rpartition("/")[2]) and found.startswith(id_prefix.lower())
        ]
        names = [name for name in names if await in_thread(self._team_of, name) == team]
        if len(names) > 1:
            raise BadRequest(f"{len(names)} questions begin with {id_prefix}; give more of the id")
        return (await in_thread(self._unanswered, names[0] if names else None, id_prefix))[1]

    def _team_of(self, name: str) -> str | None:
        record = readable(self._store, name)
        approval = record and _decode(record)
        return approval.team if approval else None

    def _unanswered(self, name: str | None, shown: str) -> tuple[Record, Approval]:
        record = readable(self._store, name) if name else None
        if record is None or (approval := _decode(record)) is None:
            raise Missing(f"no question {shown[:64]!r} is waiting; it may have timed out")
        if approval.answer:
            raise WrongState(f"question {approval.id} has been answered: {approval.answer}")
        return record, approval

    async def answer(self, asked: Approval, answer: Answer, by: str) -> Approval:
        approval = await in_thread(self._answer, asked, answer, by)
        self._answered.set()
        self._answered = asyncio.Event()
        return approval

    def _answer(self, asked: Approval, answer: Answer, by: str) -> Approval:
        records = self._store.records
        record, approval = self._unanswered(asked.name, asked.id)
        approval.answer, approval.answered_by = answer, by
        try:
            if answer == "sandbox":
                with suppress(Conflict):
                    records.put(approval.grant_name, approval.encode(), expect=None)
                others = self._questions(f"approvals/{approval.sandbox}/")
                self._delete([one for one, other in others if other.grant_name == approval.grant_name])
            else:
                records.put(record.name, approval.encode(), expect=record.version)
        except Conflict:
            raise WrongState(f"question {approval.id} was answered or timed out just now") from None
        return approval

    async def forget_soon(self, sandbox: str) -> None:
        """Few sandboxes ever ask. Those that have not asked on this node share one search."""
        if sandbox in self._askers:
            await self.forget(sandbox)
        else:
            self._killed.add(sandbox)

    async def keep_forgetting(self) -> None:
        while True:
            await asyncio.sleep(FORGET_S)
            await self.forget_killed()

    async def forget_killed(self) -> None:
        killed = set(self._killed)
        try:
            for kind in ("approvals/", "grants/") if killed else ():
                names = await in_thread(self._store.records.names, kind, exact=False)
                for sandbox in killed & {name.split("/")[1] for name in names}:
                    await self.forget(sandbox)
        except (SnapstoreError, OSError) as error:
            _log.warning("cannot delete the questions of killed sandboxes: %s", error)
        else:
            self._killed -= killed

    async def forget(self, sandbox: str) -> None:
        self._askers.discard(sandbox)
        self._grants = {
            name: by for name, by in self._grants.items() if not name.startswith(f"grants/{sandbox}/")
        }
        for kind in ("approvals", "grants"):
            await in_thread(self._delete, await in_thread(all_readable, self._store, f"{kind}/{sandbox}/"))

    def _delete(self, records: Sequence[Record]) -> None:
        for record in records:
            with suppress(Conflict, NotFound):
                self._store.records.delete(record.name, expect=record.version)


def _decode(record: Record) -> Approval | None:
    """A damaged question or grant allows nothing, and is asked again."""
    try:
        return Approval.decode(record.name, record.value)
    except Damaged as error:
        _log.warning("%s", error)
        return None


def _digest(parts: Sequence[object]) -> str:
    """Long enough that a guest cannot find a harmless request and a harmful one with the same id."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
