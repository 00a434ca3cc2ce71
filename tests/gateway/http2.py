"""A blocking HTTP/2 client, and a server that records each request, both on h2."""

import socketserver
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

import h2.events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.exceptions import ProtocolError
from hyperframe.frame import GoAwayFrame

from tests.gateway.site import Seen

ORIGIN_FRAME = b"\0\0\x12\x0c\0\0\0\0\0\0\x10https://api.test"


@dataclass
class Message:
    headers: dict = field(default_factory=dict)
    body: bytearray = field(default_factory=bytearray)
    trailers: dict = field(default_factory=dict)
    ended: bool = False
    reset: int | None = None

    @property
    def status(self):
        return int(self.headers[":status"])


class Peer:
    def __init__(self, connection, client=True):
        self.socket = connection
        self.messages = defaultdict(Message)
        self.opens_windows = True
        checks = {"validate_outbound_headers": False, "normalize_outbound_headers": False}
        self.h2 = H2Connection(H2Configuration(client, "latin-1", **checks))
        self.h2.initiate_connection()
        self.flush()

    def flush(self):
        self.socket.sendall(self.h2.data_to_send())

    def step(self):
        if not (data := self.socket.recv(65536)):
            raise ConnectionResetError
        for event in self.h2.receive_data(data):
            match event:
                case h2.events.RequestReceived() | h2.events.ResponseReceived():
                    self.messages[event.stream_id].headers = dict(event.headers)
                case h2.events.TrailersReceived():
                    self.messages[event.stream_id].trailers = dict(event.headers)
                case h2.events.DataReceived():
                    self.messages[event.stream_id].body += event.data
                    if self.opens_windows:
                        self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
                case h2.events.StreamEnded():
                    self.messages[event.stream_id].ended = True
                case h2.events.StreamReset():
                    self.messages[event.stream_id].reset = event.error_code
        with suppress(OSError):
            self.flush()

    def until(self, done):
        self.flush()
        while not done():
            self.step()

    def send_body(self, stream, body, end=True):
        for at in range(0, len(body), 8192):
            self.until(lambda: self.h2.local_flow_control_window(stream) >= 8192)
            self.h2.send_data(stream, body[at : at + 8192])
        if end:
            self.h2.end_stream(stream)
        self.flush()


class Client(Peer):
    def __init__(self, connection, host):
        super().__init__(connection)
        self.host = host

    def begin(self, path="/", method="GET", headers=(), end=True, host=None):
        stream = self.h2.get_next_available_stream_id()
        pseudo = {":method": method, ":scheme": "https", ":authority": host or self.host, ":path": path}
        self.h2.send_headers(stream, [*pseudo.items(), *headers], end_stream=end)
        return stream

    def reply(self, stream):
        message = self.messages[stream]
        self.until(lambda: message.ended or message.reset is not None)
        return message

    def ask(self, *arguments, body=None, **more):
        stream = self.begin(*arguments, end=body is None, **more)
        if body is not None:
            self.send_body(stream, body)
        return self.reply(stream)


class Site(socketserver.BaseRequestHandler):
    def handle(self):
        peer, self.world = Peer(self.request, client=False), self.server.world
        with suppress(ProtocolError):
            while True:
                peer.until(lambda: any(message.ended for message in peer.messages.values()))
                stream = next(number for number, message in peer.messages.items() if message.ended)
                self._answer(peer, stream, peer.messages.pop(stream))

    def _answer(self, peer, stream, request):
        headers = request.headers | {"trailers": request.trailers}
        path, token = headers[":path"], headers.get("authorization", "none")
        self.world.requests.append(
            Seen(headers[":authority"], headers[":method"], path, headers, request.body)
        )
        if path == "/reset":
            peer.h2.reset_stream(stream, 13)
            return
        if path == "/unprocessed" and len(self.world.requests) == 1:
            self.request.sendall(GoAwayFrame(last_stream_id=0).serialize())
            return
        self.request.sendall(ORIGIN_FRAME)
        peer.h2.send_headers(stream, [(":status", "200"), ("x-echo", token)])
        if path == "/goodbye":
            peer.flush()
            self.request.sendall(GoAwayFrame(last_stream_id=stream).serialize())
        if path == "/zeros":
            for _ in range(48):
                peer.send_body(stream, bytes(65536), end=False)
                self.world.progress += 65536
        for piece in (f"[{token[:12]}", f"{token[12:]}]"):
            peer.send_body(stream, piece.encode(), end=False)
        peer.send_body(stream, bytes(request.body), end=False)
        peer.h2.send_headers(stream, [("x-trailer", token)], end_stream=True)
