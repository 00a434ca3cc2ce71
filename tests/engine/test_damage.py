"""Damage to a store or a cache gives the right bytes, or an error that names the object."""

import os
import random
import shutil

import pytest

from snapstore import Damaged, Store, WrongKey
from tests.support.images import PAGE, page, pages

CONTENT = pages(40)


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]


def only(objects, prefix):
    (name,) = [name for name in objects if name.startswith(prefix)]
    return name


@pytest.mark.slow
@pytest.mark.parametrize("key", [None, "ab" * 32])
def test_a_flipped_bit_in_any_stored_file(tmp_path, key):
    (image := tmp_path / "image").write_bytes(CONTENT)
    (tmp_path / "other").write_bytes(page(1))
    location, rng = tmp_path / "store", random.Random(1)
    with Store.init(location, encrypt=bool(key), key=key) as store:
        store.save("gone", {"mem": tmp_path / "other"})
        store.save("main", {"mem": image})
        store.delete("gone")
        store.gc()
        store.pin("main")
        store.records.put("record", b"value", expect=None)
        with store.open("main") as snapshot:
            snapshot.save_working_set({"mem": [1, 2]})
    shutil.copytree(location, tmp_path / "good")
    names = [str(path.relative_to(location)) for path in location.rglob("*") if path.is_file()]
    assert len({name.split("/")[0] for name in names}) == 11
    for name in names:
        good = (tmp_path / "good" / name).read_bytes()
        for at in {0, 4, 6, len(good) - 1, *rng.sample(range(len(good)), 3)}:
            (location / name).write_bytes(flipped(good, at))
            with Store(location, key=key) as store:
                try:
                    store.restore("main", {"mem": tmp_path / "out"})
                    assert (tmp_path / "out").read_bytes() == CONTENT
                except Damaged as error:
                    assert name in str(error)
                if name != "config":
                    assert name in store.verify().damaged_objects
            for mended in (name, "collector"):
                shutil.copy(tmp_path / "good" / mended, location / mended)


@pytest.mark.parametrize("prefix", ["packs/", "data/"])
def test_a_pack_deleted_behind_our_back(site, prefix):
    store = site.node()
    first = site.save(store, "main", CONTENT).id
    (name, _), *_ = store.backend.list(prefix)
    store.backend.delete(name)
    assert store.verify().damaged_snapshots == {first: [name]}
    site.save(store, "main", CONTENT)
    site.save(store, "other", CONTENT)
    assert site.restored("main") == site.restored("other") == CONTENT
    store.forget("main", keep_last=1)
    store.gc()
    assert store.verify().ok


def test_verify_names_only_the_snapshots_that_need_the_damage(bucket):
    store, objects = bucket.node(), bucket.location.objects
    first = bucket.save(store, "main", CONTENT).id
    name = only(objects, "data/")
    bucket.save(store, "main", CONTENT[16 * PAGE :])
    objects[name] = flipped(objects[name], 100)
    assert store.verify().damaged_snapshots == {first: [name]}
    lost = bucket.node().repair()
    assert (lost.mended_objects, list(lost.lost_snapshots)) == ([], [first])
    store.forget("main", keep_last=1)
    store.gc()
    assert store.verify().ok
    assert bucket.restored("main") == CONTENT[16 * PAGE :]


@pytest.mark.parametrize("harm", ["flip", "delete"])
@pytest.mark.parametrize("prefix", ["packs/", "data/", "snapshots/"])
def test_repair_from_the_cache(bucket, prefix, harm):
    objects = bucket.location.objects
    bucket.save(bucket.node("a"), "main", CONTENT)
    name = only(objects, prefix)
    good = objects.pop(name)
    if harm == "flip":
        objects[name] = flipped(good, 50)
    repaired = bucket.node("a").repair()
    assert (repaired.mended_objects, repaired.lost_objects) == ([name], {})
    assert bucket.restored("main") == CONTENT
    assert bucket.save(bucket.node(), "again", CONTENT).new_pages == 0


def test_repair_from_other_copies_mends_what_it_can(directory):
    store = directory.node()
    first = directory.save(store, "main", CONTENT).id
    (data,) = (directory.location / "data").iterdir()
    data.write_bytes(flipped(data.read_bytes(), 100))
    store.verify()
    directory.save(store, "half", CONTENT[: 8 * PAGE])
    assert list(store.repair().lost_snapshots) == [first]
    with store.open(first) as snapshot:
        assert snapshot.image("mem").read(0, 8 * PAGE) == CONTENT[: 8 * PAGE]
        with pytest.raises(Damaged):
            snapshot.image("mem").read(8 * PAGE, 1)
    directory.save(store, "rest", CONTENT[8 * PAGE :])
    assert store.repair().lost_objects == {}
    assert directory.restored(first) == CONTENT


