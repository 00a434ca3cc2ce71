"""Scrubs the frames that a WebSocket server sends. No I/O."""

from gateway.errors import Unreachable
from gateway.secrets.scrub import Scrubber

_FINAL = 0x80
_CONTROL = 0x08


class FrameScrubber:
    """Messages are framed anew as they pass, so one of any size needs no buffer."""

    def __init__(self, scrubber: Scrubber) -> None:
        self._scrubber = scrubber
        self._pending = bytearray()
        self._left: int | None = None
        self._final = False
        self._opcode = 0

    def feed(self, data: bytes) -> bytes:
        self._pending += data
        out = bytearray()
        while (piece := self._start_frame() if self._left is None else self._payload(self._left)) is not None:
            out += piece
        return bytes(out)

    def _start_frame(self) -> bytes | None:
        if len(self._pending) < 2:
            return None
        first, length = self._pending[:2]
        if first & 0x70 or length & 0x80 or (first & _CONTROL and length > 125):
            raise Unreachable("the server sent a WebSocket frame that cannot be searched for credentials")
        start = {126: 4, 127: 10}.get(length, 2)
        if len(self._pending) < start + (length if first & _CONTROL else 0):
            return None
        extended = self._take(start)[2:]
        if first & _CONTROL:
            return _frame(first, self._scrubber.whole(self._take(length)))
        self._left = int.from_bytes(extended) if extended else length
        self._final = bool(first & _FINAL)
        self._opcode = first & 0x0F or self._opcode
        return b""

    def _payload(self, left: int) -> bytes | None:
        if left and not self._pending:
            return None
        data = self._take(left)
        self._left = left - len(data) or None
        ends = self._final and self._left is None
        data = self._scrubber.feed(data) + (self._scrubber.finish() if ends else b"")
        if not data and not ends:
            return b""
        opcode, self._opcode = self._opcode, 0
        return _frame(opcode | _FINAL * ends, data)

    def _take(self, count: int) -> bytes:
        taken = bytes(self._pending[:count])
        del self._pending[:count]
        return taken


def _frame(first: int, payload: bytes) -> bytes:
    size = len(payload)
    if size < 126:
        return bytes([first, size]) + payload
    length = b"\x7e" + size.to_bytes(2) if size < 65536 else b"\x7f" + size.to_bytes(8)
    return bytes([first]) + length + payload
