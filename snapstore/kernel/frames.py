"""Checking, decrypting and decoding frames.

C does it with the host's libzstd, libxxhash and libcrypto, which nearly all hosts have. Where one is
missing, C calls back into Python's packages, which gives the same pages more slowly.
"""

from contextlib import suppress
from typing import Any

import xxhash

from snapstore.kernel.buffers import Bytes, allocate, checked, ffi, lib, u8
from snapstore.limits import PAGE

_CHECKSUM_BYTES = 8


class Seal:
    """What binds frames to their data object: the seed of a checksum, or else a key."""

    def __init__(self, seed: int, key: bytes | None) -> None:
        self.handle = ffi.new("ps_seal *", (seed, key is not None, list(key or b"")))

    def open(self, index: int, stored: Bytes, pages: int) -> bytes:
        """Raise ValueError unless these bytes are that frame, and hold exactly that many pages."""
        out = allocate(pages * PAGE)
        checked(lib.ps_open_frame(self.handle, index, u8(stored), len(stored), u8(out), pages))
        return bytes(out)


def use_host_libraries(wanted: bool = True) -> bool:
    """Return whether the host has what C needs for a store that is not encrypted."""
    return bool(lib.ps_codec_load(lib.open_frame_in_python, not wanted))


@ffi.def_extern(error=lib.PS_MALFORMED)  # type: ignore[untyped-decorator]
def open_frame_in_python(seal: Any, index: int, stored: Any, length: int, out: Any, pages: int) -> int:
    with suppress(ValueError):
        compressed = _checked(seal, index, ffi.buffer(stored, length)[:])
        if out:
            ffi.memmove(out, _decoded(compressed, pages * PAGE), pages * PAGE)
        return 0
    return int(lib.PS_MALFORMED)


def _checked(seal: Any, index: int, stored: bytes) -> bytes:
    if seal.encrypted:
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        with suppress(InvalidTag):
            return AESGCM(bytes(seal.key)).decrypt(index.to_bytes(12, "little"), stored, None)
    elif xxhash.xxh3_64_digest(stored[:-_CHECKSUM_BYTES], seal.seed ^ index) == stored[-_CHECKSUM_BYTES:]:
        return stored[:-_CHECKSUM_BYTES]
    raise ValueError("it fails its check")


def _decoded(compressed: bytes, size: int) -> bytes:
    import pyzstd

    decompressor = pyzstd.ZstdDecompressor(option={pyzstd.DParameter.windowLogMax: 17})
    with suppress(pyzstd.ZstdError):
        decoded = decompressor.decompress(compressed, size + 1)
        if len(decoded) == size and decompressor.eof and not decompressor.unused_data:
            return decoded
    raise ValueError("it does not decode to its pages")


IN_C = use_host_libraries()
