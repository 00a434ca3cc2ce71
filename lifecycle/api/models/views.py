"""Records as the API shows them, and pages of lists."""

import base64
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from fastapi import Response

from lifecycle import callers
from lifecycle.api import envd
from lifecycle.api.models import replies
from lifecycle.egress import network
from lifecycle.errors import BadRequest
from lifecycle.node.node import Node
from lifecycle.records.models import CheckpointEntry, NamedSnapshot, Sandbox
from lifecycle.records.states import State

Json = dict[str, Any]
T = TypeVar("T")

NOTICE_HEADER = "Snapbox-Notice"


def _identity(node: Node, record: Sandbox) -> replies.Identity:
    return replies.Identity(
        sandbox_id=record.id,
        template_id=record.origin.template,
        alias=record.origin.template,
        client_id=record.owner or "",
        envd_version=envd.VERSION,
        domain=node.settings.domain,
        recovered_from=record.recovered_from,
    )


def access(node: Node, record: Sandbox) -> replies.Access:
    tokens = {"envd_access_token": record.access_token, "traffic_access_token": record.traffic_token}
    return replies.Access(**dict(_identity(node, record)), **tokens)


def metadata(node: Node, record: Sandbox) -> dict[str, str]:
    running = node.owned.running.get(record.id)
    return record.metadata(running.warnings if running else None)


def notify(response: Response, notices: Iterable[str | None]) -> None:
    for notice in filter(None, notices):
        response.headers.append(NOTICE_HEADER, notice.encode("unicode_escape").decode())


def state(record: Sandbox) -> State:
    return State.KILLED if record.gone else record.state


def listed(node: Node, record: Sandbox) -> replies.Listed:
    owner = node.leases.peers.get(record.owner or "")
    return replies.Listed(
        **dict(_identity(node, record)),
        state=state(record).value,
        started_at=record.started_at,
        end_at=record.paused_at or record.end_at,
        cpu_count=record.origin.cpus,
        memory_mb=record.origin.memory_mib,
        disk_size_mb=record.origin.disk_mib,
        metadata=metadata(node, record),
        paused_retention_seconds=record.options.paused_retention_s,
        expires_at=record.expires_at,
        envd_unresponsive_at_pause=record.unresponsive_at_pause,
        forked_from=record.forked_from,
        node=node.settings.url if record.owner == node.leases.node else owner.url if owner else None,
    )


def detail(node: Node, record: Sandbox) -> replies.Detail:
    options, egress = record.options, network.show(record.options.egress)
    ingress: Json = {"allowPublicTraffic": options.ingress.public}
    if options.ingress.mask_host is not None:
        ingress["maskRequestHost"] = options.ingress.mask_host
    if options.ingress.https_ports:
        ingress["httpsPorts"] = options.ingress.https_ports
    return replies.Detail(
        **dict(listed(node, record)),
        network={**egress["network"], **ingress},
        allow_internet_access=egress["allowInternetAccess"],
        lifecycle=replies.AtTimeout(
            on_timeout="pause" if options.auto_pause else "kill", auto_resume=options.auto_resume
        ),
    )


def checkpoint(entry: CheckpointEntry, durable: bool, head: str) -> replies.CheckpointReply:
    return replies.CheckpointReply(
        checkpoint_id=entry.id,
        parent_id=entry.parent,
        label=entry.label,
        kind=entry.kind,
        created_at=entry.time,
        expires_at=entry.expires_at,
        durable=durable,
        head=entry.id == head,
        memory=entry.memory,
        agent_answered=entry.answered,
        disk_synced=entry.synced,
        new_bytes=entry.new_bytes if (callers.current() or callers.OPERATOR).sees_dedup else None,
        frozen_seconds=entry.frozen_s,
        command=entry.command,
        exit_code=entry.exit_code,
        command_seconds=entry.duration_s,
        source_sandbox_id=entry.source,
    )


def rolled_back(target: CheckpointEntry, abandoned: CheckpointEntry) -> replies.RolledBack:
    return replies.RolledBack(
        checkpoint=checkpoint(target, True, target.id), abandoned=checkpoint(abandoned, True, target.id)
    )


def snapshot(named: NamedSnapshot) -> replies.SnapshotReply:
    return replies.SnapshotReply(snapshot_id=named.name, names=[named.name] if named.named else [])


def position(token: str | None) -> tuple[float, str] | None:
    """Where the page before ended."""
    if not token:
        return None
    try:
        seconds, name = json.loads(base64.urlsafe_b64decode(token))
        return float(seconds), str(name)
    except (ValueError, TypeError, OverflowError, RecursionError):
        raise BadRequest("nextToken is not one that this service gave out") from None


def page(
    items: Iterable[T],
    key: Callable[[T], tuple[float, str]],
    response: Response,
    limit: int,
    token: str | None,
    newest_first: bool = True,
) -> Sequence[T]:
    """The token is the last key shown, so pages stay right while items come and go."""
    ordered = sorted(items, key=key, reverse=newest_first)
    if (last := position(token)) is not None:
        ordered = [item for item in ordered if (key(item) < last if newest_first else key(item) > last)]
    if len(ordered) > limit:
        encoded = base64.urlsafe_b64encode(json.dumps(key(ordered[limit - 1])).encode())
        response.headers["X-Next-Token"] = encoded.decode()
    return ordered[:limit]
