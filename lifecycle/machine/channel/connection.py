"""One connection to the VMM's Unix socket, carrying a session until either ends."""

import asyncio
import socket
from typing import cast

from lifecycle.agent.frames import VSOCK_PORT, FrameError
from lifecycle.machine.channel.errors import ChannelError
from lifecycle.machine.channel.session import AgentRestarted, Session
from snapstore.serving.linux.sockets import short_address

_READ_BYTES = 128 << 10


class Connection(asyncio.BufferedProtocol):
    """Reads a bounded amount in each turn of the loop, and never waits for a stream's consumer."""

    def __init__(self, session: Session, *, vsock: bool) -> None:
        self._session = session
        self._awaiting_vsock = vsock
        self._buffer = memoryview(bytearray(_READ_BYTES))
        self._transport: asyncio.Transport | None = None
        self.settled = asyncio.Event()  # Welcomed, or ended.
        self.ended = asyncio.Event()

    async def open(self, path: str) -> None:
        endpoint = socket.socket(socket.AF_UNIX)
        try:
            endpoint.setblocking(False)
            with short_address(path) as address:
                endpoint.connect(address)
            await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=endpoint)
        except BaseException:
            endpoint.close()
            raise

    def close(self) -> None:
        if not self.ended.is_set():
            self.ended.set()
            self.settled.set()
            self._session.disconnect()
            if self._transport is not None:
                self._transport.abort()

    def write(self, data: bytes) -> None:
        if self._transport is not None and not self._transport.is_closing():
            self._transport.write(data)

    def get_write_buffer_size(self) -> int:
        return self._transport.get_write_buffer_size() if self._transport is not None else 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if self.ended.is_set():
            self._transport.abort()
        elif self._awaiting_vsock:
            self.write(b"CONNECT %d\n" % VSOCK_PORT)
        else:
            self._session.greet(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        data = bytes(self._buffer[:nbytes])
        if self.ended.is_set():
            return
        if self._awaiting_vsock:
            # Firecracker answers "OK port", or hangs up if nothing listens.
            if b"\n" in data:
                self._awaiting_vsock = False
                self._session.greet(self)
            return
        try:
            self._session.feed(data)
        except FrameError as error:
            what = "dropped its requests" if isinstance(error, AgentRestarted) else "broke the protocol"
            self._session.fail(ChannelError(f"the sandbox's agent {what}: {error}"))
            self.close()
        if self._session.welcomed:
            self.settled.set()

    def resume_writing(self) -> None:
        self._session.wake_senders()

    def connection_lost(self, exc: Exception | None) -> None:
        self.close()
