"""Runs of the index: entries of a key and a value, end to end and sorted by key."""

import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from mmap import mmap
from typing import Any

from snapstore.kernel.buffers import Bytes, allocate, ffi, filled, lib, u8, u64
from snapstore.kernel.locations import sort, words
from snapstore.kernel.packs import PackNumbers
from snapstore.limits import ID_BYTES

KEY_BYTES = 8
VALUE_BYTES: int = lib.PS_HIT
ENTRY_BYTES = KEY_BYTES + VALUE_BYTES

Run = Bytes | mmap


def entries_of(packs: Iterable[tuple[str, Bytes]]) -> memoryview:
    """Return a run for (pack, ids by slot) pairs."""
    numbers = PackNumbers()
    keys, locations = filled(0), filled(0)
    for pack, ids in packs:
        slots = len(ids) // ID_BYTES
        some_keys, some_locations = filled(slots), filled(slots)
        live = lib.ps_index_pairs(u8(ids), slots, numbers.number(pack), u64(some_keys), u64(some_locations))
        keys += some_keys[:live]
        locations += some_locations[:live]
    sort(keys, locations)
    out = allocate(len(keys) * ENTRY_BYTES)
    lib.ps_index_entries(numbers.handle, u64(keys), u64(locations), len(keys), u8(out))
    return out


def find(runs: Sequence[Run], keys: Bytes) -> bytes:
    """Return each key's value in the first run that has it, end to end. A miss is all zeros."""
    hits = allocate(len(keys) // KEY_BYTES * VALUE_BYTES)
    with ExitStack() as borrowed:
        lib.ps_index_find(*_borrow(runs, borrowed), u8(keys), len(keys) // KEY_BYTES, u8(hits))
    return bytes(hits)


def merge(runs: Sequence[Run], fd: int) -> None:
    """Write one run to a file, with each key's value in the first run that has it."""
    with ExitStack() as borrowed:
        if error := lib.ps_index_merge(*_borrow(runs, borrowed), fd):
            raise OSError(error, os.strerror(error))


def _borrow(runs: Sequence[Run], borrowed: ExitStack) -> tuple[Any, Any, int]:
    """A mapping cannot be closed while cffi holds on to it."""
    held = [borrowed.enter_context(ffi.from_buffer("uint8_t[]", run)) for run in runs]
    return held, u64(words(len(run) // ENTRY_BYTES for run in runs)), len(runs)
