"""Frames: a few pages compressed together, and bound to their data object and position."""

import threading
from functools import cached_property
from typing import TYPE_CHECKING, Any

import xxhash

from snapstore.formats.envelope import Sealer, name_seed
from snapstore.kernel.buffers import Bytes
from snapstore.kernel.frames import Seal
from snapstore.limits import FRAME_PAGES, PAGE

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

MOST_FRAME_BYTES = FRAME_PAGES * PAGE + 1024
STORE_LEVEL = 1
BUNDLE_LEVEL = 3
"""A bundle is written once and fetched by every cold resume, so its size counts for more."""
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
        self._sealer = sealer
        self._seed = name_seed(name)
        self.seal = Seal(self._seed, sealer.key(name) if sealer.encrypted else None)

    @cached_property
    def _cipher(self) -> "AESGCM":
        return self._sealer.cipher(self.name)

    def close(self, index: int, compressed: bytes) -> bytes:
        if self._sealer.encrypted:
            return self._cipher.encrypt(index.to_bytes(12, "little"), compressed, None)
        return compressed + xxhash.xxh3_64_digest(compressed, self._seed ^ index)

    def open(self, index: int, stored: Bytes, pages: int) -> bytes | None:
        """Return the frame's pages, or None if `stored` is not that frame."""
        try:
            return self.seal.open(index, stored, pages)
        except ValueError:
            return None


def seal_frames(codec: FrameCodec, first_frame: int, pages: memoryview, level: int) -> list[bytes]:
    starts = range(0, len(pages), FRAME_PAGES * PAGE)
    return [
        codec.close(frame, _compress(pages[start : start + FRAME_PAGES * PAGE], level))
        for frame, start in enumerate(starts, first_frame)
    ]


def frame_sizes(pages: int) -> list[int]:
    return [min(FRAME_PAGES, pages - start) for start in range(0, pages, FRAME_PAGES)]
