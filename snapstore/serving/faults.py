"""The typed face of the C fault loop, and the only user of its `ffi`."""

import itertools
import mmap
import os
import re
import tempfile
import threading
from array import array
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from snapstore._faults import ffi, lib
from snapstore.kernel.buffers import Bytes
from snapstore.limits import PAGE
from snapstore.serving.handshake import Region


class PageFile:
    """Decoded pages at their own offsets, for all VMs of one snapshot.

    It is a nameless file and not anonymous memory, so the kernel can evict what no VM needs again.
    """

    def __init__(self, size: int, folder: Path) -> None:
        self.pages = size // PAGE
        self.states = bytearray(self.pages)
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 - lives as long as the map
        self._file.truncate(self.pages * PAGE)
        self.map = mmap.mmap(self._file.fileno(), self.pages * PAGE, prot=mmap.PROT_READ)

    def knows(self, first: int, count: int) -> bool:
        return self.states.find(lib.FAULTS_UNKNOWN, first, first + count) < 0

    def store(self, pages: Iterable[int], data: Bytes) -> None:
        numbers = array("Q", pages)
        source = ffi.from_buffer("uint8_t[]", data)
        if len(source) != len(numbers) * PAGE or max(numbers, default=0) >= self.pages:
            raise ValueError("the pages do not fit the page file")
        states = ffi.from_buffer("uint8_t[]", self.states)
        places = ffi.from_buffer("uint64_t[]", numbers)
        if error := lib.faults_store(self._file.fileno(), states, places, len(numbers), source):
            raise OSError(error, f"cannot write the page file: {os.strerror(error)}")

    def mark_zero(self, first: int, end: int) -> None:
        end = min(end, self.pages)
        if first < end:
            self.states[first:end] = bytes([lib.FAULTS_ZERO]) * (end - first)


class FaultLoop:
    """One VM's loop. `run` blocks without the GIL; the other methods are for other threads."""

    def __init__(self, userfaultfd: int, wanted: int, regions: Sequence[Region], pages: PageFile) -> None:
        self._touched = bytearray(pages.pages)
        self._borrowed = [ffi.from_buffer("uint8_t[]", it) for it in (pages.map, pages.states, self._touched)]
        table = ffi.new("faults_region[]", [tuple(region) for region in regions])
        vm = lib.faults_open(userfaultfd, wanted, table, len(regions), *self._borrowed, pages.pages)
        if vm == ffi.NULL:
            raise OSError(ffi.errno, os.strerror(ffi.errno))
        # Freed with the last reference: a fetch that ends after its VM still rings the bell.
        self._vm = ffi.gc(vm, lib.faults_close)
        self._placing = threading.Lock()

    def run(self) -> int:
        """Return 0 or an errno."""
        return int(lib.faults_run(self._vm))

    def wake(self) -> None:
        lib.faults_wake(self._vm)

    def place(self, runs: Sequence[tuple[int, int]]) -> None:
        """Only the first call counts."""
        if self._placing.acquire(blocking=False):
            self._borrowed.append(ffi.new("uint64_t[]", list(itertools.chain.from_iterable(runs))))
            lib.faults_place(self._vm, self._borrowed[-1], len(runs))

    def stop(self) -> None:
        lib.faults_stop(self._vm)

    def touched(self) -> Iterator[tuple[int, int]]:
        for run in re.finditer(b"\1+", bytes(self._touched)):
            yield run.start(), run.end() - run.start()
