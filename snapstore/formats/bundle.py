"""A bundle's index: which pages the bundle holds copies of, and where its frames lie."""

import struct
from array import array
from collections.abc import Mapping, Sequence
from itertools import accumulate

from snapstore.formats.frames import MOST_FRAME_BYTES, frame_sizes
from snapstore.kernel.buffers import Words
from snapstore.kernel.packs import PackNumbers, Slots
from snapstore.limits import FRAME_PAGES, MAX_BUNDLE_PAGES

_HEAD = struct.Struct("<II")
_OUTLINE = struct.Struct("<16sI")


def encode_index(
    numbers: PackNumbers, originals: Words, frame_bytes: Sequence[int], outlines: Mapping[str, bytes]
) -> bytes:
    return b"".join(
        (
            _HEAD.pack(len(originals), len(outlines)),
            array("I", frame_bytes).tobytes(),
            *(
                _OUTLINE.pack(bytes.fromhex(pack), len(outline)) + outline
                for pack, outline in outlines.items()
            ),
            numbers.encode(originals),
        )
    )


class BundleIndex:
    def __init__(self, numbers: PackNumbers, start: int, body: bytes) -> None:
        """`start` is where the first frame lies."""
        count, outline_count = _HEAD.unpack(_take(body, 0, _HEAD.size))
        if not 0 < count <= MAX_BUNDLE_PAGES:
            raise ValueError("its page count is wrong")
        lengths = array("I", _take(body, _HEAD.size, 4 * -(-count // FRAME_PAGES)))
        if max(lengths) > MOST_FRAME_BYTES:
            raise ValueError("a frame is too long")
        at = _HEAD.size + 4 * len(lengths)
        self.outlines: dict[str, bytes] = {}
        """Those of the snapshot's tables, so that a page outside the bundle costs one request and not two."""
        for _ in range(outline_count):
            pack, length = _OUTLINE.unpack(_take(body, at, _OUTLINE.size))
            self.outlines[pack.hex()] = _take(body, at + _OUTLINE.size, length)
            at += _OUTLINE.size + length
        self.originals = numbers.decode(body[at:], count)
        """The location of the page in each slot."""
        self.offsets = array("I", accumulate(lengths, initial=start))
        self.slots = Slots((1 << count) - 1, bytes(frame_sizes(count)), None)


def _take(body: bytes, start: int, length: int) -> bytes:
    if start + length > len(body):
        raise ValueError("it is cut short")
    return body[start : start + length]
