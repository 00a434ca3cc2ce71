"""Decoding frames: in C where the host has libzstd, as nearly all do, and else through pyzstd.

pyzstd makes a decoder for each frame and gives up the GIL twice in it. Beside threads that fetch and
serve, those handovers cost more than the decoding.
"""

from snapstore.kernel.buffers import Bytes, allocate, checked, lib, u8
from snapstore.limits import PAGE

IN_C = bool(lib.ps_zstd_load())


def decode_frame(compressed: Bytes, pages: int) -> bytes:
    """Raise ValueError unless these bytes are one frame of exactly that many pages."""
    if IN_C:
        out = allocate(pages * PAGE)
        checked(lib.ps_decode_frame(u8(compressed), len(compressed), u8(out), pages))
        return bytes(out)
    import pyzstd

    decompressor = pyzstd.ZstdDecompressor(option={pyzstd.DParameter.windowLogMax: 17})
    try:
        decoded = decompressor.decompress(compressed, pages * PAGE + 1)
    except pyzstd.ZstdError as error:
        raise ValueError(error) from None
    if len(decoded) != pages * PAGE or not decompressor.eof or decompressor.unused_data:
        raise ValueError("its length is wrong")
    return decoded
