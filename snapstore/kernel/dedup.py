"""Matching page ids. Each call resolves some of the unknown entries of a `locations` array."""

from array import array

from snapstore.kernel.buffers import Bytes, Words, allocate, checked, ffi, lib, owned, u8, u32, u64
from snapstore.kernel.index import KEY_BYTES
from snapstore.limits import ID_BYTES


class IdTable:
    """Locations by page id, in memory."""

    def __init__(self) -> None:
        self._handle = owned(lib.ps_ids_new(), lib.ps_ids_free)

    def __len__(self) -> int:
        return int(lib.ps_ids_count(self._handle))

    def add(self, ids: Bytes, first_location: int) -> None:
        checked(lib.ps_ids_add(self._handle, u8(ids), len(ids) // ID_BYTES, first_location))

    def find(self, ids: bytes, locations: Words) -> int:
        """Resolve zero pages and known ids. Return how many pages stay unknown."""
        return int(lib.ps_ids_find(self._handle, ids, len(locations), u64(locations)))

    def assign(
        self, ids: bytes, pages: Bytes, locations: Words, first: int, new_ids: Bytes, new_pages: Bytes
    ) -> int:
        """Give unknown pages the locations from `first` on, copying as many as `new_ids` holds."""
        return checked(
            lib.ps_ids_assign(
                *(self._handle, ids, u8(pages), len(locations), u64(locations)),
                *(first, len(new_ids) // ID_BYTES, u8(new_ids), u8(new_pages)),
            )
        )


class KnownSlots:
    """The ids of some packs, by pack number, to confirm candidates against."""

    def __init__(self) -> None:
        self._held: dict[int, memoryview] = {}
        self._addresses = array("Q")
        self._counts = array("I")

    def add(self, number: int, ids: memoryview) -> None:
        missing = number + 1 - len(self._counts)
        self._addresses += array("Q", (0,)) * missing
        self._counts += array("I", (0,)) * missing
        # Keep the view, not cffi's handle on it: Python 3.11 crashes when it collects a
        # cycle that holds a view which is still exported.
        self._held[number] = ids
        self._addresses[number] = int(ffi.cast("uintptr_t", u8(ids)))
        self._counts[number] = len(ids) // ID_BYTES

    def confirm(self, ids: bytes, candidates: Words, locations: Words) -> int:
        """Accept each candidate whose slot holds the page's id. Return how many stay unknown."""
        tables = ffi.from_buffer("const uint8_t *[]", self._addresses)
        return int(
            lib.ps_confirm(
                *(ids, u64(candidates), len(locations)),
                *(tables, u32(self._counts), len(self._counts), u64(locations)),
            )
        )


def unknown_keys(ids: bytes, locations: Words) -> memoryview:
    """Return the index keys of the unknown pages, end to end."""
    keys = allocate(len(locations) * KEY_BYTES)
    return keys[: lib.ps_unknown_keys(ids, u64(locations), len(locations), u8(keys)) * KEY_BYTES]
