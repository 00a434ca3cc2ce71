"""The host's account of one session with an agent. It checks every frame, and does no I/O itself."""

import asyncio
import secrets
import weakref
from typing import Protocol

from lifecycle.agent import frames
from lifecycle.agent.frames import FrameError, Message
from lifecycle.machine.channel.errors import ChannelError, GuestError
from lifecycle.machine.channel.stream import Stream

MAX_STREAMS = 256
# Senders of data wait while this much is unacknowledged or unwritten.
_ROOM_BYTES = 1 << 20
# Small frames wait for nothing, so an agent that never reads or acknowledges is cut off here.
_MAX_BACKLOG_BYTES = 4 << 20
# What an earlier session can have left on its way out of a serial port.
_MAX_STALE_BYTES = 64 << 20


class Wire(Protocol):
    def write(self, data: bytes) -> None: ...

    def get_write_buffer_size(self) -> int: ...


class AgentRestarted(FrameError):
    """The agent no longer knows this session."""


class Session:
    def __init__(self) -> None:
        self._name = secrets.token_hex(16)
        self._ledger = frames.Ledger()
        self._streams: dict[int, Stream] = {}
        # A closed stream holds its data until it is read, so it keeps its place in the limit too.
        self._unread: weakref.WeakSet[Stream] = weakref.WeakSet()
        self._last_id = 0
        self._room = asyncio.Event()
        self._wire: Wire | None = None
        self._finder: frames.Finder | None = None
        self._parser = frames.Parser(frames.CHUNK_BYTES)
        self._stale_bytes = 0
        self._established = False
        self.welcomed = False
        self.error: ChannelError | None = None

    @property
    def open_streams(self) -> int:
        return len(self._streams)

    def greet(self, wire: Wire) -> None:
        """Begin on a new connection."""
        nonce = secrets.token_hex(16)
        self._wire, self.welcomed, self._stale_bytes = wire, False, 0
        self._finder, self._parser = frames.Finder(nonce.encode()), frames.Parser(frames.CHUNK_BYTES)
        hello = {
            "version": frames.VERSION,
            "session": self._name,
            "nonce": nonce,
            "received": self._ledger.received,
        }
        wire.write(frames.MARKER + frames.encode(frames.HELLO, 0, frames.dump(hello)))

    def disconnect(self) -> None:
        self._wire, self.welcomed = None, False

    def fail(self, error: ChannelError) -> None:
        self.error = self.error or error
        self.disconnect()
        for stream in self._streams.values():
            stream.finish(self.error)
        self._streams.clear()
        self._ledger = frames.Ledger()
        self._room.set()

    def feed(self, data: bytes) -> None:
        """Take bytes from the agent. After a FrameError the session must be failed."""
        if self._finder is not None:
            rest = self._finder.feed(data)
            if rest is None:
                self._stale_bytes += len(data)
                if self._stale_bytes > _MAX_STALE_BYTES:
                    raise FrameError("endless data in place of a greeting")
                return
            self._finder, data = None, rest
        for kind, stream_id, payload in self._parser.feed(data):
            if not self.welcomed:
                self._take_welcome(kind, payload)
            elif kind == frames.RESET:
                raise AgentRestarted("it lost its place")
            elif kind == frames.ACK:
                count = frames.load_count(payload)
                if count == self._ledger.acknowledged:
                    raise FrameError("an acknowledgement of nothing")
                self._ledger.release(count)
                self.wake_senders()
            else:
                self._take(kind, stream_id, payload)
        if max(self._ledger.kept_bytes, self._unwritten_bytes) > _MAX_BACKLOG_BYTES:
            raise FrameError("it does not read or acknowledge what it is sent")

    async def open(self, request: Message, *, limited: bool = True) -> Stream:
        """The service's own requests are not `limited`, so that users' streams cannot crowd them out."""
        payload = frames.dump(request)
        if len(payload) > frames.MAX_REQUEST_BYTES:
            raise GuestError("invalid_argument", f"a request may take {frames.MAX_REQUEST_BYTES} bytes")
        self._check_limit(limited)
        await self.wait_for_room()
        self._check_limit(limited)
        self._last_id += 1
        stream = self._streams[self._last_id] = Stream(self, self._last_id)
        self.post(frames.OPEN, self._last_id, payload)
        return stream

    def post(self, kind: int, stream_id: int, payload: bytes = b"") -> None:
        frame = frames.encode(kind, stream_id, payload)
        self._ledger.keep(frame)
        if self.welcomed and self._wire is not None:
            self._wire.write(frame)

    async def wait_for_room(self) -> None:
        while self.error is None and max(self._ledger.kept_bytes, self._unwritten_bytes) > _ROOM_BYTES:
            self._room.clear()
            await self._room.wait()

    def wake_senders(self) -> None:
        self._room.set()

    @property
    def _unwritten_bytes(self) -> int:
        return self._wire.get_write_buffer_size() if self._wire is not None else 0

    def _check_limit(self, limited: bool) -> None:
        if self.error is not None:
            raise self.error
        held = len(self._streams) + sum(not stream.abandoned for stream in self._unread)
        if held >= (MAX_STREAMS if limited else MAX_STREAMS + 16):
            raise GuestError("resource_exhausted", f"a sandbox may have {MAX_STREAMS} requests open at once")

    def _take_welcome(self, kind: int, payload: bytes) -> None:
        if kind != frames.WELCOME or self._wire is None:
            raise FrameError("its greeting is missing")
        welcome = frames.load(payload)
        version, received = welcome.get("version"), welcome.get("received")
        if version != frames.VERSION:
            raise FrameError(f"it speaks version {version!s:.20}, and this host speaks {frames.VERSION}")
        if self._established and welcome.get("resumed") is not True:
            raise AgentRestarted("it has restarted")
        if type(received) is not int:
            raise FrameError("its greeting lacks a count")
        self._ledger.release(received)
        self._established = self.welcomed = True
        self._wire.write(b"".join(self._ledger.kept))
        self.wake_senders()

    def _take(self, kind: int, stream_id: int, payload: bytes) -> None:
        stream = self._streams.get(stream_id)
        if stream is None:
            raise FrameError(f"a frame for stream {stream_id}, which is not open")
        stream.deliver(kind, payload)
        if stream.closed:
            del self._streams[stream_id]
            if not stream.abandoned:
                self._unread.add(stream)
        if (ack := self._ledger.receive(payload)) and self._wire is not None:
            self._wire.write(ack)
