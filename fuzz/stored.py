"""Fuzz the decoders of stored objects, behind their checksums: `python -m fuzz.stored CORPUS_DIR`.

The first byte picks the decoder. Whatever decodes is then used as the engine would use it.
"""

import sys
import zlib
from contextlib import suppress
from functools import partial

from snapstore.backends.objects import decoded
from snapstore.errors import Damaged
from snapstore.formats.branch import Branch
from snapstore.formats.bundle import BundleIndex
from snapstore.formats.collection import Catalogue, Marker, State, decode_pin
from snapstore.formats.config import Config
from snapstore.formats.envelope import Sealer
from snapstore.formats.frames import FrameCodec
from snapstore.formats.hint import decode_hint
from snapstore.formats.ledger import SUFFIX, Ledger
from snapstore.formats.names import is_joined, unquote
from snapstore.formats.snapshot import Manifest, decode_snapshot
from snapstore.formats.table import Table, sealed_table
from snapstore.kernel.buffers import filled
from snapstore.kernel.locations import count_up, set_bits
from snapstore.kernel.packs import PackNumbers
from snapstore.kernel.reader import Data, Fetched
from snapstore.local.spool import Staged

ID = "1" * 32


def snapshot(body):
    found = decode_snapshot(ID, body)
    if not isinstance(found, Manifest):
        return found.encode_stub(bytes(8))
    for image in found.images.values():
        PackNumbers().decode(image.root, 32)
    return found.encode()


def table(body):
    found = Table(ID, body)
    frames, _ = found.slots.plan(set_bits(found.live))
    assert len(frames) == len(found.frame_pages) == len(found.offsets) - 1


def runs(body):
    numbers = PackNumbers()
    locations = numbers.decode(body[1:], body[0], allow_unchanged=True)
    assert numbers.decode(numbers.encode(locations), body[0], allow_unchanged=True) == locations


def frame(body):
    codec = FrameCodec(Sealer(), "data")
    if codec.open(0, codec.close(0, body), 1) is None:
        raise ValueError("it is no frame")


def bundle(body):
    index = BundleIndex(PackNumbers(), 100, body)
    data = Data(FrameCodec(Sealer(), "data").seal, None, index.slots, index.offsets)
    slots = count_up(0, len(index.originals))
    data.read(slots, filled(len(slots)), bytearray(4096), False, Fetched(100, body))
    assert len(slots) == len(index.originals)


DECODERS = {
    "snapshots": snapshot,
    "packs": table,
    "branches": lambda body: Branch.decode(body).encode(),
    "collector": lambda body: State.decode(body).encode(b""),
    "catalogues": partial(Catalogue.decode, 0),
    "ledger": lambda body: Ledger.decode(zlib.compress(body)).encode(),
    "config": Config.decode,
    "hints": decode_hint,
    "pins": decode_pin,
    "pending": Marker.decode,
    "entry": Staged.decode,
    "runs": runs,
    "frame": frame,
    "bundles": bundle,
    "envelope": partial(Sealer().open, "name"),
    "name": lambda body: unquote(body.decode()),
}


def check(data):
    """Return whether the input decoded. Only `Damaged` may be raised inside."""
    with suppress(Damaged):
        decode = list(DECODERS.values())[data[0] % len(DECODERS)] if data else bytes
        decoded("input", decode, data[1:])
        return True
    return False


def seeds(store):
    """Yield an input for each object of a plain directory store."""
    for path in sorted(path for path in store.rglob("*") if path.is_file()):
        name = str(path.relative_to(store))
        if (kind := name.split("/")[0]) in DECODERS and kind != "bundles":
            stored = path.read_bytes()
            joined = kind == "packs" and is_joined(name)
            body = Sealer().open(name, sealed_table(Sealer(), stored) if joined else stored)
            if name.endswith(SUFFIX):
                kind, body = "ledger", zlib.decompress(body)
            yield bytes([list(DECODERS).index(kind)]) + body
            for named in decode_hint(body).bundles if kind == "hints" else ():
                index = Sealer().open(named.name, (store / named.name).read_bytes()[: named.ends[0]])
                yield bytes([list(DECODERS).index("bundles")]) + index


if __name__ == "__main__":
    from pathlib import Path

    import atheris

    corpus = Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    stores = [
        Path(__file__).parents[1] / "tests/golden" / name for name in ("v1/plain", "v2/plain", "ledger")
    ]
    for number, seed in enumerate(seed for store in stores for seed in seeds(store)):
        (corpus / f"seed-{number}").write_bytes(seed)
    atheris.instrument_all()
    atheris.Setup(sys.argv, lambda data: check(data) and None)
    atheris.Fuzz()
