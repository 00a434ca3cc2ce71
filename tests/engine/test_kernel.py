import gc
import random
import weakref

import blake3
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from snapstore import Unsupported
from snapstore.kernel import PAGE, hash_pages, paths
from snapstore.kernel.buffers import allocate
from snapstore.kernel.dedup import KnownSlots
from snapstore.kernel.locations import UNCHANGED, ZERO, sort, words
from snapstore.kernel.packs import PackNumbers
from snapstore.kernel.recycling import page_buffer
from snapstore.limits import PACK_SLOTS, SEGMENT_PAGES, WINDOW_PAGES

QUICK = settings(max_examples=100, derandomize=True, deadline=None, database=None)


def reference(key, page):
    return blake3.blake3(page, key=key).digest(16) if any(page) else bytes(16)


@pytest.mark.parametrize("path", paths())
def test_each_path_equals_the_blake3_package(path):
    rng = random.Random(1)
    for count in (*range(35), 100):
        key = rng.randbytes(32)
        some = [rng.choice([rng.randbytes(PAGE), rng.randbytes(PAGE), bytes(PAGE)]) for _ in range(count)]
        misaligned = memoryview(b"x" + b"".join(some))[1:]
        assert hash_pages(key, misaligned, path) == b"".join(reference(key, page) for page in some)


@pytest.mark.parametrize("path", paths())
def test_one_set_bit_anywhere_is_not_a_zero_page(path):
    some = [bytes(at) + b"\x80" + bytes(PAGE - at - 1) for at in (*range(0, PAGE, 61), PAGE - 1)]
    assert hash_pages(bytes(32), b"".join(some), path) == b"".join(
        reference(bytes(32), page) for page in some
    )


def test_a_path_that_cannot_run_is_refused():
    with pytest.raises(Unsupported, match="neon"):
        hash_pages(bytes(32), bytes(PAGE), "neon")


@QUICK
@given(
    st.lists(st.tuples(st.integers(-1, 5), st.integers(0, PACK_SLOTS - 1), st.integers(1, 40), st.booleans()))
)
def test_runs_round_trip(runs):
    numbers, locations = PackNumbers(), words()
    for pack, slot, length, ascending in runs:
        if pack <= 0:
            locations.extend([UNCHANGED if pack else ZERO] * length)
        else:
            first = numbers.number(f"{pack:032x}") << 32
            locations.extend(first + min(slot + step * ascending, PACK_SLOTS - 1) for step in range(length))
    assert numbers.decode(numbers.encode(locations), len(locations), allow_unchanged=True) == locations


def test_the_longest_segment_fits_its_window():
    numbers, rng = PackNumbers(), random.Random(2)
    locations = words(numbers.number(rng.randbytes(16).hex()) << 32 | 8000 for _ in range(SEGMENT_PAGES))
    assert len(numbers.encode(locations)) <= (WINDOW_PAGES - 1) * PAGE


def test_mutated_runs_decode_to_valid_slots_or_are_refused():
    numbers, rng = PackNumbers(), random.Random(3)
    locations = words(
        numbers.number(f"{rng.randrange(1, 4):032x}") << 32 | rng.randrange(8192) for _ in range(40)
    )
    good, refused = numbers.encode(locations), 0
    for _ in range(3000):
        bad = bytearray(good[: rng.choice([len(good), rng.randrange(1, len(good))])])
        bad[rng.randrange(len(bad))] = rng.randrange(256)
        try:
            decoded = numbers.decode(bytes(bad), len(locations))
        except ValueError:
            refused += 1
        else:
            assert all(
                location % 2**32 < PACK_SLOTS and location >> 32 <= len(numbers) for location in decoded
            )
    assert 0 < refused < 3000


@QUICK
@given(st.lists(st.integers(0, 2**64 - 1)))
def test_sort_is_stable(values):
    keys, places = words(values), words(range(len(values)))
    sort(keys, places)
    assert list(zip(keys, places, strict=True)) == sorted((value, at) for at, value in enumerate(values))


def test_tables_in_a_garbage_cycle_are_collected():
    known = KnownSlots()
    ids = allocate(16)
    cycle = [ids, known]
    known.add(1, ids)
    cycle.append(cycle)
    alive = weakref.ref(known)
    del known, ids, cycle
    gc.collect()
    assert alive() is None


def test_a_buffer_is_lent_again_only_once_no_view_of_it_is_left():
    first = page_buffer(512)
    first[:] = b"a" * len(first)
    part = first[4096:8192]
    del first
    others = [page_buffer(512) for _ in range(40)]
    for other in others:
        other[:] = b"b" * len(other)
    assert part == b"a" * 4096
    del part
    assert page_buffer(300) == b"a" * 300 * 4096
