"""Page ids."""

from snapstore.errors import Unsupported
from snapstore.kernel.buffers import Bytes, lib, u8
from snapstore.limits import ID_BYTES, PAGE

_KNOWN = {"avx512": lib.PS_AVX512, "avx2": lib.PS_AVX2, "portable": lib.PS_PORTABLE}
_RUNNABLE = {name: code for name, code in _KNOWN.items() if lib.ps_path_runs(code)}


def paths() -> list[str]:
    """Name the vector paths that this processor runs, widest first."""
    return list(_RUNNABLE)


def vector_path() -> str:
    """Name the path that hashing takes here."""
    return next(iter(_RUNNABLE))


def hash_pages(key: bytes, pages: Bytes, path: str | None = None) -> bytes:
    """Return the ids of whole pages, end to end. A page of zeros gets an id of zeros."""
    code = _RUNNABLE.get(path or vector_path())
    if code is None:
        raise Unsupported(f"this processor cannot run the {path} path; it runs {', '.join(_RUNNABLE)}")
    source = u8(pages)
    count, rest = divmod(len(source), PAGE)
    if rest or len(key) != 32:
        raise ValueError("hashing takes a 32-byte key and whole pages")
    ids = bytearray(count * ID_BYTES)
    lib.ps_hash_pages(code, key, source, count, u8(ids))
    return bytes(ids)
