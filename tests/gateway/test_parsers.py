"""The pure parsers and scrubbers, fed whole, in pieces and damaged."""

import gzip
import random
import ssl

import pytest
from websockets.frames import Frame, Opcode
from websockets.protocol import Protocol as WebSocket
from websockets.protocol import Side

from fuzz.client_hello import check, real_hello
from fuzz.gateway_http import TARGETS
from gateway.errors import Unreachable
from gateway.http.websocket import FrameScrubber
from gateway.secrets.scrub import Inflater, Scrubber
from gateway.sniffing import Protocol, Sniffed, classify
from gateway.tls.client_hello import ClientHello, MalformedHello, parse_client_hello

SECRET = "s3cr3t value-ü"


def records(message, size):
    pieces = [message[at : at + size] for at in range(0, len(message), size)]
    return b"".join(b"\x16\x03\x01" + len(piece).to_bytes(2) + piece for piece in pieces)


def vector(data, width=2):
    return len(data).to_bytes(width) + data


def hello_with(*name_lists):
    extensions = b"".join(
        b"\0\0" + vector(vector(b"".join(b"\0" + vector(name) for name in names))) for names in name_lists
    )
    return records(b"\x01" + vector(bytes(35) + vector(b"\x13\x01") + b"\1\0" + vector(extensions), 3), 9999)


def pieces(data, rng, most=9):
    at = 0
    while at < len(data):
        yield data[at : (at := at + rng.randint(1, most))]


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
@pytest.mark.parametrize("name", ["example.test", None])
def test_a_real_hello_whole_split_and_cut(name, version):
    hello = real_hello(name, version)
    for data in (hello, records(hello[5:], 50)):
        assert parse_client_hello(data) == parse_client_hello(data + b"more") == ClientHello(name)
        assert all(parse_client_hello(data[:cut]) is None for cut in range(len(data)))


@pytest.mark.parametrize(
    "data",
    [
        hello_with([b"a.test"], [b"b.test"]),
        hello_with([b"a.test", b"b.test"]),
        hello_with([b"a.test\0.b.test"]),
        hello_with([b""]),
        records(hello_with([b"a" * 200])[5:], 1),
        b"\x16\x03\x01\xff\xff",
        b"\x16\x03\x01\0\0",
        b"\x17",
    ],
)
def test_ambiguous_and_endless_hellos_are_malformed(data):
    assert parse_client_hello(hello_with([b"a.test"])) == ClientHello("a.test")
    with pytest.raises(MalformedHello):
        parse_client_hello(data)


def test_the_fuzz_targets_checks_hold_on_seeded_damage():
    rng = random.Random(1)
    hello = hello_with([b"example.test"])
    for _ in range(5000):
        data = bytearray(hello)
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.randrange(256)
        check(bytes(data))


@pytest.mark.parametrize(
    ("data", "sniffed"),
    [
        (b"GE", None),
        (b"GET / HTTP/1.1\r\nHost: a.te", None),
        (b"GET / HTTP/1.1\r\nhOsT:  A.test.:80\r\n", Sniffed(Protocol.HTTP, "a.test")),
        (b"GET / HTTP/1.1\r\n\r\nHost: a.test\r\n", Sniffed(Protocol.HTTP)),
        (b"SSH-2.0-OpenSSH", Sniffed(Protocol.OTHER)),
        (b"GET key\r\n", Sniffed(Protocol.OTHER)),
        (hello_with([b"A.Test."]), Sniffed(Protocol.TLS, "a.test")),
        (hello_with([b"0x7f.1"]), Sniffed(Protocol.TLS)),
    ],
)
def test_openings(data, sniffed):
    assert classify(data) == sniffed


def test_a_value_is_masked_wherever_the_stream_is_cut():
    rng = random.Random(2)
    raw = SECRET.encode()
    for _ in range(300):
        text = b"".join(rng.choice([raw, raw[:-1], raw[1:], b"\n", b"x", b" "]) for _ in range(12))
        scrubber = Scrubber(frozenset([SECRET]))
        out = b"".join(map(scrubber.feed, pieces(text, rng))) + scrubber.finish()
        assert out == text.replace(raw, b"*" * len(raw))


def test_what_is_held_back_does_not_tell_a_right_guess_from_a_wrong_one():
    right, wrong = (Scrubber(frozenset([SECRET])).feed(b"line\n" + guess) for guess in (b"s3c", b"s3x"))
    assert right == wrong == b"line\n"


def test_a_compression_bomb_is_decoded_in_bounded_pieces():
    inflater = Inflater(b"gzip")
    sizes = [len(piece) for piece in inflater.feed(gzip.compress(bytes(8 << 20)))]
    inflater.finish()
    assert sum(sizes) == 8 << 20 and max(sizes) <= 65536
    cut = Inflater(b"gzip")
    list(cut.feed(gzip.compress(b"text")[:-4]))
    with pytest.raises(Unreachable, match="cut short"):
        cut.finish()


def test_websocket_frames_are_masked_wherever_they_are_cut():
    raw = SECRET.encode()
    frames = [
        Frame(Opcode.TEXT, raw[:4], fin=False),
        Frame(Opcode.PING, raw),
        Frame(Opcode.CONT, b"", fin=False),
        Frame(Opcode.CONT, raw[4:] + b"!"),
        Frame(Opcode.BINARY, bytes(70000) + raw),
    ]
    wire = b"".join(frame.serialize(mask=False) for frame in frames)
    for seed, most in enumerate([3, 200, 10**6]):
        scrubber, client = FrameScrubber(Scrubber(frozenset([SECRET]))), WebSocket(Side.CLIENT)
        client.receive_data(b"".join(map(scrubber.feed, pieces(wire, random.Random(seed), most))))
        got = client.events_received()
        stars = b"*" * len(raw)
        assert [bytes(frame.data) for frame in got if frame.opcode is Opcode.PING] == [stars]
        data = [bytes(frame.data) + b"|" * frame.fin for frame in got if frame.opcode is not Opcode.PING]
        assert b"".join(data) == stars + b"!|" + bytes(70000) + stars + b"|"
    with pytest.raises(Unreachable):
        FrameScrubber(Scrubber(frozenset([SECRET]))).feed(Frame(Opcode.TEXT, raw).serialize(mask=True))


@pytest.mark.parametrize("line", [b"GET /", b"OPTIONS *", b"GET http://a.test/b"])
def test_a_request_is_http_wherever_it_is_cut(line):
    head = line + b" HTTP/1.1\r\nHost: a.test\r\n"
    assert [classify(head[:end]) for end in range(1, len(head))] == [None] * (len(head) - 1)
    assert classify(head) == Sniffed(Protocol.HTTP, "a.test")


@pytest.mark.parametrize("target", TARGETS)
def test_the_http_fuzz_targets_checks_hold_on_seeded_damage(target):
    rng, (check, seeds) = random.Random(4), TARGETS[target]
    for number in range(100):
        data = bytearray(rng.choice(seeds))
        for _ in range(number % 4):
            data[rng.randrange(len(data))] = rng.choice([rng.randrange(256), rng.randrange(10), *b"\r\n :"])
        check(bytes(data))


def test_a_hello_tells_whether_it_offers_x25519():
    for group in ("X25519", "prime256v1"):
        context, sent = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO()
        if group != "X25519":  # That is among the defaults, and Debian 12's Python cannot choose it.
            context.set_ecdh_curve(group)
        with pytest.raises(ssl.SSLWantReadError):
            context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname="a.test").do_handshake()
        assert classify(sent.read()).offers_x25519 == (group == "X25519")
