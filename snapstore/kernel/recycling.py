"""Buffers of pages, used again and again: faulting in a fresh one costs more than hashing it."""

from collections import deque
from typing import Any

from snapstore.host import CORES
from snapstore.kernel.buffers import allocate, ffi, uncleared
from snapstore.limits import PAGE

_LEAST_PAGES = 64
_spares: dict[int, deque[Any]] = {pages: deque(maxlen=CORES + 4) for pages in (512, 1024)}


def page_buffer(count: int) -> memoryview:
    """Return room for pages, not cleared. It becomes a spare once no view of it is left."""
    room = next((pages for pages in _spares if _LEAST_PAGES <= count <= pages), None)
    if room is None:
        return allocate(count * PAGE)
    spares = _spares[room]
    try:
        block = spares.pop()
    except IndexError:
        block = uncleared(room * PAGE)
    lent = ffi.gc(block + 0, lambda _: spares.append(block))
    return memoryview(ffi.buffer(lent, count * PAGE))
