"""Decoders behind the checksum, on bytes that a hostile bucket could hold."""

import random
import re
import tracemalloc

import pytest
import pyzstd

from fuzz.stored import check, seeds
from snapstore import Damaged
from snapstore.formats.envelope import Sealer
from snapstore.formats.frames import FrameCodec
from snapstore.formats.hint import decode_hint
from snapstore.kernel import zstd
from snapstore.kernel.locations import FIRST_STORED, words
from snapstore.kernel.packs import Slots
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


@pytest.fixture(params=["libzstd", "pyzstd"])
def each_decoder(request, monkeypatch):
    if request.param == "pyzstd":
        monkeypatch.setattr(zstd, "IN_C", False)
    elif not zstd.IN_C:
        pytest.skip("needs libzstd.so.1")


def test_each_decoder_restores_and_takes_only_one_whole_frame(each_decoder, directory):
    content = pages(300) + pages(300)[5 * 4096 :]
    directory.save(directory.node(), "main", content)
    assert directory.restored("main") == content
    frame, codec = pyzstd.compress(pages(2)), FrameCodec(Sealer(), "data")
    assert codec.decode(0, frame, 2) == pages(2)
    for stored, count in (
        (frame, 1),
        (frame, 3),
        (frame[:-1], 2),
        (frame + b"x", 2),
        (2 * frame, 4),
        (b"", 1),
    ):
        with pytest.raises(Damaged):
            codec.decode(0, stored, count)
        with pytest.raises(ValueError):
            slots = Slots((1 << count) - 1, bytes([count]), bytes(16 * count))
            slots.unpack([stored], words([1]), words([FIRST_STORED]), words([0]), bytearray(4096))


def test_no_stored_length_makes_a_decoder_allocate_without_bound(each_decoder):
    bomb = pyzstd.compress(bytes(64 << 20))
    tracemalloc.start()
    try:
        with pytest.raises(Damaged):
            FrameCodec(Sealer(), "data").decode(0, bomb, 16)
        with pytest.raises(ValueError, match="too many"):
            decode_hint(b'{"mem":1}\n' + bytes(4) + b"\xff\xff\xff\x0f")
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
