"""Fuzzes one of the gateway's HTTP parsers: python -m fuzz.gateway_http TARGET -max_total_time=60

The targets are http1, http2, hpack and grpc.
"""

import asyncio
import gzip
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import h11
import hpack
from h2.config import H2Configuration
from h2.connection import H2Connection

SECRET = "s3cr3t-value"
_REQUEST = [
    (":method", "POST"),
    (":scheme", "https"),
    (":authority", "a.test"),
    (":path", "/a?b"),
    ("cookie", "a"),
]


def _body(decoder, pieces):
    body, unread = b"", b""
    for piece in pieces:
        unread += piece
        while True:
            more, unread = decoder.decode(unread)
            body += more
            if decoder.starved or decoder.finished:
                break
    return body, decoder.finished, decoder.trailers, unread if decoder.finished else None


def _check_rewritten(head, body):
    """What a server would be sent is one request, with the same body, to our reader and to h11."""
    from gateway.http import screening, syntax1

    fields = screening.request_fields(head, scrubbed=False, ranges=True)
    if head.length is None:
        fields = [*fields, (b"transfer-encoding", b"Transfer-Encoding", b"chunked")]
    raw = syntax1.write_head(b"%s %s HTTP/1.1\r\nHost: a.test" % (head.method, head.target), fields)
    again = syntax1.parse_request(raw)
    assert (again.target, again.length, again.fields) == (head.target, head.length, fields)
    chunks = b"%x\r\n%s\r\n" % (len(body), body) * bool(body) + b"0\r\n\r\n"
    server, seen = h11.Connection(h11.SERVER, 1 << 20), b""
    server.receive_data(raw + (chunks if head.length is None else body))
    # h11 refuses some spellings that pass on purpose.
    with suppress(h11.RemoteProtocolError):
        server.next_event()
        while isinstance(event := server.next_event(), h11.Data):
            seen += event.data
        assert isinstance(event, h11.EndOfMessage) and seen == body and not server.trailing_data[0]


def check_http1(data):
    """Nothing but Malformed escapes, and a body does not depend on how its bytes arrived."""
    from gateway.http.messages import Malformed
    from gateway.http.syntax1 import HEAD_END, BodyDecoder, parse_request, parse_response, write_head

    if not (end := HEAD_END.search(data := data.lstrip(b"\r\n"))):
        return
    raw, rest = data[: end.end()], data[end.end() :]
    ways = [rest], [rest[at : at + 3] for at in range(0, len(rest), 3)]
    with suppress(Malformed):
        head = parse_request(raw)
        whole, cut = (_body(BodyDecoder.of_request(head), way) for way in ways)
        assert whole == cut
        if whole[1]:
            try:
                _check_rewritten(head, whole[0])
            except Malformed as error:
                raise AssertionError("the gateway refuses what it wrote") from error
    with suppress(Malformed):
        whole, cut = (_body(BodyDecoder.of_response(parse_response(raw, b"GET")), way) for way in ways)
        assert whole == cut
        head = parse_response(raw, b"GET")
        written = write_head(b"HTTP/1.1 %d %s" % (head.status, head.reason), head.fields)
        assert written.count(b"\r") == written.count(b"\n") == len(head.fields) + 2


class _Wire:
    """Stands for a connection on which the given pieces arrive."""

    unsent_bytes = 0

    def __init__(self, pieces):
        self._pieces = iter(pieces)

    async def read(self):
        await asyncio.sleep(0)
        return next(self._pieces, b"")

    def put(self, data):
        pass

    def abort(self):
        pass


async def _as_guest(pieces):
    from gateway.errors import Refused
    from gateway.http import syntax2
    from gateway.http.http2_guest import GuestConnection
    from gateway.http.messages import ResponseHead
    from gateway.rates import Reserve

    tasks = []

    async def answer(guest, pairs, ended):
        with suppress(Refused, OSError):
            head = syntax2.read_request(pairs, 4096, ended=ended)
            if (head.length or 0) < 100:
                _check_rewritten(head, bytes(head.length or 0))
            guest.respond(ResponseHead(200, b"", head.fields, None))
            while not guest.finished:
                guest.send(guest.take())
                await guest.drain()
                await guest.wait()
            guest.end(guest.trailers)
            await guest.drain()
        guest.close()

    def serve(guest, pairs):
        tasks.append(asyncio.create_task(answer(guest, pairs, guest.finished)))

    with suppress(syntax2.Violation):
        await GuestConnection(_Wire([syntax2.PREFACE, *pieces]), Reserve(1 << 20), 4096, serve).run()
    await asyncio.wait_for(asyncio.gather(*tasks), 20)


