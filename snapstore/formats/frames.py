"""Frames: a few pages compressed together, and bound to their data object and position."""

import threading
from typing import Any

import xxhash

from snapstore.errors import Damaged
from snapstore.formats.envelope import CHECKSUM_BYTES, Sealer, name_seed
from snapstore.kernel.buffers import Bytes
from snapstore.kernel.zstd import decode_frame
from snapstore.limits import FRAME_PAGES, PAGE

STORE_LEVEL = 1
SPOOL_LEVEL = -20
"""Staged pages are kept briefly and compressed again when flushed, so only speed counts."""


class _Compressors(threading.local):
    def __init__(self) -> None:
        self.by_level: dict[int, Any] = {}


_compressors = _Compressors()


def _compress(pages: Bytes, level: int) -> bytes:
    import pyzstd  # Commands that only read are spared its import.

    compressor: pyzstd.ZstdCompressor | None = _compressors.by_level.get(level)
    if compressor is None:
        compressor = _compressors.by_level[level] = pyzstd.ZstdCompressor(level)
    return compressor.compress(pages, pyzstd.ZstdCompressor.FLUSH_FRAME)


class FrameCodec:
    """Seals and opens the frames of one data object."""

    def __init__(self, sealer: Sealer, name: str) -> None:
        self.name = name
        self._seed = name_seed(name)
        self._cipher = sealer.cipher(name) if sealer.encrypted else None

    def seal(self, index: int, compressed: bytes) -> bytes:
        if self._cipher:
            return self._cipher.encrypt(index.to_bytes(12, "little"), compressed, None)
        return compressed + xxhash.xxh3_64_digest(compressed, self._seed ^ index)

    def check(self, index: int, stored: Bytes) -> Bytes | None:
        """Return the compressed bytes, or None if `stored` is not this frame."""
        if self._cipher:
            from cryptography.exceptions import InvalidTag

            try:
                return self._cipher.decrypt(index.to_bytes(12, "little"), stored, None)
            except InvalidTag:
                return None
        compressed = stored[:-CHECKSUM_BYTES]
        intact = xxhash.xxh3_64_digest(compressed, self._seed ^ index) == stored[-CHECKSUM_BYTES:]
        return compressed if intact else None

    def decode(self, index: int, compressed: Bytes, pages: int) -> bytes:
        try:
            return decode_frame(compressed, pages)
        except ValueError:
            raise Damaged(self.name, f"frame {index} does not decode to its {pages} pages") from None


def seal_frames(codec: FrameCodec, first_frame: int, pages: memoryview, level: int) -> list[bytes]:
    starts = range(0, len(pages), FRAME_PAGES * PAGE)
    return [
        codec.seal(frame, _compress(pages[start : start + FRAME_PAGES * PAGE], level))
        for frame, start in enumerate(starts, first_frame)
    ]


def frame_sizes(pages: int) -> list[int]:
    return [min(FRAME_PAGES, pages - start) for start in range(0, pages, FRAME_PAGES)]
