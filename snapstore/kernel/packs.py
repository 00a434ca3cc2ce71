"""Pack numbers, the stored form of locations, and the slots of a pack."""

import threading
from array import array
from collections.abc import Iterable

from snapstore.kernel.buffers import Bytes, Words, allocate, checked, ffi, filled, lib, owned, u8, u32, u64
from snapstore.limits import ID_BYTES, PACK_SLOTS

_PACK_BIT_BYTES = PACK_SLOTS // 8


class PackNumbers:
    """Short numbers for pack ids. Locations mean something only beside the one that made them."""

    def __init__(self) -> None:
        self.handle = owned(lib.ps_packs_new(), lib.ps_packs_free)
        self._lock = threading.Lock()

    def __len__(self) -> int:
        with self._lock:
            return int(lib.ps_packs_count(self.handle))

    def number(self, pack: str) -> int:
        with self._lock:
            number: int = lib.ps_packs_number(self.handle, bytes.fromhex(pack))
        if not number:
            raise MemoryError
        return number

    def pack(self, number: int) -> str:
        with self._lock:
            return str(ffi.buffer(lib.ps_packs_id(self.handle, number), ID_BYTES)[:].hex())

    def encode(self, locations: Words) -> bytes:
        out = allocate(lib.ps_runs_bound(len(locations)))
        with self._lock:
            length = lib.ps_runs_encode(self.handle, u64(locations), len(locations), u8(out))
        return bytes(out[: checked(length)])

    def decode(self, runs: Bytes, count: int, *, allow_unchanged: bool = False) -> Words:
        """Return exactly `count` locations, or raise ValueError."""
        out = filled(count)
        with self._lock:
            checked(lib.ps_runs_decode(self.handle, u8(runs), len(runs), allow_unchanged, u64(out), count))
        return out

    def candidates(self, hits: bytes, locations: Words) -> Words:
        """Turn one index value for each unknown page into a candidate location for every page."""
        out = filled(len(locations))
        with self._lock:
            checked(lib.ps_candidates(self.handle, hits, u64(locations), len(locations), u64(out)))
        return out


class SlotMarks:
    """A bit for each slot of each numbered pack."""

    def __init__(self, numbers: PackNumbers) -> None:
        self._numbers = numbers
        self._bits = bytearray()

    def mark(self, locations: Words) -> None:
        self._bits += bytes((len(self._numbers) + 1) * _PACK_BIT_BYTES - len(self._bits))
        lib.ps_mark(u64(locations), len(locations), u8(self._bits))

    def by_pack(self) -> dict[str, int]:
        """Return the marked slots of each pack that has any, as the bits of a number."""
        marked = {}
        for start in range(_PACK_BIT_BYTES, len(self._bits), _PACK_BIT_BYTES):
            if bits := int.from_bytes(self._bits[start : start + _PACK_BIT_BYTES], "little"):
                marked[self._numbers.pack(start // _PACK_BIT_BYTES)] = bits
        return marked


class PackCounts:
    """How many locations lie in each numbered pack."""

    def __init__(self, numbers: PackNumbers) -> None:
        self._numbers = numbers
        self._counts = filled(0)

    def add(self, locations: Words) -> None:
        self._counts += filled(len(self._numbers) + 1 - len(self._counts))
        lib.ps_count_packs(u64(locations), len(locations), u64(self._counts))

    def by_number(self) -> dict[int, int]:
        return {number: count for number, count in enumerate(self._counts) if number and count}


class PackSet:
    def __init__(self, numbers: PackNumbers, chosen: Iterable[int]) -> None:
        self._numbers = numbers
        self._flags = bytearray(len(numbers) + 1)
        for number in chosen:
            self._flags[number] = 1

    def select(self, locations: Words, first: int) -> Words:
        """Return first + i for each location i that lies in one of the packs."""
        self._flags += bytes(len(self._numbers) + 1 - len(self._flags))
        out = filled(len(locations))
        return out[: lib.ps_in_packs(u64(locations), len(locations), u8(self._flags), first, u64(out))]


class Slots:
    """The id in each slot of a pack, and the frame that holds its page."""

    def __init__(self, live: int, frame_pages: bytes, live_ids: Bytes | None) -> None:
        """Raise ValueError unless the frames and the ids account for exactly the live slots."""
        self.count = live.bit_length()
        self.frame_pages = frame_pages
        self.ids = allocate(0 if live_ids is None else self.count * ID_BYTES)
        self.places = u32(array("I", (0,)) * self.count)
        bits = live.to_bytes((self.count + 7) // 8, "little")
        known = (
            (ffi.NULL, live.bit_count()) if live_ids is None else (u8(live_ids), len(live_ids) // ID_BYTES)
        )
        ids = ffi.NULL if live_ids is None else u8(self.ids)
        checked(
            lib.ps_table_expand(bits, self.count, frame_pages, len(frame_pages), *known, self.places, ids)
        )

    def spread_ids(self, locations: Words, targets: Words, out: Bytes) -> None:
        """Copy the ids of locations that `plan` accepted to their target places in `out`."""
        if len(self.ids) != self.count * ID_BYTES:
            raise TypeError("these slots have no ids")
        lib.ps_slot_ids(u8(self.ids), u64(locations), len(locations), u64(targets), u8(out))

    def plan(self, locations: Words) -> tuple[Words, Words]:
        """For sorted locations, return the frames needed and where each one's locations end.

        Raises ValueError if a slot is dead.
        """
        frames, ends = filled(len(locations)), filled(len(locations))
        count = lib.ps_plan_frames(
            self.places, self.count, u64(locations), len(locations), u64(frames), u64(ends)
        )
        return frames[: checked(count)], ends[:count]
