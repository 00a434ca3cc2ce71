"""The per-page kernels, on 4 MiB each: `pytest benchmarks/test_kernels.py --benchmark-enable`."""

import pytest
from blake3 import blake3

from benchmarks.synthetic import Pages
from snapstore.formats.envelope import Sealer
from snapstore.formats.frames import STORE_LEVEL, FrameCodec, seal_frames
from snapstore.kernel import PAGE, hash_pages, paths
from snapstore.limits import FRAME_PAGES, ID_BYTES

KEY = bytes(range(32))
DATA = bytes(Pages(0).take(1024))
FRAMES = [DATA[at : at + FRAME_PAGES * PAGE] for at in range(0, len(DATA), FRAME_PAGES * PAGE)]
CODECS = {"xxhash": FrameCodec(Sealer(), "data/x"), "aes-gcm": FrameCodec(Sealer(KEY), "data/x")}


@pytest.mark.benchmark(group="hash")
@pytest.mark.parametrize("path", paths())
def test_hash_pages(benchmark, path):
    ids = benchmark(hash_pages, KEY, DATA, path)
    assert ids[-ID_BYTES:] == blake3(DATA[-PAGE:], key=KEY).digest(ID_BYTES)


@pytest.mark.benchmark(group="hash")
def test_blake3_streaming(benchmark):
    assert benchmark(lambda: blake3(DATA, key=KEY).digest()) != blake3(DATA).digest()


@pytest.mark.benchmark(group="hash")
def test_blake3_called_once_a_page(benchmark):
    view = memoryview(DATA)
    ids = benchmark(
        lambda: [blake3(view[at : at + PAGE], key=KEY).digest(ID_BYTES) for at in range(0, len(DATA), PAGE)]
    )
    assert b"".join(ids) == hash_pages(KEY, DATA)


@pytest.mark.benchmark(group="hash")
def test_find_zero_pages(benchmark):
    assert not any(benchmark(hash_pages, KEY, bytearray(len(DATA))))


@pytest.mark.benchmark(group="frames")
@pytest.mark.parametrize("check", CODECS)
def test_encode_frames(benchmark, check):
    codec = CODECS[check]
    stored = benchmark(lambda: seal_frames(codec, 0, memoryview(DATA), STORE_LEVEL))
    assert codec.decode(0, codec.check(0, stored[0]), FRAME_PAGES) == FRAMES[0]


@pytest.mark.benchmark(group="frames")
@pytest.mark.parametrize("check", CODECS)
def test_decode_frames(benchmark, check):
    codec = CODECS[check]
    stored = seal_frames(codec, 0, memoryview(DATA), STORE_LEVEL)
    assert (
        benchmark(lambda: [codec.decode(n, codec.check(n, f), FRAME_PAGES) for n, f in enumerate(stored)])
        == FRAMES
    )