async def _as_server(pieces):
    from gateway.http.http2_server import ServerConnection
    from gateway.http.messages import RequestHead, ServerLost
    from gateway.rates import Reserve

    connection = ServerConnection(_Wire(pieces), None, Reserve(1 << 20), tls=True)

    async def ask(method, ends):
        server = connection.open()
        with suppress(ServerLost):
            server.request(RequestHead(method, b"/", b"a.test", [], None))
            if ends:
                server.end([])
            await server.drain()
            while (await server.response()).status < 200:
                pass
            while not server.finished:
                await server.wait()
                server.take()
            server.send(b"late")
            if not ends:
                await server.drain()
        server.close()

    asks = [asyncio.create_task(ask(*one)) for one in ((b"GET", True), (b"HEAD", True), (b"POST", False))]
    connection.start()
    await asyncio.wait_for(asyncio.gather(*asks, connection._reader), 20)


def check_http2(data):
    """Whatever either peer sends, each stream ends in a result or a named error, and none waits for ever."""
    pieces = [data[at : at + 40] for at in range(0, len(data), 40)]
    _LOOP.run_until_complete(_as_guest(pieces))
    _LOOP.run_until_complete(_as_server(pieces))


def check_hpack(data):
    """Our decoder agrees with the library's, which reads back what our encoder writes."""
    from gateway.http.header_blocks import PlainDecoder, PlainEncoder

    ours, theirs = PlainDecoder(), hpack.Decoder()
    for block in data.split(b"|"):
        try:
            pairs = ours.decode(block)
        except hpack.HPACKError:
            return
        assert pairs == theirs.decode(block, raw=True)
        assert pairs == hpack.Decoder().decode(PlainEncoder().encode(pairs), raw=True)


def check_grpc(data):
    """No message holds the secret, and the result does not depend on how the bytes arrived."""
    from gateway.errors import Unreachable
    from gateway.http.grpc import MessageScrubber
    from gateway.secrets.scrub import Scrubber

    results = set()
    for size in (len(data) + 1, 3):
        scrubber = MessageScrubber(Scrubber(frozenset([SECRET])), b"gzip")
        try:
            out = b"".join(
                part for at in range(0, len(data), size) for part in scrubber.feed(data[at : at + size])
            )
            scrubber.finish()
        except Unreachable:
            results.add(None)
        else:
            assert SECRET.encode() not in out
            results.add(out)
    assert len(results) == 1


def _http2_seeds():
    client, server = (H2Connection(H2Configuration(side)) for side in (True, False))
    client.initiate_connection()
    server.initiate_connection()
    client.send_headers(1, [*_REQUEST, ("content-length", "2")])
    client.send_data(1, b"hi", pad_length=3)
    client.send_headers(1, [("sum", "1")], end_stream=True)
    client.send_headers(3, _REQUEST, end_stream=True, priority_weight=3)
    client.send_headers(5, _REQUEST)
    client.ping(bytes(8))
    sent = client.data_to_send()
    server.receive_data(sent)
    server.send_headers(1, [(":status", "103")])
    for stream in (1, 3, 5):
        server.send_headers(stream, [(":status", "200"), ("content-length", "2")], end_stream=stream == 3)
    server.send_data(1, b"hi")
    server.send_headers(1, [("sum", "1")], end_stream=True)
    for peer in (client, server):
        peer.increment_flow_control_window(5, 5)
        peer.reset_stream(5)
        peer.close_connection()
    return [sent[24:] + client.data_to_send(), server.data_to_send()]


_LOOP = asyncio.new_event_loop()
_CHUNKS = b"Transfer-Encoding: chunked\r\n\r\n2;a=b\r\nhi\r\n0\r\nSum: 1\r\n\r\nmore"
_ZIPPED = gzip.compress(SECRET.encode(), mtime=0)
_ENCODER = hpack.Encoder()
TARGETS = {
    "http1": (
        check_http1,
        [
            b"POST http://a.test/a?b HTTP/1.1\r\nHost: a.test\r\nX: 1\r\n 2\r\nConnection: x\r\n" + _CHUNKS,
            b"PUT / HTTP/1.0\nHost: a\nTE: trailers\nUpgrade: websocket\nContent-Length: 2\n\nhi",
            b"HTTP/1.1 200 OK\r\nContent-Length: 2, 2\r\nConnection: close\r\n" + _CHUNKS,
        ],
    ),
    "http2": (check_http2, _http2_seeds()),
    "hpack": (
        check_hpack,
        [b"|".join([b"\x3f\x30", _ENCODER.encode(_REQUEST), _ENCODER.encode(_REQUEST, huffman=False)])],
    ),
    "grpc": (check_grpc, [b"\0\0\0\0\x0c" + SECRET.encode() + b"\1" + len(_ZIPPED).to_bytes(4) + _ZIPPED]),
}


def main():
    import atheris

    with atheris.instrument_imports(include=["gateway"]):
        import gateway.http.serving  # noqa: F401

    check, seeds = TARGETS[sys.argv.pop(1)]
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([*sys.argv, corpus], check)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
