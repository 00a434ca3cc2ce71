"""E2B's operations on a sandbox: create, connect, pause, kill and changes of its options."""

import asyncio
import hashlib
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from lifecycle.channel import ChannelError
from lifecycle.control import history
from lifecycle.control.node import Held, Node, OnRecorded, Raced
from lifecycle.control.records import Checkpoint, CreateRequest, Options, Origin, Sandbox, new_id
from lifecycle.control.registry import Registry, Stored
from lifecycle.control.running import Running, save_disk_alone
from lifecycle.control.states import Event, State
from lifecycle.errors import BadRequest, Busy, Missing, WrongState
from lifecycle.vmm import VmmError
from snapstore.errors import Conflict, Damaged, NotFound, SnapstoreError, Superseded, Unavailable

log = logging.getLogger(__name__)

MIN_WAKE_TIMEOUT_S = 300


class Idempotency(NamedTuple):
    key: str
    body: bytes


def create_requests(node: Node) -> Registry[CreateRequest]:
    return Registry(node.store, "requests/", CreateRequest)


async def create(
    node: Node,
    source: Callable[[str | None], Awaitable[tuple[Checkpoint, Origin]]],
    options: Options,
    timeout_s: int,
    idempotency: Idempotency | None = None,
) -> Sandbox:
    """`source` gives what to start from; it is asked again, with the snapshot's id, if that fails to load."""

    async def start(point: Checkpoint, origin: Origin, on_recorded: OnRecorded | None) -> Sandbox:
        await node.place(point)
        sandbox_id = new_id()
        node.room.take(sandbox_id, origin.memory_mib)
        return await node.launch(sandbox_id, point, origin, options, timeout_s, on_recorded=on_recorded)

    async def launch(on_recorded: OnRecorded | None = None) -> Sandbox:
        node.room.check()
        point, origin = await source(None)
        try:
            return await start(point, origin, on_recorded)
        except (VmmError, Damaged, NotFound) as error:
            log.warning("%s does not load: %s", origin.template, error)
            rebuilt, origin = await source(point.id)
            if rebuilt.id == point.id:
                raise
            raise Raced(f"{origin.template} has been built again; try once more") from error

    if idempotency is None:
        return await launch()
    requests = create_requests(node)
    name, digest = (hashlib.sha256(part).hexdigest() for part in (idempotency.key.encode(), idempotency.body))
    async with node.locks.hold(f"requests/{name}"):
        earlier = await requests.get(name)
        if earlier is not None:
            try:
                async with node.hold(earlier.record.sandbox) as held:
                    if earlier.record.digest != digest:
                        raise WrongState("this Idempotency-Key was already used with other options")
                    return held.record
            except Missing:
                log.debug("the sandbox of an idempotency key is gone; making another")

        async def remember(sandbox_id: str) -> None:
            request = CreateRequest(sandbox=sandbox_id, digest=digest, time=time.time())
            try:
                await requests.put(name, request, earlier.version if earlier else None)
            except Conflict:
                raise Raced from None

        return await launch(remember)


def check_shape(origin: Origin, cpus: int | None, memory_mib: int | None) -> None:
    if cpus not in (None, origin.cpus) or memory_mib not in (None, origin.memory_mib):
        raise BadRequest(
            f"resizing is not supported: {origin.template} has {origin.cpus} processors and "
            f"{origin.memory_mib} MiB. Make a template of another size with `snapbox template build`"
        )


async def connect(node: Node, held: Held, timeout_s: int, memory: bool) -> tuple[Sandbox, bool]:
    """Also says whether it had to be started. A running sandbox's time is only ever extended."""
    if not isinstance(held, Running):
        return (await node.resume(held, timeout_s, memory)).record, True
    if time.time() + timeout_s > held.record.end_at:
        await held.claim.update(lambda record: record.run_for(timeout_s))
    return held.record, False


async def wake(node: Node, held: Held) -> Running:
    """For traffic: resume the sandbox if it allows that."""
    record = held.record
    if isinstance(held, Running) or record.state is State.RUNNING or not record.wakes_on_traffic:
        return await node.here(held)
    carries_on = record.interrupted and time.time() < record.end_at
    return await node.resume(held, None if carries_on else max(record.timeout_s, MIN_WAKE_TIMEOUT_S))


