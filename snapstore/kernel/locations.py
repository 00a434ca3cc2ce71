"""Arrays of page numbers and locations.

A location is (pack number << 32 | slot), or one of the three values below.
"""

from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator

from snapstore.kernel.buffers import Bytes, Words, checked, filled, lib, u8, u32, u64
from snapstore.limits import ID_BYTES

ZERO: int = lib.PS_ZERO
UNCHANGED: int = lib.PS_UNCHANGED
"""Only in a staged snapshot: the page is whatever the parent has."""
UNKNOWN: int = lib.PS_UNKNOWN
"""Only during a save: the page has no location yet."""
PACK_SHIFT = 32
FIRST_STORED = 1 << PACK_SHIFT


def words(values: Iterable[int] = ()) -> Words:
    return array("Q", values)


def joined(parts: Iterable[Words]) -> Words:
    return array("Q", b"".join(parts))


def count_up(first: int, count: int) -> Words:
    if count < 32:
        return array("Q", range(first, first + count))
    out = filled(count)
    lib.ps_count_up(u64(out), count, first)
    return out


def sort(keys: Words, values: Words) -> None:
    """Sort two arrays of one length in place, by the first."""
    checked(lib.ps_sort(u64(keys), u64(values), len(keys)))


def distinct(values: Iterable[int]) -> Words:
    """Return the values sorted, each once."""
    keys = words(values)
    sort(keys, filled(len(keys)))
    return groups(keys, 0)


def keep_stored(locations: Words, values: Words) -> None:
    """Drop, from both arrays, the entries whose location is in no pack."""
    kept = lib.ps_keep_from(u64(locations), u64(values), len(locations), FIRST_STORED)
    del locations[kept:], values[kept:]


def groups(values: Words, shift: int) -> Words:
    """Return each value >> shift, without consecutive repeats."""
    out = filled(len(values))
    return out[: lib.ps_groups(u64(values), len(values), shift, u64(out))]


def split(values: Words, shift: int) -> Iterator[tuple[int, int, int]]:
    """Yield (value >> shift, start, stop) for each stretch of sorted values that agree on it."""
    start = 0
    while start < len(values):
        group = values[start] >> shift
        stop = bisect_left(values, (group + 1) << shift, start)
        yield group, start, stop
        start = stop


def packs_of(locations: Words) -> set[int]:
    return set(groups(locations, PACK_SHIFT)) - {0}


def take(values: Words, indexes: Words, base: int = 0) -> Words:
    """Return values[index - base] for each index, which must lie inside."""
    out = filled(len(indexes))
    lib.ps_take(u64(values), u64(indexes), len(indexes), base, u64(out))
    return out


def put(locations: Words, indexes: Words, new: Words, base: int = 0) -> int:
    """The reverse of `take`. Return how many more of the locations are now stored pages."""
    return int(lib.ps_put(u64(locations), u64(indexes), len(indexes), base, u64(new)))


def overlay(over: Words, under: Words) -> Words:
    """Return `over` with each unchanged page looked up in `under`, which is as long."""
    out = over[:]
    lib.ps_fill_unchanged(u64(out), u64(under), len(out))
    return out


def differing(a: Words, b: Words, first: int = 0) -> Words:
    """Return first + i wherever two arrays of one length differ."""
    out = filled(len(a))
    return out[: lib.ps_differing(u64(a), u64(b), len(a), first, u64(out))]


def differing_ids(a: Bytes, b: Bytes, numbers: Words) -> Words:
    """Return the numbers whose id in `a` is not their id in `b`."""
    if not len(a) == len(b) == len(numbers) * ID_BYTES:
        raise ValueError("each number needs two ids")
    out = numbers[:]
    return out[: lib.ps_keep_differing_ids(u8(a), u8(b), len(out), u64(out))]


def stretches(numbers: Words) -> list[tuple[int, int]]:
    """Return (first, count) for each stretch of consecutive numbers."""
    out = filled(2 * len(numbers))
    end = 2 * lib.ps_stretches(u64(numbers), len(numbers), u64(out))
    return list(zip(out[0:end:2], out[1:end:2], strict=True))


def from_stretches(flat: "array[int]", limit: int) -> Words:
    """The reverse of `stretches`, for 32-bit pairs. Raise ValueError unless they rise, below `limit`."""
    out = filled(sum(flat[1::2]))
    checked(lib.ps_from_stretches(u32(flat), len(flat) // 2, limit, u64(out)))
    return out


def without(values: Words, flags: Words) -> Words:
    """Return the values whose flag is 0."""
    out = values[:]
    return out[: lib.ps_keep_unflagged(u64(out), u64(flags), len(out))]


def set_bits(bits: int, first: int = 0) -> Words:
    """Return first + i for each set bit i."""
    out = filled(bits.bit_count())
    count = bits.bit_length()
    lib.ps_set_bits(bits.to_bytes((count + 7) // 8, "little"), count, first, u64(out))
    return out
