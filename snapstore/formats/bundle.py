"""A bundle's index: which pages the bundle holds copies of, and where its frames lie."""

import struct
from array import array
from collections.abc import Sequence
from itertools import accumulate

from snapstore.formats.frames import MOST_FRAME_BYTES, frame_sizes
from snapstore.kernel.buffers import Words
from snapstore.kernel.packs import PackNumbers, Slots
from snapstore.limits import FRAME_PAGES, ID_BYTES, MAX_BUNDLE_PAGES

_COUNT = struct.Struct("<I")


def encode_index(numbers: PackNumbers, originals: Words, frame_bytes: Sequence[int]) -> bytes:
    return _COUNT.pack(len(originals)) + array("I", frame_bytes).tobytes() + numbers.encode(originals)


class BundleIndex:
    def __init__(self, numbers: PackNumbers, start: int, body: bytes) -> None:
        """`start` is where the first frame lies."""
        count = int.from_bytes(body[: _COUNT.size], "little")
        runs_at = _COUNT.size + 4 * -(-count // FRAME_PAGES)
        if not 0 < count <= MAX_BUNDLE_PAGES or len(body) < runs_at:
            raise ValueError("its page count is wrong")
        lengths = array("I", body[_COUNT.size : runs_at])
        if max(lengths) > MOST_FRAME_BYTES:
            raise ValueError("a frame is too long")
        self.originals = numbers.decode(body[runs_at:], count)
        """The location of the page in each slot."""
        self.offsets = array("I", accumulate(lengths, initial=start))
        self.slots = Slots((1 << count) - 1, bytes(frame_sizes(count)), bytes(count * ID_BYTES))
