"""Gives freed memory back to the kernel, in processes that outlive many VMs.

glibc spreads threads over up to eight heaps ("arenas") for each core, and each keeps its peak size. So a
process with many threads grows though it leaks nothing. On other C libraries only cycles are freed.
"""

import ctypes
import gc
import threading
import time

_M_ARENA_MAX = -8
_DELAY_S = 1
_TIDY_S = 30

_libc = ctypes.CDLL(None)
_GLIBC = hasattr(_libc, "malloc_trim")
_pending = threading.Lock()


def use_one_arena() -> None:
    """Call before threads start. They mostly allocate under the GIL, so sharing costs them little."""
    if _GLIBC:
        _libc.mallopt(_M_ARENA_MAX, 1)


def trim_soon() -> None:
    """Trim the heap after a delay, in the background. No request waits, and a burst of calls trims once."""
    if _GLIBC and _pending.acquire(blocking=False):
        timer = threading.Timer(_DELAY_S, _trim)
        timer.daemon = True
        timer.start()


def keep_tidy() -> None:
    """Free cycles and trim, now and then. Call it once the process has started up.

    Python looks for old cycles only after many allocations, so a quiet process would keep their buffers.
    """

    def tidy() -> None:
        while True:
            time.sleep(_TIDY_S)
            gc.collect()
            trim_soon()

    gc.freeze()  # What start-up made stays anyway, and would lengthen every search.
    threading.Thread(target=tidy, name="tidy", daemon=True).start()


def _trim() -> None:
    _pending.release()
    _libc.malloc_trim(ctypes.c_size_t(0))
