import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fuzz.agent_frames import check
from lifecycle.agent import frames

seeded = settings(derandomize=True, deadline=None, database=None)
some_frames = st.lists(
    st.tuples(st.integers(frames.HELLO, frames.CLOSE), st.integers(0, 2**32 - 1), st.binary(max_size=60)),
    max_size=8,
)


def test_the_wire_format_is_pinned():
    """Stored snapshots hold agents that speak it."""
    assert frames.encode(frames.DATA, 258, b"hi").hex() == "06020100000200000068690a"
    assert frames.MARKER.hex() == "f5a7c1e98db3d6829ef8c4ab91ddb7ec"
    assert (frames.VERSION, frames.WINDOW_BYTES, frames.cost(b"")) == (1, 131072, 256)


@seeded
@given(some_frames, st.integers(1, 40))
def test_frames_survive_any_split(sent, step):
    wire = b"".join(frames.encode(*frame) for frame in sent)
    parser = frames.Parser(60)
    assert [f for at in range(0, len(wire), step) for f in parser.feed(wire[at : at + step])] == sent
    assert parser.held_bytes == 0


@pytest.mark.parametrize(
    ("wire", "complaint"),
    [
        (frames.encode(99, 1), "unknown kind 99"),
        (b"\x06\x01\0\0\0\xff\xff\xff\xff", "4294967295 bytes long"),
        (frames.encode(frames.DATA, 1, b"ab")[:-1] + b"c", "does not end"),
    ],
)
def test_bad_frames_are_refused_at_once(wire, complaint):
    with pytest.raises(frames.FrameError, match=complaint):
        frames.Parser(frames.CHUNK_BYTES).feed(wire)


@pytest.mark.parametrize(
    "payload", [b"", b"[]", b"\xff", b"[" * 60000, b'{"a":' + b"9" * 60000 + b"}"], ids=len
)
def test_bad_json_is_a_frame_error(payload):
    with pytest.raises(frames.FrameError):
        frames.load(payload)


@pytest.mark.parametrize(
    "offset", [0, 1, frames.CHUNK_BYTES - 16, frames.CHUNK_BYTES - 8, frames.CHUNK_BYTES]
)
def test_data_never_puts_the_marker_on_the_wire(offset):
    data = bytes(offset) + frames.MARKER * 3 + b"end"
    pieces = list(frames.chunks(data))
    assert b"".join(pieces) == data
    assert frames.MARKER not in b"".join(frames.encode(frames.DATA, 1, piece) for piece in pieces)


def test_a_marker_is_found_across_reads():
    finder = frames.Finder(frames.MARKER)
    found = [finder.feed(bytes([byte])) for byte in b"junk" + frames.MARKER + b"x"]
    assert found == [None] * 19 + [b"", None]


def test_the_fuzz_target_holds_on_mutated_conversations():
    rng = random.Random(5)
    conversation = b"".join(
        [
            frames.encode(frames.WELCOME, 0, b'{"version":1,"resumed":false,"received":0}'),
            frames.encode(frames.NOTE, 1, b'{"pid":7}'),
            frames.encode(frames.DATA, 1, b"output"),
            frames.encode(frames.ACK, 0, frames.COUNT.pack(1)),
            frames.encode(frames.CREDIT, 2, frames.COUNT.pack(256)),
            frames.encode(frames.CLOSE, 1, b'{"code":"not_found","message":"no"}'),
        ]
    )
    assert check(b"\x07" + conversation)
    verdicts = set()
    for _ in range(1500):
        mutated = bytearray(conversation)
        mutated[rng.randrange(len(mutated))] = rng.randrange(256)
        verdicts.add(check(rng.randbytes(1) + mutated))
    assert verdicts == {True, False}
