"""Decoders behind the checksum, on bytes that a hostile bucket could hold."""

import random
import re
import tracemalloc

import pytest
import pyzstd

from fuzz.stored import check, seeds
from snapstore.formats.envelope import Sealer
from snapstore.formats.frames import FrameCodec
from snapstore.formats.hint import decode_hint
from snapstore.kernel import frames
from tests.support.images import page, pages

ODD_VALUES = [b"null", b"-1", b"1e999", b"9" * 30, b'""', b"[]", b"{}", b"true", b"[[1]]", b"[" * 3000]


def test_mutated_bodies_decode_or_are_called_damaged(directory):
    store, rng = directory.node(), random.Random(1)
    for content in (page(1), pages(20), pages(3)):
        directory.save(store, "main", content, labels={"k": "v"})
    store.rollback("main", "main~1")
    store.delete("main~1")
    store.gc()
    with store.open(store.pin("main")) as snapshot:
        snapshot.save_working_set({"mem": [1, 2, 9]})
    outcomes = set()
    for seed in seeds(directory.location):
        assert check(seed)
        for value in re.finditer(rb'"[^"]*"|\d+|null', seed[1:]):
            outcomes |= {
                check(seed[: value.start() + 1] + odd + seed[value.end() + 1 :]) for odd in ODD_VALUES
            }
        for _ in range(200):
            at = rng.randrange(1, len(seed))
            outcomes.add(check(seed[:at] + rng.randbytes(rng.randrange(3)) + seed[at + rng.randrange(3) :]))
    assert outcomes == {True, False}


@pytest.fixture(params=["the host's libraries", "Python's packages"])
def each_decoder(request):
    if not frames.use_host_libraries(request.param.startswith("the host")):
        pytest.skip("needs libzstd.so.1 and libxxhash.so.0")
    yield
    frames.use_host_libraries()


@pytest.mark.parametrize("secret", [None, b"k" * 32], ids=["plain", "encrypted"])
def test_each_decoder_restores_and_takes_only_one_whole_frame(each_decoder, directory, secret):
    content = pages(300) + pages(300)[5 * 4096 :]
    directory.save(directory.node(), "main", content)
    assert directory.restored("main") == content
    frame, codec = pyzstd.compress(pages(2)), FrameCodec(Sealer(secret), "data")
    stored = codec.close(7, frame)
    assert codec.open(7, stored, 2) == pages(2)
    assert codec.open(8, stored, 2) is None
    assert FrameCodec(Sealer(secret), "other").open(7, stored, 2) is None
    for at in (0, len(stored) // 2, len(stored) - 1):
        assert codec.open(7, stored[:at] + bytes([stored[at] ^ 1]) + stored[at + 1 :], 2) is None
    for compressed, count in (
        (frame, 1),
        (frame, 3),
        (frame[:-1], 2),
        (frame + b"x", 2),
        (2 * frame, 4),
        (b"", 1),
    ):
        assert codec.open(0, codec.close(0, compressed), count) is None


def test_no_stored_length_makes_a_decoder_allocate_without_bound(each_decoder):
    bomb = pyzstd.compress(bytes(64 << 20))
    tracemalloc.start()
    try:
        codec = FrameCodec(Sealer(), "data")
        assert codec.open(0, codec.close(0, bomb), 16) is None
        with pytest.raises(ValueError, match="too many"):
            decode_hint(b'{"mem":1}\n' + bytes(4) + b"\xff\xff\xff\x0f")
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
