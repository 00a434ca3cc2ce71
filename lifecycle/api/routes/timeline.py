"""Routes that page through a history, label its checkpoints, undo a step and adopt a fork."""

import json
from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field
from starlette.types import Message

from lifecycle.api.handling.access import Calling, needs
from lifecycle.api.handling.authentication import for_peer
from lifecycle.api.handling.peers import Peers
from lifecycle.api.models import bodies, replies, views
from lifecycle.api.routes.history import once, read_timeline
from lifecycle.api.routes.sandboxes import Key
from lifecycle.callers import Caller, Role
from lifecycle.cluster.errors import Elsewhere, Raced
from lifecycle.errors import BadRequest, Missing, ServiceError
from lifecycle.node.node import Node
from lifecycle.records.models import CheckpointEntry, Lease
from lifecycle.records.timeline import Timeline
from lifecycle.sandbox.finder import Finder

MAX_PAGE = 1000


class Label(bodies.Body):
    label: bodies.Name | None = None
    retention_seconds: bodies.Retention | None = None


class Adopt(bodies.Body):
    child: bodies.Name
    checkpoint: bodies.Name | None = Field(default=None, description="Without it, the child's present state.")


class TimelineEntry(replies.CheckpointReply):
    previous_id: str | None
    """The nearest kept checkpoint that it follows. `parentID` may have been deleted."""
    forks: list[str]
    """The latest sandboxes that were started from it."""


class HistoryPage(replies.Reply):
    sandbox_id: str
    checkpoints: list[TimelineEntry]
    """Newest first."""
    total: int
    """How many checkpoints the sandbox has, without its ancestors'."""
    next_token: str | None
    forked_from: str | None
    checkpoint_commands: bool
    keep_killed_seconds: float
    """How long this node would keep the history after a kill."""
    kept_until: replies.Time | None
    """When the whole history of a killed sandbox ends."""


class Undone(replies.RolledBack):
    undone: replies.CheckpointReply | None
    """The checkpoint of the command or the adoption that was undone."""


async def _shown(timeline: Timeline, entry: CheckpointEntry) -> TimelineEntry:
    plain = views.checkpoint(entry, entry.id not in timeline.staged, timeline.record.head)
    previous = await timeline.previous(entry)
    return TimelineEntry(
        **dict(plain), previous_id=previous.id if previous else None, forks=list(entry.forks)
    )


