"""Runs one node: starts its parts in order, serves, and drains on SIGTERM."""

import asyncio
import contextlib
import logging
import signal
import socket
from collections.abc import Callable, Iterator
from pathlib import Path

import uvicorn

from lifecycle.api.app import make_app
from lifecycle.api.envd.websocket import MAX_MESSAGE_BYTES
from lifecycle.api.handling.peers import Peers
from lifecycle.api.shutdown import CutShort
from lifecycle.machine import Host
from lifecycle.node.service import Service
from lifecycle.records.records import Records
from lifecycle.settings import NodeSettings
from snapstore.serving.linux import heap
from snapstore.store import Store
from snapstore.threads import ThreadPool

log = logging.getLogger(__name__)

KEEP_ALIVE_S = 330
"""Longer than the SDK keeps a connection, so that none closes under a request."""
THREADS = 512
"""Each sandbox can have a call or two stuck in an outage, and the lease must still get a thread."""


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The node answers while it drains, so signals are not uvicorn's to handle."""
        yield


async def serve(
    store: Store,
    host: Host,
    settings: NodeSettings,
    listener: socket.socket,
    policy_file: Path | None,
    on_ready: Callable[[], None],
    records: Records | None = None,
) -> bool:
    """Returns after a signal, and says whether every sandbox was paused."""
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()
    loop.set_default_executor(ThreadPool(THREADS, "node"))
    service = Service(store, host, settings, policy_file, records=records)
    node = service.node
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stopping.set)
    loop.add_signal_handler(signal.SIGHUP, service.egress.reload)
    peers = Peers(settings.node_secret or settings.key, node.leases)
    server = _Server(
        uvicorn.Config(
            CutShort(make_app(service, peers)),
            http="h11",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            ws_max_size=MAX_MESSAGE_BYTES,
            ws_per_message_deflate=False,
            timeout_keep_alive=KEEP_ALIVE_S,
            timeout_graceful_shutdown=2,
        )
    )
    starting, interrupted = asyncio.ensure_future(service.start()), asyncio.ensure_future(stopping.wait())
    await asyncio.wait([starting, interrupted], return_when=asyncio.FIRST_COMPLETED)
    if not starting.done():
        log.warning("stopped while it was starting")
        return True
    interrupted.cancel()
    starting.result()
    node.supervise()
    heap.keep_tidy()
    serving = asyncio.create_task(server.serve([listener]))
    serving.add_done_callback(lambda _: stopping.set())
    log.info("serving at %s", settings.url, extra={"node": node.leases.node, "vmm": host.driver.name})
    on_ready()

    await stopping.wait()
    log.info("draining: pausing %d sandboxes", len(node.owned.running))
    stopping.clear()
    draining, insisting = asyncio.ensure_future(node.drain()), asyncio.ensure_future(stopping.wait())
    await asyncio.wait([draining, insisting], return_when=asyncio.FIRST_COMPLETED)
    if not draining.done():
        log.warning("a second signal: sandboxes not yet paused fall back to their last checkpoints")
        return False
    server.should_exit = True
    await asyncio.gather(serving, service.close())
    await peers.close()
    log.info("stopped")
    return draining.result()
