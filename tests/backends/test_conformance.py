"""What the engine may assume of every backend."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from snapstore.backends.probe import probe
from snapstore.errors import Conflict, NotFound

DATA = random.Random(1).randbytes(10_000)


@pytest.fixture(params=["memory", "directory", pytest.param("s3", marks=pytest.mark.s3)])
def backend(request, tmp_path):
    if request.param == "memory":
        from tests.support.memory import MemoryBackend

        backend = MemoryBackend()
    elif request.param == "directory":
        from snapstore.backends.directory import DirectoryBackend

        backend = DirectoryBackend(str(tmp_path))
    else:
        from snapstore.backends.s3 import S3Backend

        backend = S3Backend(request.getfixturevalue("s3_url"))
    yield backend
    backend.close()


def names(backend, prefix=""):
    return [listed.name for listed in backend.list(prefix)]


def test_put_joins_parts_of_any_buffer_type(backend):
    backend.put("a/b", [DATA[:10], bytearray(DATA[10:20]), b"", memoryview(DATA)[20:]])
    assert backend.get("a/b", 0, len(DATA)) == DATA


def test_a_large_object_of_many_parts(backend):
    data = random.Random(2).randbytes(20 << 20)
    backend.put("big", [memoryview(data)[at : at + 8192] for at in range(0, len(data), 8192)])
    assert backend.get("big", 0, len(data)) == data
    assert backend.get("big", (8 << 20) - 5, 10) == data[(8 << 20) - 5 :][:10]


def test_ranges_are_short_only_where_the_object_ends(backend):
    backend.put("x", [DATA])
    for offset, length in [(0, 1), (17, 4096), (9_999, 1), (9_990, 99), (10_000, 1), (50_000, 7), (5, 0)]:
        assert backend.get("x", offset, length) == DATA[offset : offset + length]


def test_an_empty_object_exists(backend):
    backend.put("empty", [])
    assert backend.get("empty", 0, 10) == backend.get("empty", 5, 10) == b""
    assert backend.get_versioned("empty", 10)[0] == b""
    assert list(backend.list("")) == [("empty", 0)]


def test_an_absent_object_is_not_found(backend):
    backend.put("folder/present", [b"x"])
    for name in ("absent", "folder/absent", "no/folder", "folder/pres"):
        with pytest.raises(NotFound):
            backend.get(name, 0, 1)
        with pytest.raises(NotFound):
            backend.get_versioned(name, 1)


def test_put_replaces_the_whole_object(backend):
    backend.put("x", [DATA])
    backend.put("x", [b"short"])
    assert backend.get("x", 0, 100) == b"short"


def test_a_versioned_read_stops_at_its_limit(backend):
    backend.put("x", [DATA])
    assert backend.get_versioned("x", 100)[0] == DATA[:100]
    assert backend.get_versioned("x", len(DATA))[0] == DATA


def test_swap_creates_only_what_is_absent(backend):
    version = backend.swap("refs/x", b"one", None)
    with pytest.raises(Conflict):
        backend.swap("refs/x", b"two", None)
    assert backend.get_versioned("refs/x", 100) == (b"one", version)


def test_swap_refuses_a_stale_version(backend):
    first = backend.swap("x", b"one", None)
    second = backend.swap("x", b"two", first)
    with pytest.raises(Conflict):
        backend.swap("x", b"three", first)
    assert backend.get_versioned("x", 100) == (b"two", second)


def test_swap_takes_the_version_of_a_plain_put(backend):
    backend.put("x", [DATA])
    backend.swap("x", b"two", backend.get_versioned("x", len(DATA))[1])
    assert backend.get("x", 0, 100) == b"two"


def test_swap_does_not_revive_a_deleted_object(backend):
    version = backend.swap("x", b"one", None)
    backend.delete("x")
    with pytest.raises(Conflict):
        backend.swap("x", b"two", version)
    assert names(backend) == []
    backend.swap("x", b"three", None)
    assert backend.get("x", 0, 100) == b"three"


def test_racing_swaps_lose_no_update(backend):
    backend.swap("log", b"|", None)
    start = threading.Barrier(3)

    def append(writer):
        start.wait()
        for turn in range(4):
            while True:
                data, version = backend.get_versioned("log", 1000)
                try:
                    backend.swap("log", data + b"%d.%d|" % (writer, turn), version)
                    break
                except Conflict:
                    pass

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(append, range(3)))
    entries = backend.get("log", 0, 1000).strip(b"|").split(b"|")
    assert sorted(entries) == [b"%d.%d" % (writer, turn) for writer in range(3) for turn in range(4)]


def test_a_reader_never_sees_part_of_a_write(backend):
    values = [bytes([number]) * 200_000 for number in range(10)]
    backend.put("x", [values[0]])
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(lambda: [backend.put("x", [value[:9], value[9:]]) for value in values])
        while not writing.done():
            assert backend.get("x", 0, 300_000) in values
        writing.result()


def test_listing_is_sorted_sized_and_by_string_prefix(backend):
    stored = ["a-c", "a/b", "a/c/d", "a0", "ab/c", "b%2Fc+d=e"]
    for name in reversed(stored):
        backend.put(name, [name.encode()])
    assert list(backend.list("")) == [(name, len(name)) for name in stored]
    assert names(backend, "a") == stored[:5]
    assert names(backend, "a/") == ["a/b", "a/c/d"]
    assert names(backend, "a/c/d") == ["a/c/d"]
    assert names(backend, "b%2F") == ["b%2Fc+d=e"]
    assert names(backend, "c/") == []


@pytest.mark.slow
def test_a_listing_of_over_1000_objects_is_whole(backend):
    stored = sorted(f"many/{number % 3}/{number:04}" for number in range(1100))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: backend.put(name, [b""]), stored))
    assert names(backend, "many/") == stored


def test_delete_removes_one_object_and_may_be_repeated(backend):
    backend.put("d/x", [b"x"])
    backend.put("d/xy", [b"y"])
    for name in ("d/x", "d/x", "never/was"):
        backend.delete(name)
    assert names(backend) == ["d/xy"]


def test_the_probe_passes_and_leaves_nothing(backend):
    probe(backend)
    assert names(backend) == []