async def sync_disk(running: Running) -> None:
    try:
        await running.guest.channel.sync(timeout_s=40)
    except ChannelError as error:
        raise Busy(f"the guest did not write out its disk, so its memory is still needed: {error}") from None


async def pause(
    node: Node, held: Held, memory: bool = True, require_healthy: bool = False, draining: bool = False
) -> None:
    """Returns only once the sandbox's whole state is durable. If it raises, the guest runs on."""
    if not isinstance(held, Running):
        await _pause_unowned(node, held)
        return
    if not draining:
        # Find an outage before the guest is frozen for it. A drain stages what it can regardless.
        await held.claim.confirm()
    healthy = await held.guest.answers()
    if require_healthy and not healthy:
        raise Busy("the guest's agent does not answer, so the sandbox was not paused")
    if not memory:
        await sync_disk(held)
    entry = await held.cut("pause", halt=True)
    try:
        entries = await held.flush()
        if not memory:
            branch, epoch = held.record.branch, held.claim.epoch
            disk = await asyncio.to_thread(save_disk_alone, node.store, branch, entry.id, epoch)
            entry.id, entry.memory = disk, False
    except Superseded:
        raise
    except BaseException:
        await held.carry_on()
        raise

    def mark(record: Sandbox) -> None:
        record.apply(Event.PAUSE)
        record.interrupted, record.unresponsive_at_pause = draining, not healthy

    # From here the VM must end, since the write may land even if it is reported as failed. If it
    # has not, the sandbox is an orphan whose head is this very checkpoint, and nothing is lost.
    try:
        await held.enter(entries, mark)
    except Unavailable:
        node.orphans_likely.set()
        raise
    finally:
        await node.drop(held)
    log.info("paused", extra={"sandbox": held.record.id, "checkpoint": entry.id})


async def _pause_unowned(node: Node, stored: Stored[Sandbox]) -> None:
    if stored.record.state is State.PAUSED:
        if not stored.record.interrupted:
            raise WrongState(f"sandbox {stored.record.id} is already paused")
        await node.swap(stored, lambda record: setattr(record, "interrupted", False))
        return
    head, _ = await node.durable_head(stored.record)

    def fall_back(record: Sandbox) -> None:
        record.apply(Event.PAUSE)
        history.add(record, head)
        record.recovered_from = head.id

    await node.swap(stored, fall_back)


async def kill(node: Node, held: Held) -> None:
    record = await node.edit(held, lambda record: record.apply(Event.KILL))
    if isinstance(held, Running):
        await node.drop(held)
    log.info("killed", extra={"sandbox": record.id})
    try:
        if (stored := await node.sandboxes.get(record.id)) is not None:
            await node.bury(stored)
    except SnapstoreError as error:
        log.warning("left for upkeep to delete: %s", error, extra={"sandbox": record.id})


async def expire(node: Node, held: Held) -> None:
    """What a sandbox's timeout does, unless it was extended meanwhile."""
    record = held.record
    if record.state is not State.RUNNING or record.end_at > time.time():
        return
    if not record.options.auto_pause:
        await kill(node, held)
    elif record.options.auto_pause_memory or not isinstance(held, Running):
        await pause(node, held)
    else:
        # A guest that will not write out its disk must not outlive its timeout by that.
        try:
            await pause(node, held, memory=False)
        except Busy:
            await pause(node, held)


async def set_timeout(node: Node, held: Held, timeout_s: int) -> None:
    running = await (wake(node, held) if held.record.interrupted else node.here(held))
    await running.claim.update(lambda record: record.run_for(timeout_s))


async def set_paused_retention(node: Node, held: Held, retention_s: int | None) -> None:
    await node.edit(held, lambda record: setattr(record.options, "paused_retention_s", retention_s))


async def set_egress(node: Node, held: Held, options: dict[str, Any]) -> None:
    async def store(egress: dict[str, Any]) -> None:
        await node.edit(held, lambda record: setattr(record.options, "egress", egress))

    await node.egress.replace(held.record.id, options, held.record.options.egress, store)