@pytest.mark.parametrize("prefix", ["collector", "catalogues/"])
def test_the_collectors_own_objects_can_be_rebuilt(bucket, prefix):
    store, objects = bucket.node(), bucket.location.objects
    bucket.save(store, "main", page(1))
    bucket.save(store, "main", CONTENT)
    store.forget("main", keep_last=1)
    store.gc()
    objects[min(name for name in objects if name.startswith(prefix))] = b"junk"
    assert bucket.node().repair().lost_objects == {}
    bucket.node().gc()
    assert bucket.save(bucket.node(), "again", CONTENT).new_pages == 0
    assert bucket.restored("again") == CONTENT


def test_a_damaged_branch_can_be_deleted_and_forked_again(bucket):
    store = bucket.node()
    head = bucket.save(store, "main", CONTENT).id
    bucket.location.objects["branches/main"] = b"junk"
    store.delete("main")
    store.fork(head, "main")
    store.gc()
    assert bucket.restored("main") == CONTENT


HARMS = {
    "emptied": lambda data: b"",
    "halved": lambda data: data[: len(data) // 2],
    "flipped": lambda data: flipped(data, len(data) // 3),
}


@pytest.mark.parametrize("harm", HARMS)
def test_a_damaged_cache_is_fetched_again(bucket, harm):
    bucket.save(bucket.node("a"), "main", CONTENT)
    cache = bucket.folder / "a-cache"
    for file in cache.rglob("*"):
        if file.is_file() and (harm != "flipped" or file.parent.name != "ids"):
            file.write_bytes(HARMS[harm](file.read_bytes()))
    assert bucket.restored("main", bucket.node("a")) == CONTENT
    assert bucket.save(bucket.node("a"), "again", CONTENT).new_pages == 0
    healed = bucket.hooked("a")
    assert bucket.restored("again", healed) == CONTENT
    assert not [name for _, name in healed.backend.requests if name.startswith(("data/", "packs/"))]


def test_a_flipped_index_costs_only_the_pages_whose_entries_it_lost(directory):
    rng, content = random.Random(4), pages(600)
    directory.save(directory.node("a"), "main", content)
    for attempt in range(8):
        (index,) = directory.folder.glob("a-cache/*/ids/*")
        bad = index.read_bytes()
        for _ in range(6):
            bad = flipped(bad, rng.randrange(len(bad)))
        index.write_bytes(bad)
        assert directory.save(directory.node("a"), f"b{attempt}", content).new_pages < 100
        assert directory.restored(f"b{attempt}") == content


def test_a_cache_that_cannot_be_written_costs_nothing_but_time(bucket):
    store = bucket.node(cache="/dev/full/cache")
    bucket.save(store, "main", CONTENT)
    assert bucket.restored("main", store) == CONTENT


def test_the_cache_stays_within_its_size(bucket):
    store, cache = bucket.node("a", cache_size="2M"), bucket.folder / "a-cache"
    cache.mkdir()
    (cache / "not-ours").write_bytes(b"keep")
    for step in range(20):
        bucket.save(store, "main", content := os.urandom(300_000))
        assert sum(file.stat().st_blocks * 512 for file in cache.rglob("*") if file.is_file()) <= 2 << 20, (
            step
        )
    assert bucket.restored("main", store) == content
    assert (cache / "not-ours").read_bytes() == b"keep"


@pytest.mark.slow
def test_encryption_hides_pages_labels_and_records(tmp_path):
    secret = b"a secret that repeats. " * 20
    (image := tmp_path / "image").write_bytes(os.urandom(2000) + secret + os.urandom(2000))
    options = {"cache": tmp_path / "cache", "spool": tmp_path / "spool"}
    with Store.init(tmp_path / "store", encrypt=True, key="correct horse\n", **options) as store:
        store.save("main", {"mem": image}, labels={"a secret": "a secret"})
        store.save("main", {"mem": image}, stage=True)
        store.records.put("name", secret, expect=None)
    written = [file for file in tmp_path.rglob("*") if file.is_file() and file != image]
    assert not [file for file in written if b"a secret" in file.read_bytes()]
    for key, cause in ((None, "is encrypted"), ("wrong", "does not open")):
        with pytest.raises(WrongKey, match=cause):
            Store(tmp_path / "store", key=key).list()
    with Store(tmp_path / "store", key=b"\xef\xbb\xbfcorrect horse\r\n", **options) as store:
        store.copy("main", tmp_path / "second")
    with Store(tmp_path / "second", key="correct horse") as store, store.open("main") as snapshot:
        assert (store.encrypted, snapshot.image("mem").file().read()) == (True, image.read_bytes())
