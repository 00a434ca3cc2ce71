"""The real agent as a local process, and the real data plane in front of it, with no VM between them."""

import asyncio
import contextlib
import getpass
import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import httpx
import uvicorn
from e2b import ConnectionConfig, Sandbox
from packaging.version import Version

import lifecycle.agent
from lifecycle.api import envd
from lifecycle.machine.channel import Channel, GuestSettings
from tests.support.service import eventually

AGENT = Path(lifecycle.agent.__file__).parent
SETTINGS = GuestSettings(user=getpass.getuser())
TOKEN = "token-of-the-test"


def stop_tree(process):
    """End a process and its descendants, which have sessions of their own."""
    pending, found = [process.pid], []
    while pending:
        found.append(pid := pending.pop())
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGSTOP)
            for children in Path(f"/proc/{pid}/task").glob("*/children"):
                pending += map(int, children.read_text().split())
    for pid in found:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    process.wait()


@contextlib.contextmanager
def local_agent(folder):
    """Yields the process; its socket is agent.sock in the folder."""
    (folder / "agent.sock").unlink(missing_ok=True)
    command = [sys.executable, "-I", "-S", AGENT / "__main__.py", "--socket", "agent.sock"]
    with (folder / "agent.log").open("w+") as log:
        process = subprocess.Popen(command, cwd=folder, stderr=log)
        try:
            eventually((folder / "agent.sock").exists)
            yield process
        finally:
            stop_tree(process)
        log.seek(0)
        assert log.read() == ""


@contextlib.asynccontextmanager
async def started(path, settings=SETTINGS, **options):
    channel = Channel(path, **options)
    await channel.start(settings)
    try:
        yield channel
    finally:
        await channel.close()


class Front:
    """Serves one channel over HTTP from a thread, as the service does once tokens are checked."""

    def __init__(self, path, settings=SETTINGS):
        self.port_options = {}
        self.crashes = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.http = httpx.Client(base_url=self.url, timeout=60)
        config = uvicorn.Config(self._app, lifespan="off", log_config=None, interface="asgi3")
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=asyncio.run, args=(self._run(path, settings),), daemon=True)

    def __enter__(self):
        self._thread.start()
        eventually(lambda: self._server.started)
        return self

    def __exit__(self, *exception):
        self.http.close()
        self._server.should_exit = self._server.force_exit = True
        self._thread.join(60)
        assert self.crashes == []

    def sandbox(self, kind=Sandbox):
        return kind(
            sandbox_id="local",
            sandbox_domain="localhost",
            envd_version=Version(envd.VERSION),
            envd_access_token=TOKEN,
            traffic_access_token="traffic-" + TOKEN,
            connection_config=ConnectionConfig(api_key="key", api_url=self.url, sandbox_url=self.url),
        )

    async def _run(self, path, settings):
        async with started(path, settings) as self.channel:
            await self._server.serve([self._listener])

    async def _app(self, scope, receive, send):
        port = int(dict(scope["headers"]).get(b"e2b-sandbox-port", envd.ENVD_PORT))
        options = dict(self.port_options)
        try:
            await envd.serve(self.channel, options.pop("port", port), scope, receive, send, **options)
        except Exception as error:
            self.crashes.append(error)
            raise
