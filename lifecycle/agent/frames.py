"""The channel's wire format, shared by agent and host. No I/O.

A frame is a kind (1 byte), a stream id and a payload length (4 bytes each, little-endian), the payload
and a newline.

A serial port has no connections, and a snapshot can cut a frame in half in either direction. So the host
opens with MARKER and a HELLO, and the agent drops whatever came before MARKER. The agent answers with the
HELLO's nonce and a WELCOME, and the host drops whatever came before the nonce. MARKER's bytes are all
above 0x7f, unlike JSON and the first and last bytes of a header, and `chunks` cuts data inside any MARKER
that it holds. MARKER therefore appears nowhere else.

Stream frames are counted, and kept by their sender until an ACK covers them. HELLO and WELCOME carry the
counts received, so a session that reconnects carries on exactly where it was.
"""

from __future__ import annotations

import json
import struct
from collections import deque
from collections.abc import Iterator
from typing import Any

VERSION = 1
VSOCK_PORT = 1024
SERIAL_NAME = "snapbox.agent"
MARKER = bytes.fromhex("f5a7c1e98db3d6829ef8c4ab91ddb7ec")
# The code interpreter starts with the template, and learns each sandbox's environment from this file.
SERVERS_FOLDER = "/etc/snapbox/servers"  # A program named after a port is started when that port is closed.
ENVIRONMENT_FILE = "/run/snapbox/environment.json"

HELLO = 1  # host: JSON version, session, nonce, received
WELCOME = 2  # agent: JSON version, resumed, received
ACK = 3  # count of stream frames received
RESET = 4  # agent: it has lost its place and wants a HELLO
OPEN = 5  # host: a JSON request, named by its "op"
DATA = 6
STDERR = 7  # agent: a command's second output
NOTE = 8  # agent: one JSON message
END = 9  # host: no more DATA
CREDIT = 10  # cost of the frames consumed
CANCEL = 11  # host: stop, and answer with CLOSE
CLOSE = 12  # agent: a stream's last frame; empty, or JSON code and message

CHUNK_BYTES = 64 << 10
MAX_REQUEST_BYTES = 1 << 20
WINDOW_BYTES = 128 << 10

COUNT = struct.Struct("<Q")
_HEADER = struct.Struct("<BII")
_ACK_AFTER_BYTES = 32 << 10

Frame = tuple[int, int, bytes]
Message = dict[str, Any]


class FrameError(Exception):
    """The other side broke the protocol."""


def encode(kind: int, stream_id: int, payload: bytes = b"") -> bytes:
    return b"".join((_HEADER.pack(kind, stream_id, len(payload)), payload, b"\n"))


def cost(payload: bytes) -> int:
    """What a frame takes from a window. The surcharge bounds the number of tiny frames."""
    return len(payload) + 256


def chunks(data: bytes) -> Iterator[bytes]:
    """Cut data into payloads."""
    start = 0
    while start < len(data):
        marker = data.find(MARKER, start, start + CHUNK_BYTES)
        end = start + CHUNK_BYTES if marker < 0 else marker + 1
        yield data[start:end]
        start = end


dump_text = json.JSONEncoder(separators=(",", ":")).encode


def dump(message: object) -> bytes:
    return dump_text(message).encode()


def load(payload: bytes) -> Message:
    try:
        message = json.loads(payload.decode())
    except (ValueError, RecursionError):
        raise FrameError("a message is not JSON") from None
    if not isinstance(message, dict):
        raise FrameError("a message is not a JSON object")
    return message


def load_count(payload: bytes) -> int:
    if len(payload) != COUNT.size:
        raise FrameError(f"a count is {len(payload)} bytes long")
    return int.from_bytes(payload, "little")


class Finder:
    """Looks for a marker in bytes that arrive in pieces."""

    def __init__(self, marker: bytes) -> None:
        self._marker = marker
        self._tail = b""

    def feed(self, data: bytes) -> bytes | None:
        """Return what follows the marker, if one ends in `data`."""
        window = self._tail + data
        start = window.rfind(self._marker)
        self._tail = window[1 - len(self._marker) :]
        return None if start < 0 else window[start + len(self._marker) :]


class Parser:
    """Turns bytes into frames. Between calls it holds less than one frame."""

    def __init__(self, max_payload_bytes: int) -> None:
        self._max_payload_bytes = max_payload_bytes
        self._buffer = bytearray()

    @property
    def held_bytes(self) -> int:
        return len(self._buffer)

    def feed(self, data: bytes) -> list[Frame]:
        buffer = self._buffer
        buffer += data
        found = []
        start = 0
        while len(buffer) - start >= _HEADER.size:
            kind, stream_id, length = _HEADER.unpack_from(buffer, start)
            if not HELLO <= kind <= CLOSE:
                raise FrameError(f"a frame is of unknown kind {kind}")
            if length > self._max_payload_bytes:
                raise FrameError(f"a frame is {length} bytes long; the limit is {self._max_payload_bytes}")
            end = start + _HEADER.size + length
            if end >= len(buffer):
                break
            if buffer[end] != 0x0A:
                raise FrameError("a frame does not end where its header says")
            found.append((kind, stream_id, bytes(buffer[end - length : end])))
            start = end + 1
        del buffer[:start]
        return found


class Ledger:
    """One side's account of a session: frames received, and frames sent that may have been lost."""

    def __init__(self) -> None:
        self.received = 0
        self.acknowledged = 0
        self.kept: deque[bytes] = deque()
        self.kept_bytes = 0
        self._owed_bytes = 0

    def keep(self, frame: bytes) -> None:
        self.kept.append(frame)
        self.kept_bytes += len(frame)

    def release(self, count: int) -> None:
        """The other side has received `count` frames in all."""
        if not self.acknowledged <= count <= self.acknowledged + len(self.kept):
            raise FrameError(f"{count} frames cannot have been received")
        for _ in range(count - self.acknowledged):
            self.kept_bytes -= len(self.kept.popleft())
        self.acknowledged = count

    def receive(self, payload: bytes) -> bytes | None:
        """Count a frame, and return an ACK if one is due. They are rare: each wakes the other side."""
        self.received += 1
        self._owed_bytes += cost(payload)
        if self._owed_bytes < _ACK_AFTER_BYTES:
            return None
        self._owed_bytes = 0
        return encode(ACK, 0, COUNT.pack(self.received))
