"""Routes for checkpoints, rollback, fork and snapshots."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Annotated

from fastapi import APIRouter, Query, Response
from fastapi.encoders import jsonable_encoder
from fastapi.responses import JSONResponse

from lifecycle.api.handling.access import Calling, needs
from lifecycle.api.handling.failures import failure_of
from lifecycle.api.models import bodies, replies, views
from lifecycle.api.models.replies import Reply
from lifecycle.api.routes.sandboxes import MAX_PAGE, Key, idempotency
from lifecycle.callers import Role
from lifecycle.node.node import Node
from lifecycle.node.service import Service
from lifecycle.records.models import NamedSnapshot
from lifecycle.records.registry import READ_PATIENCE_S
from lifecycle.records.timeline import Timeline
from lifecycle.sandbox import notices
from lifecycle.sandbox.origins import full_name
from lifecycle.sandbox.ownership import Held


async def read_timeline(node: Node, sandbox_id: str) -> Timeline:
    """From the sandbox's owner, which alone knows of checkpoints that are not durable yet."""
    if (running := node.owned.running.get(sandbox_id)) is None:
        async with node.owned.hold(sandbox_id, killed=True) as held:
            return node.history.timeline(held)
    if running.steps.saves:
        # A caller that has seen a command end expects its checkpoint.
        await asyncio.wait(running.steps.saves, timeout=READ_PATIENCE_S)
    return node.history.timeline(running)


async def once(
    node: Node,
    held: Held,
    key: str | None,
    body: bodies.Body,
    act: Callable[[], Awaitable[object]],
    status: int = 201,
) -> Response:
    """A repeated request gets the first answer as it was stored, perhaps by another release."""

    async def encoded() -> object:
        return jsonable_encoder(await act())

    return JSONResponse(await node.repeats.once(held.record.id, idempotency(key, body), encoded), status)


def history_routes(service: Service) -> APIRouter:
    node, origins = service.node, service.origins
    router = APIRouter(tags=["time travel"])

    @router.post(
        "/sandboxes/{sandbox_id}/checkpoints", status_code=201, response_model=replies.CheckpointMade
    )
    @needs(Role.USER, stores=True)
    async def checkpoint(
        sandbox_id: str, body: bodies.NewCheckpoint | None = None, key: Key = None
    ) -> Response:
        """Save memory, processes and disk while the sandbox runs on."""
        asked = body or bodies.NewCheckpoint()

        async def act() -> Reply:
            entry, durable = await node.history.checkpoint(
                held, asked.label, asked.retention_seconds, asked.wait
            )
            shown = views.checkpoint(entry, durable, entry.id)
            return replies.CheckpointMade(**dict(shown), recovered_from=held.record.recovered_from)

        async with node.owned.hold(sandbox_id) as held:
            return await once(node, held, key, asked, act)

    @router.get("/sandboxes/{sandbox_id}/checkpoints")
    @needs(Role.VIEWER)
    async def history(sandbox_id: str) -> list[replies.CheckpointReply]:
        """All of the sandbox's own checkpoints, newest first. `/history` gives a page at a time."""
        timeline = await read_timeline(node, sandbox_id)
        entries = reversed(await timeline.all())
        return [views.checkpoint(e, e.id not in timeline.staged, timeline.record.head) for e in entries]

    @router.delete("/sandboxes/{sandbox_id}/checkpoints/{name:path}", status_code=204)
    @needs(Role.USER)
    async def delete_checkpoint(sandbox_id: str, name: str) -> None:
        """The checkpoint that the sandbox stands on only loses its label."""
        async with node.owned.hold(sandbox_id, killed=True) as held:
            await node.history.delete_checkpoint(held, name)

    @router.post("/sandboxes/{sandbox_id}/rollback", response_model=replies.RolledBack)
    @needs(Role.USER)
    async def rollback(sandbox_id: str, body: bodies.Rollback, key: Key = None) -> Response:
        """Run on from a checkpoint. Rolling back to `abandoned` undoes it."""

        async def act() -> Reply:
            return views.rolled_back(*await node.history.rollback(held, body.checkpoint))

        async with node.owned.hold(sandbox_id) as held:
            return await once(node, held, key, body, act, 200)

    @router.post(
        "/sandboxes/{sandbox_id}/fork",
        status_code=201,
        response_model=list[replies.Forked | replies.ForkFailed],
    )
    @needs(Role.USER, stores=True)
    async def fork(sandbox_id: str, body: bodies.Fork | None = None, key: Key = None) -> Response:
        """Start copies of a running or paused sandbox, or of any checkpoint that is still kept."""
        asked = body or bodies.Fork()

        async def act() -> list[Reply]:
            return [
                replies.ForkFailed(error=failure_of(child).body())
                if isinstance(child, BaseException)
                else replies.Forked(
                    sandbox=views.access(node, child), recovered_from=held.record.recovered_from
                )
                for child in await node.history.fork(held, asked.count, asked.timeout, asked.checkpoint)
            ]

        async with node.owned.hold(sandbox_id, killed=True) as held:
            return await once(node, held, key, asked, act)

    @router.post("/sandboxes/{sandbox_id}/snapshots", status_code=201, response_model=replies.SnapshotMade)
    @needs(Role.USER, stores=True)
    async def snapshot(sandbox_id: str, body: bodies.Snapshot | None = None, key: Key = None) -> Response:
        """Keep the present state under a name that outlives the sandbox, to create others from."""
        asked = body or bodies.Snapshot()

        async def act() -> Reply:
            named = await origins.snapshot(held, asked.name, asked.memory)
            return replies.SnapshotMade(
                **dict(views.snapshot(named)), recovered_from=held.record.recovered_from
            )

        async with node.owned.hold(sandbox_id) as held:
            response = await once(node, held, key, asked, act)
            if not asked.memory:
                views.notify(response, [notices.unsynced(held.record.checkpoint(held.record.head))])
            return response

    @router.get("/snapshots")
    @needs(Role.VIEWER)
    async def list_snapshots(
        caller: Calling,
        response: Response,
        sandbox_id: Annotated[str | None, Query(alias="sandboxID")] = None,
        name: str | None = None,
        limit: Annotated[int, Query(ge=1)] = MAX_PAGE,
        next_token: Annotated[str | None, Query(alias="nextToken")] = None,
    ) -> list[replies.SnapshotReply]:
        def matches(named: NamedSnapshot) -> bool:
            by_name = (
                name is None or named.name == full_name(name) or named.name.startswith(f"{name.lower()}:")
            )
            return by_name and sandbox_id in (None, named.sandbox)

        found = [named for named in await origins.snapshots_of(caller.team) if matches(named)]
        shown = views.page(found, lambda s: (s.time, s.name), response, min(limit, MAX_PAGE), next_token)
        return [views.snapshot(named) for named in shown]

    return router
