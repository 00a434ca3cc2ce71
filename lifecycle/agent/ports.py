"""Joining a stream to a TCP port on the guest's loopback."""

from __future__ import annotations

import contextlib
import errno
import os
import socket

from . import frames, loop, processes
from .frames import Message
from .session import Refusal, Stream

_CONNECTING = (errno.EINPROGRESS, errno.EALREADY)
_RETRY_S = 0.1

_servers: dict[int, processes.Process] = {}


async def dial(stream: Stream, request: Message) -> None:
    port = request["port"]
    if await _join(stream, port):
        return
    # A reboot or a stray `pkill` ends the code interpreter, so its template leaves a way to start it.
    program = f"{frames.SERVERS_FOLDER}/{port}"
    if os.path.exists(program):
        if port not in _servers or _servers[port].status is not None:
            _servers[port] = processes.start_unlisted([program])
        server = _servers[port]
        while server.status is None:
            await loop.sleep(_RETRY_S)
            if await _join(stream, port):
                return
    raise Refusal("unavailable", f"the sandbox is running but its port is not open: {port}")


async def _join(stream: Stream, port: int) -> bool:
    """Relay to the end. False if nothing listens."""
    for family, host in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")):
        try:
            connection = socket.socket(family)
        except OSError as error:
            if error.errno == errno.EAFNOSUPPORT:
                continue
            raise
        descriptor = loop.Descriptor(connection.fileno())
        try:
            while (outcome := connection.connect_ex((host, port))) in _CONNECTING:
                await descriptor.changed
            if outcome in (0, errno.EISCONN):
                await _relay(stream, connection, descriptor)
                return True
        finally:
            connection.detach()
            descriptor.close()
    return False


async def _relay(stream: Stream, connection: socket.socket, descriptor: loop.Descriptor) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    await stream.note({})
    inward = loop.Task(_copy_inward(stream, connection, descriptor))
    try:
        while data := await descriptor.read(frames.CHUNK_BYTES):
            await stream.send(data)
            await loop.turn
    finally:
        inward.cancel()


async def _copy_inward(stream: Stream, connection: socket.socket, descriptor: loop.Descriptor) -> None:
    # A server may stop reading and still have an answer on its way out.
    with contextlib.suppress(OSError):
        while data := await stream.receive():
            await descriptor.write(data)
        connection.shutdown(socket.SHUT_WR)
