"""Keeps QEMU from asking for huge pages on a mount.

QEMU calls `madvise(MADV_HUGEPAGE)` on all guest memory, and has no option against it. Linux 5.18 and later
then read 4 MiB of the file at each fault, so a resume would fetch eight times what the guest touches.
"""

import ctypes
import errno
import logging
import mmap
import os
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from snapstore.serving.linux import host

_SYS_MADVISE = {"x86_64": 28, "aarch64": 233}
_SET_SECCOMP, _SET_NO_NEW_PRIVS, _FILTER_MODE = 22, 38, 2
_LOAD, _SKIP_UNLESS_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000
_NUMBER_AT, _LENGTH_AT, _ADVICE_AT = 0, 24, 32

log = logging.getLogger(__name__)


def start_with_small_pages(memory: Path, start: Callable[[], None]) -> None:
    """If `memory` lies on a FUSE mount, the processes that `start` makes get no huge pages for it."""
    devices = {mount.device for mount in host.mounts() if mount.kind.startswith("fuse")}
    if not memory.exists() or (status := memory.stat()).st_dev not in devices:
        return start()

    def filtered() -> None:
        _refuse_advice(status.st_size)
        start()

    # A seccomp filter stays with its thread for good, and passes to that thread's children.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(filtered).result()


def _refuse_advice(length: int) -> None:
    """The length tells the guest's memory from QEMU's translated code, which gains by huge pages."""
    matches = {
        _NUMBER_AT: _SYS_MADVISE.get(os.uname().machine, 0xFFFFFFFF),
        _LENGTH_AT: length & 0xFFFFFFFF,
        _ADVICE_AT: mmap.MADV_HUGEPAGE,
    }
    steps: list[tuple[int, int, int, int]] = []
    for offset, value in matches.items():
        to_allow = 2 * len(matches) - len(steps) - 1
        steps += [(_LOAD, 0, 0, offset), (_SKIP_UNLESS_EQUAL, 0, to_allow, value)]
    steps += [(_RETURN, 0, 0, _FAIL | errno.EINVAL), (_RETURN, 0, 0, _ALLOW)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    prctl, word = ctypes.CDLL(None, use_errno=True).prctl, ctypes.c_ulong
    if prctl(_SET_NO_NEW_PRIVS, *map(word, (1, 0, 0, 0))) or prctl(_SET_SECCOMP, word(_FILTER_MODE), program):
        cause = os.strerror(ctypes.get_errno())
        log.warning("this guest will fetch more than it touches, since seccomp is refused: %s", cause)