def timeline_routes(node: Node, peers: Peers) -> APIRouter:
    router, finder = APIRouter(tags=["time travel"]), Finder(node.owned)

    @router.get("/sandboxes/{sandbox_id}/history")
    @needs(Role.VIEWER)
    async def history_page(
        sandbox_id: str,
        limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = 100,
        next_token: Annotated[str | None, Query(alias="nextToken", pattern=r"^-?[0-9]{1,12}$")] = None,
        ancestors: bool = False,
        start: Annotated[
            bodies.Name | None, Query(description="The first page begins at this checkpoint.")
        ] = None,
    ) -> HistoryPage:
        """A page of checkpoints. With `ancestors`, those that led to a fork follow its own."""
        timeline = await read_timeline(node, sandbox_id)
        before = None if next_token is None else int(next_token)
        if before is None and start is not None:
            before = (await timeline.find(start)).number + 1
        found = await timeline.page(limit + 1, before, ancestors)
        return HistoryPage(
            sandbox_id=sandbox_id,
            checkpoints=[await _shown(timeline, entry) for entry in found[:limit]],
            total=len(timeline),
            next_token=str(found[limit - 1].number) if len(found) > limit else None,
            forked_from=timeline.record.forked_from,
            checkpoint_commands=timeline.record.options.checkpoint_commands,
            keep_killed_seconds=node.settings.keep_killed_s,
            kept_until=timeline.record.history_until if timeline.record.keeps_history else None,
        )

    @router.get("/sandboxes/{sandbox_id}/checkpoints/{name:path}")
    @needs(Role.VIEWER)
    async def find_checkpoint(sandbox_id: str, name: str) -> TimelineEntry:
        """By a label, an id or its start, `head` or a time, each with or without `~N`."""
        timeline = await read_timeline(node, sandbox_id)
        return await _shown(timeline, await timeline.find(name))

    @router.patch("/sandboxes/{sandbox_id}/checkpoints/{name:path}")
    @needs(Role.USER, stores=True)
    async def label_checkpoint(sandbox_id: str, name: str, body: Label) -> replies.CheckpointReply:
        """Give a checkpoint a label, which replaces the one that it had, or a retention, or both."""
        if body.label is None and body.retention_seconds is None:
            raise BadRequest("give a label, retentionSeconds, or both")
        async with node.owned.hold(sandbox_id, killed=True) as held:
            entry = await node.history.label(held, name, body.label, body.retention_seconds)
            return views.checkpoint(entry, True, held.record.head)

    @router.post("/sandboxes/{sandbox_id}/undo", response_model=Undone)
    @needs(Role.USER)
    async def undo(sandbox_id: str, body: bodies.Body | None = None, key: Key = None) -> Response:
        """Go back to before the last command. Rolling back to `abandoned` brings it back."""

        async def act() -> Undone:
            target, abandoned, step = await node.history.undo(held)
            undone = views.checkpoint(step, True, target.id) if step else None
            return Undone(**dict(views.rolled_back(target, abandoned)), undone=undone)

        async with node.owned.hold(sandbox_id) as held:
            return await once(node, held, key, bodies.Body(), act, 200)

    async def ask_owner(owner: Lease, request: Request, caller: Caller, child: str, name: str | None) -> str:
        """The id of a durable checkpoint of a sandbox that runs on another node, asked for as the caller."""
        path = f"/sandboxes/{child}/checkpoints" + ("" if name is None else f"/{name}")
        ours = (b"content-length", b"content-type", b"transfer-encoding", b"idempotency-key")
        scope = {
            **request.scope,
            "method": "POST" if name is None else "GET",
            "path": path,
            "raw_path": quote(path).replace(".", "%2E").encode(),
            "headers": [header for header in request.scope["headers"] if header[0] not in ours],
        }
        sent, status, body = False, 0, bytearray()

        async def receive() -> Message:
            nonlocal sent
            first, sent = not sent, True
            return {"type": "http.request"} if first else await request.receive()

        async def collect(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            body.extend(message.get("body", b""))

        await peers.forward(owner, for_peer(scope, caller), receive, collect, peers.hops(request.scope))
        try:
            reply = json.loads(body)
        except ValueError:
            raise Raced(f"the node that runs sandbox {child} did not finish its answer") from None
        if status >= 400:
            error = ServiceError(reply["message"])
            error.status, error.error_code = status, reply.get("error_code")
            raise error
        if not reply["durable"]:
            raise Raced(f"checkpoint {reply['checkpointID']} is not durable yet")
        return str(reply["checkpointID"])

    @router.post("/sandboxes/{sandbox_id}/adopt", response_model=replies.RolledBack)
    @needs(Role.USER, stores=True)
    async def adopt(
        sandbox_id: str, body: Adopt, request: Request, caller: Calling, key: Key = None
    ) -> Response:
        """Run on from a fork's state, under this sandbox's id, tokens and policy. The fork runs on too."""
        node.records.require_upgraded("adopting a fork")
        child = await finder.find(caller, body.child)
        if child.team != caller.team:
            raise Missing(f"Sandbox {child.id} was not found in the team of sandbox {sandbox_id}")
        # One lock at a time, so that two requests cannot each wait for the other's.
        async with node.owned.hold(sandbox_id) as held:
            parent = held.record
        await node.history.check_descent(parent, child.id)
        try:
            async with node.owned.hold(child.id, killed=True) as held:
                point = await node.history.point(held, body.checkpoint)
        except Elsewhere as elsewhere:
            checkpoint_id = await ask_owner(elsewhere.peer, request, caller, child.id, body.checkpoint)
            stored = await node.records.sandboxes.load(child.id, killed=True)
            point = await node.history.timeline(stored).find(checkpoint_id)

        async def act() -> replies.RolledBack:
            return views.rolled_back(*await node.history.adopt(held, child.id, point))

        async with node.owned.hold(sandbox_id) as held:
            return await once(node, held, key, body, act, 200)

    return router
