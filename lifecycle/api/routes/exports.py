"""Routes that move a sandbox between clusters, and the choice of which of its settings go with it."""

import asyncio
import contextlib
import io
import itertools
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from fastapi import APIRouter, Header, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import TypeAdapter, ValidationError

from lifecycle.api.handling.access import Calling, needs
from lifecycle.api.models import bodies, replies, views
from lifecycle.callers import Role
from lifecycle.egress import network
from lifecycle.errors import BadRequest, Busy, Full
from lifecycle.machine import refusal
from lifecycle.node.service import Service
from lifecycle.records.models import Ingress, Options, Origin, Sandbox
from lifecycle.sandbox import export_file
from lifecycle.sandbox.export_file import Unpacked, damaged, first_fault
from lifecycle.sandbox.exports import Exports

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

ENV_HEADER = "Snapbox-Env-Vars"
AT_ONCE = 4
"""Exports and imports on one node."""
UPLOAD_PATIENCE_S = 120
_PLAIN_OPTIONS = ("allowOut", "denyOut", "egressRules", "allow_internet_access")
"""The other egress options hold credentials or name secrets, so no export or import carries them."""
_FROM_ORIGIN = {"template", "cpus", "memory_mib", "disk_mib", "user", "workdir"}
_SHOWN_NAMES = 10


class Export(bodies.Body):
    checkpoint: bodies.Name | None = None
    """Export only this checkpoint and those that led to it."""
    with_env: bool = False


class Imported(replies.Reply):
    sandbox_id: str
    exported_id: str
    """The id that it had in the cluster that exported it."""
    checkpoints: int


class _Settings(bodies.Body):
    """A file's settings pass the checks that a create's do."""

    metadata: bodies.Metadata
    env: bodies.Environment
    network: bodies.NetworkBody


class _Upload(io.RawIOBase):
    """A request's body, for a thread to read."""

    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._chunks, self._loop = chunks, asyncio.get_running_loop()
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        self._rest = self._rest or memoryview(
            asyncio.run_coroutine_threadsafe(self._next(), self._loop).result()
        )
        into = memoryview(buffer)
        piece, self._rest = self._rest[: len(into)], self._rest[len(into) :]
        into[: len(piece)] = piece
        return len(piece)

    async def _next(self) -> bytes:
        try:
            async with asyncio.timeout(UPLOAD_PATIENCE_S):
                return await anext(self._chunks, b"")
        except TimeoutError:
            raise BadRequest(f"the upload stood still for {UPLOAD_PATIENCE_S} s") from None


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _SHOWN_NAMES} more" if len(names) > _SHOWN_NAMES else ""
    return ", ".join(name[:64] for name in names[:_SHOWN_NAMES]) + more


def _header(record: Sandbox, env: dict[str, str]) -> export_file.Header:
    origin, options = record.origin, record.options
    kept = {key: value for key, value in network.for_audit(options.egress).items() if key in _PLAIN_OPTIONS}
    ingress = options.ingress
    kept |= {
        "allowPublicTraffic": ingress.public,
        "maskRequestHost": ingress.mask_host,
        "httpsPorts": ingress.https_ports,
    }
    return export_file.Header(
        sandbox=record.id,
        **origin.model_dump(include=_FROM_ORIGIN),
        metadata=options.metadata,
        env=env,
        withheld_env=sorted(origin.env.keys() - env.keys()),
        network=kept,
        checkpoint_commands=options.checkpoint_commands,
    )


def _export_notices(record: Sandbox, header: export_file.Header) -> Iterator[str]:
    yield "the file holds the guest's memory and disk, and so whatever its programs have read or were given"
    if header.withheld_env:
        yield f"left out the values of {_listed(header.withheld_env)}, but the guest's memory holds them"
    if left_out := sorted(network.show(record.options.egress)["network"].keys() - set(_PLAIN_OPTIONS)):
        yield f"left out the network options that can hold credentials: {_listed(left_out)}"


def _given_env(text: str | None) -> dict[str, str]:
    try:
        return TypeAdapter(bodies.Environment).validate_json(text or "{}", strict=True)
    except ValidationError as error:
        raise BadRequest(f"{ENV_HEADER}: {first_fault(error)}") from None


