"""The native reader, which serves what is on this node and reports the rest as missing.

Each `read` takes locations with their targets, which are page numbers in `out`. It leaves in both arrays
only the pairs that it could not serve.
"""

import os
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from snapstore.kernel.buffers import Bytes, Words, checked, ffi, filled, lib, owned, u8, u32, u64
from snapstore.kernel.frames import Seal
from snapstore.kernel.locations import words
from snapstore.kernel.packs import Slots
from snapstore.limits import PAGE


class Fetched(NamedTuple):
    """A range of a data object, not yet checked."""

    start: int
    data: Bytes


class Data:
    """The frames of one data object. Some or all of them may lie in the file at `path`."""

    def __init__(self, seal: Seal, path: str | None, slots: Slots, offsets: "array[int]") -> None:
        if len(offsets) != len(slots.frame_pages) + 1:
            raise ValueError("each frame needs a start and an end")
        handle = lib.ps_data_new(
            *(seal.handle, os.fsencode(path) if path else ffi.NULL, slots.places, slots.count),
            *(slots.frame_pages, u32(offsets), len(slots.frame_pages)),
        )
        self.handle = owned(handle, lib.ps_data_release)

    def read(
        self, locations: Words, targets: Words, out: Bytes | None, keep: bool, fetched: Fetched | None = None
    ) -> None:
        """With `keep`, decoded frames stay in memory for a while. With no `out`, that is all it does."""
        held = u8(fetched.data) if fetched else None
        given = ffi.new("ps_fetched *", (held, fetched.start, len(fetched.data))) if fetched else ffi.NULL
        room = ffi.NULL if out is None else u8(out)
        left = lib.ps_data_read(self.handle, given, u64(locations), u64(targets), len(targets), room, keep)
        del locations[left:], targets[left:]

    def absent(self, frames: Sequence[int]) -> Words:
        """Return those of the frames that the file does not hold intact."""
        found = words(frames)
        return found[: lib.ps_data_absent(self.handle, u64(found), len(found))]


class Reader:
    """The packs that one set of pack numbers stands for."""

    def __init__(self) -> None:
        self.handle = owned(lib.ps_reader_new(), lib.ps_reader_free)

    def add(self, number: int, data: Data) -> None:
        lib.ps_reader_add(self.handle, number, data.handle)

    def set_copies(self, originals: Words, copies: Words) -> None:
        """Prefer these copies from now on. `originals` is sorted, and as long."""
        checked(lib.ps_reader_set_copies(self.handle, u64(originals), u64(copies), len(originals)))

    def copies(self, locations: Words) -> Words:
        """Return the location of each one's copy, or 0."""
        found = filled(len(locations))
        lib.ps_reader_copies(self.handle, u64(locations), len(locations), u64(found))
        return found

    def read(self, locations: Words, targets: Words, out: Bytes, keep: bool) -> None:
        left = lib.ps_reader_read(self.handle, u64(locations), u64(targets), len(targets), u8(out), keep)
        del locations[left:], targets[left:]


class ImageReader:
    """One image, as far as its segments and their packs have been added."""

    def __init__(self, reader: Reader, pages: int, occupied: Sequence[int]) -> None:
        self._reader = reader
        handle = lib.ps_image_new(reader.handle, pages, u64(words(occupied)), len(occupied))
        self.handle: Any = owned(handle, lib.ps_image_free)

    def add(self, index: int, segment: Words) -> None:
        lib.ps_image_add(self.handle, index, u64(segment), len(segment))

    def read(self, first: int, out: Bytes) -> bool:
        """Fill `out` with the pages from `first` on. Return whether all of them were here."""
        return bool(lib.ps_image_read(self.handle, first, len(out) // PAGE, u8(out)))


def limit_decoded(size_bytes: int) -> None:
    """Bound the decoded frames that this process keeps."""
    lib.ps_decoded_limit(size_bytes)


def expire_decoded() -> int:
    """Drop the decoded frames that were not used since the previous call. Return how many."""
    return int(lib.ps_decoded_expire())
