"""One HTTP/1.1 connection. It reads a body straight into the bytes that it returns."""

import io
import os
import re
import select
import socket
import struct
from collections.abc import Generator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import ssl

CONNECT_TIMEOUT_S = 4.0
_BUFFER_BYTES = 16 << 10
_MOST_HEADERS = 200
_MOST_ERROR_BYTES = 64 << 10
_STATUS = re.compile(rb"HTTP/1\.([01]) (\d{3})\b")
_CHUNK = re.compile(rb"([0-9A-Fa-f]{1,12})[ \t]*(;.*)?\r?\n")


class Broken(Exception):
    """An exchange failed, and another attempt may not. The message follows the server's name."""


class Unreached(Broken):
    """No connection was made."""


class Untrusted(Exception):
    """The server's certificate does not verify."""


class Reply(NamedTuple):
    status: int
    headers: dict[str, str]
    """By name in lower case."""
    body: bytes


class Wait(NamedTuple):
    """What a step needs before it can go on. Whoever runs it throws in `TimeoutError` after that long."""

    fd: int
    events: int
    timeout_s: float


Steps = Generator[Wait, None, None]


class _Receiver(io.RawIOBase):
    def __init__(self, source: socket.socket, flags: int) -> None:
        self._source = source
        self._flags = flags

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        # Only a body of known length is read past the reader's own buffer, so all of it is sure to come.
        return self._source.recv_into(buffer, 0, self._flags if len(buffer) > _BUFFER_BYTES else 0)


class Connection:
    """Until an answer starts it works in steps, so that one thread can race several connections."""

    def __init__(self, family: int) -> None:
        self.reusable = False
        self._socket = socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self._not_yet: tuple[type[Exception], ...] = ()
        """What TLS raises when the bytes that came are its own. Empty without TLS."""
        self._timeout_s = 0.0

    def connect(self, address: Any, tls: "ssl.SSLContext | None", host: str) -> Steps:
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        with suppress(BlockingIOError):
            self._socket.connect(address)
        yield Wait(self._socket.fileno(), select.POLLOUT, CONNECT_TIMEOUT_S)
        if code := self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            raise OSError(code, os.strerror(code))
        if tls:
            yield from self._shake_hands(tls, host)
        # With MSG_WAITALL the kernel collects a whole body, and the GIL changes hands once.
        self._reader = io.BufferedReader(
            _Receiver(self._socket, 0 if tls else socket.MSG_WAITALL), _BUFFER_BYTES
        )

    def send(self, head: bytes, body: bytes, timeout_s: float) -> None:
        self.reusable = False
        self._set_timeout(timeout_s)
        # A server that refuses a request may close while it is sent. Its answer still says why.
        with suppress(BrokenPipeError, ConnectionResetError):
            for part in (head, body) if len(body) > _BUFFER_BYTES else (head + body,):
                left = memoryview(part)
                while left:  # Unlike sendall, this gives each piece its own timeout.
                    left = left[self._socket.send(left[: 1 << 18] if self._not_yet else left) :]

    def await_answer(self) -> Steps:
        while True:
            yield Wait(self._socket.fileno(), select.POLLIN, self._timeout_s)
            if self._has_begun():
                return

    def receive(self, limit: int, *, has_body: bool) -> Reply:
        """Read the answer, with its body cut to `limit` bytes unless it is an error's."""
        status, closes = 100, False
        while status < 200:
            if not (start := _STATUS.match(self._line())):
                raise Broken("does not answer in HTTP")
            status, closes, headers = int(start[2]), start[1] == b"0", self._headers()
        limit = limit if status < 300 else _MOST_ERROR_BYTES
        if not has_body or status in (204, 304):
            body, ended = b"", True
        elif "chunked" in headers.get("transfer-encoding", "").lower():
            body, ended = self._chunks(limit)
        elif (length := headers.get("content-length")) is not None:
            if not re.fullmatch("[0-9]{1,18}", length):
                raise Broken("sent a malformed Content-Length")
            body, ended = self._exactly(min(int(length), limit)), int(length) <= limit
        else:
            body, ended = self._until_closed(limit), False
        self.reusable = ended and not closes and "close" not in headers.get("connection", "").lower()
        return Reply(status, headers, body)

    def was_closed(self) -> bool:
        """Whether the server has ended an idle connection."""
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return bool(poll.poll(0))

    def interrupt(self) -> None:
        """Wake the thread that uses it."""
        with suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    def _shake_hands(self, tls: "ssl.SSLContext", host: str) -> Steps:
        import ssl

        self._not_yet = (ssl.SSLWantReadError, ssl.SSLWantWriteError)
        self._socket = secured = tls.wrap_socket(
            self._socket, server_hostname=host, do_handshake_on_connect=False
        )
        while True:
            try:
                return secured.do_handshake()
            except ssl.SSLCertVerificationError as error:
                raise Untrusted(error.verify_message) from error
            except self._not_yet as error:
                events = select.POLLIN if isinstance(error, ssl.SSLWantReadError) else select.POLLOUT
            yield Wait(secured.fileno(), events, CONNECT_TIMEOUT_S)

    def _set_timeout(self, timeout_s: float) -> None:
        if timeout_s == self._timeout_s:
            return
        self._timeout_s = timeout_s
        if self._not_yet:
            self._socket.settimeout(timeout_s)
            return
        # Python's own timeouts poll before every call, and defeat MSG_WAITALL. The kernel's do neither.
        self._socket.setblocking(True)
        interval = struct.pack("ll", int(timeout_s), int(timeout_s % 1 * 1e6))
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self._socket.setsockopt(socket.SOL_SOCKET, option, interval)

    def _has_begun(self) -> bool:
        if self._not_yet:
            self._socket.setblocking(False)
        try:
            if not self._reader.peek(1):
                raise ConnectionResetError
        except self._not_yet:
            return False
        finally:
            if self._not_yet:
                self._socket.settimeout(self._timeout_s)
        return True

    def _line(self) -> bytes:
        line = self._reader.readline(_BUFFER_BYTES)
        if not line.endswith(b"\n"):
            raise Broken("sent a line that is cut short or too long")
        return line

    def _headers(self) -> dict[str, str]:
        headers: dict[str, str] = {}
        for _ in range(_MOST_HEADERS):
            name, colon, value = self._line().decode("latin-1").partition(":")
            if not colon and not name.strip():
                return headers
            headers[name.lower()] = value.strip()
        raise Broken(f"sent more than {_MOST_HEADERS} headers")

    def _exactly(self, count: int) -> bytes:
        data = self._reader.read(count)
        if len(data) < count:
            raise Broken(f"closed the connection after {len(data)} of {count} bytes")
        return data

    def _chunks(self, limit: int) -> tuple[bytes, bool]:
        chunks: list[bytes] = []
        while start := _CHUNK.fullmatch(self._line()):
            if not (size := int(start[1], 16)):
                self._headers()
                return b"".join(chunks), True
            chunks.append(self._exactly(min(size, limit)))
            if (limit := limit - size) < 0:
                return b"".join(chunks), False
            if self._line().strip():
                break
        raise Broken("sent a malformed chunk")

    def _until_closed(self, limit: int) -> bytes:
        blocks = []
        while limit and (block := self._reader.read1(min(limit, _BUFFER_BYTES))):
            blocks.append(block)
            limit -= len(block)
        return b"".join(blocks)