def export_routes(service: Service) -> APIRouter:
    node = service.node
    exports = Exports(node.store, node.records, node.owned, node.history, node.failover.importing)
    router = APIRouter(tags=["exports"])
    under_way: set[object] = set()

    @contextlib.contextmanager
    def turn() -> Iterator[None]:
        if len(under_way) >= AT_ONCE:
            raise Full(f"this node is busy with {AT_ONCE} exports and imports; try again later")
        under_way.add(ticket := object())
        try:
            yield
        finally:
            under_way.discard(ticket)

    async def templates_env(record: Sandbox) -> dict[str, str]:
        """The variables that it has from its template. Like the template's files, they are not its own."""
        for template in await service.templates.all(record.team):
            if template.name == record.origin.template:
                return dict(record.origin.env.items() & template.env.items())
        return {}

    @router.post("/sandboxes/{sandbox_id}/export", response_class=StreamingResponse)
    @needs(Role.USER)
    async def export(sandbox_id: str, body: Export | None = None) -> StreamingResponse:
        """A file with the sandbox and its checkpoints. A running sandbox gets one more checkpoint first."""
        body = body or Export()
        async with node.owned.hold(sandbox_id, killed=True) as held:
            entries, head = await exports.choose(held, body.checkpoint)
            record = held.record
        header = _header(record, record.origin.env if body.with_env else await templates_env(record))

        def write() -> Iterator[bytes]:
            with turn():
                yield from filter(None, exports.write(header, entries, head))

        # Until the first piece, a failure can still be answered as one.
        pieces = write()
        first = await asyncio.to_thread(next, pieces)
        response = StreamingResponse(itertools.chain([first], pieces), media_type="application/octet-stream")
        views.notify(response, _export_notices(record, header))
        return response

    async def settings_of(
        header: export_file.Header, env: dict[str, str], with_network: bool
    ) -> tuple[Origin, Options]:
        wanted = (
            header.network if with_network else {"allowPublicTraffic": False, "allow_internet_access": False}
        )
        try:
            given = _Settings.model_validate(
                {"metadata": header.metadata, "env": header.env | env, "network": wanted}
            )
        except ValidationError as error:
            raise damaged(first_fault(error)) from None
        egress = given.network.model_extra or {}
        # Such a rule would send this cluster's secrets to a host that the file chose.
        if refused := [key for key in egress if key not in _PLAIN_OPTIONS]:
            raise damaged(f"an export cannot have the network option {_listed(refused)}")
        options = Options(
            metadata=given.metadata,
            auto_pause=True,
            checkpoint_commands=header.checkpoint_commands,
            ingress=Ingress(
                public=given.network.allow_public_traffic is not False,
                mask_host=given.network.mask_request_host,
                https_ports=given.network.https_ports or [],
            ),
            egress=await service.egress.seal(egress),
        )
        shape = header.model_dump(include=_FROM_ORIGIN)
        return Origin(**shape, env=given.env), options

    @router.post("/imports", status_code=201)
    @needs(Role.OPERATOR, stores=True)
    async def import_(
        request: Request,
        response: Response,
        caller: Calling,
        with_network: Annotated[bool, Query(alias="withNetwork")] = False,
        env_json: Annotated[str | None, Header(alias=ENV_HEADER)] = None,
    ) -> Imported:
        """Make a paused sandbox of an exported file, which is the request's body."""
        node.records.require_upgraded("importing a sandbox")
        if node.leases.draining:
            raise Busy("this node is shutting down")
        env = _given_env(env_json)
        upload = io.BufferedReader(_Upload(request.stream()))
        with turn(), service.host.scratch() as folder:
            unpacked = await asyncio.to_thread(
                Unpacked, upload, Path(folder), lambda: node.capacity.disk.require(share=1.5)
            )
            header = unpacked.header
            record = await exports.take_in(
                unpacked, caller.team, *await settings_of(header, env, with_network)
            )
        head = record.checkpoint(record.head)
        unfit = head.memory and refusal(node.starter.guests.fingerprint, await node.starter.describe(head.id))
        unset = [name for name in header.withheld_env if name not in env]
        notices = [
            f"this node cannot load its memory ({unfit}); `snapbox resume --reboot` boots its disk"
            if unfit
            else None,
            f"the file has no values for {_listed(unset)}, so new commands lack them" if unset else None,
            None
            if with_network
            else "it has no network, since the file's network options were not asked for",
        ]
        views.notify(response, notices)
        return Imported(
            sandbox_id=record.id, exported_id=header.sandbox, checkpoints=len(unpacked.checkpoints)
        )

    return router
