"""Hot pages in bundles: few requests when they are sound, and the right bytes when they are not."""

import random

import pytest

from snapstore import Store
from snapstore.formats import names
from snapstore.read import bundling
from tests.engine.hooked import Hooked
from tests.support.images import PAGE, page, pages, patched

CONTENT = pages(640)
HOT = random.Random(1).sample(range(640), 60)


@pytest.fixture(autouse=True)
def small_scale(monkeypatch):
    monkeypatch.setattr(bundling, "_TOLERATED_BYTES", 400 << 10)
    monkeypatch.setattr(bundling, "_FIRST_PART_BYTES", 60 << 10)


def stored(site, prefix):
    return [found.name for found in site.node().backend.list(prefix)]


def resumed(site, rev="main", hot=HOT):
    store = site.node()
    if not store.list():
        site.save(store, "main", CONTENT)
    with store.open(rev) as snapshot:
        snapshot.save_working_set({"mem": hot})
    return store


def cold_resume(bucket, content, expect="working set"):
    """Return the requests for tables, data and bundles. Afterwards every hot page must be on the node."""
    reader = bucket.node(location=Hooked(bucket.location))
    with reader.open("main", expect=expect) as snapshot:
        snapshot.prefetch(snapshot.working_set())
        image = snapshot.image("mem")
        made = [name.split("/")[0] for _, name in reader.backend.requests]
        assert all(image.read_nowait(n * PAGE, PAGE) == content[n * PAGE :][:PAGE] for n in HOT)
        assert image.read(0, len(content)) == content
    return [kind for kind in made if kind in ("packs", "data", "bundles")]


def test_a_resume_needs_nothing_but_the_bundle(bucket):
    resumed(bucket)
    assert cold_resume(bucket, CONTENT, "little") == ["bundles"] * 2


def test_a_page_outside_the_bundle_costs_one_request(bucket):
    resumed(bucket)
    reader, cold = bucket.hooked(), min(set(range(640)) - set(HOT))
    with reader.open("main") as snapshot:
        snapshot.prefetch(snapshot.working_set())
        reader.backend.requests.clear()
        assert snapshot.image("mem").read(cold * PAGE, PAGE) == CONTENT[cold * PAGE :][:PAGE]
        assert [name.split("/")[0] for _, name in reader.backend.requests] == ["data"]


def test_a_child_uses_its_ancestors_bundle_but_never_for_a_page_that_changed(bucket):
    store, parts = resumed(bucket), {number: page(("new", number)) for number in HOT[:5]}
    bucket.save_diff(store, "main", len(CONTENT), parts)
    assert "bundles" in cold_resume(bucket, patched(CONTENT, parts))
    resumed(bucket)
    assert len(stored(bucket, names.BUNDLES)) == 1


def test_a_guest_that_is_often_resumed_gets_another_bundle_only_now_and_then(bucket):
    store, counts = resumed(bucket), []
    for step in range(32):
        bucket.save_diff(store, "main", len(CONTENT), {0: page(step)})
        if step in (3, 30, 31):
            resumed(bucket, hot=[*HOT, *range(5, 640, 11)])
            counts.append(len(stored(bucket, names.BUNDLES)))
    assert counts == [1, 1, 2]


def test_pages_that_lie_together_get_no_bundle(site):
    resumed(site, hot=range(100, 300))
    assert stored(site, names.BUNDLES) == []


@pytest.mark.parametrize("place", [0, 40, 0.3, 0.99, "cut", "gone"])
def test_a_damaged_bundle_costs_only_time_and_repair_removes_it(bucket, place):
    store = resumed(bucket)
    (name,) = stored(bucket, names.BUNDLES)
    data = bytearray(store.backend.get(name, 0, 1 << 30))
    if place == "gone":
        store.backend.delete(name)
    else:
        if place == "cut":
            del data[len(data) // 2 :]
        else:
            data[int(place * len(data)) if place < 1 else place] ^= 1
        store.backend.put(name, [data])
    with bucket.node().open("main", expect="working set") as snapshot:
        snapshot.prefetch(snapshot.working_set())
        assert snapshot.image("mem").read(0, len(CONTENT)) == CONTENT
    report = store.verify()
    assert (list(report.damaged_objects), report.damaged_snapshots) == ([name] * (place != "gone"), {})
    store.repair()
    assert store.verify().ok
    resumed(bucket)
    assert cold_resume(bucket, CONTENT, "little") == ["bundles"] * 2


def test_an_outline_that_predates_a_thinning_costs_only_time(bucket):
    store, parts = resumed(bucket), {number: page(("new", number)) for number in range(200, 640)}
    before = stored(bucket, names.DATA)
    bucket.save_diff(store, "main", len(CONTENT), parts)
    store.forget("main", keep_last=1)
    store.gc()
    assert not set(before) & set(stored(bucket, names.DATA))
    cold_resume(bucket, patched(CONTENT, parts))


def test_gc_keeps_a_bundle_as_long_as_a_live_snapshot_inherits_it(site):
    store = resumed(site)
    (first,) = stored(site, names.BUNDLES)
    for step in range(5):
        site.save_diff(store, "main", len(CONTENT), {0: page(step)})
    store.forget("main", keep_last=1)
    store.gc()
    assert stored(site, names.BUNDLES) == [first]
    resumed(site, hot=sorted(set(range(640)) - set(HOT))[::9])
    for step in range(3):
        site.save_diff(store, "main", len(CONTENT), {1: page(step)})
    store.forget("main", keep_last=1)
    forecast = store.gc(dry_run=True)
    store.gc()
    assert forecast.freed_bytes > 60 * PAGE // 2
    assert len(stored(site, names.BUNDLES)) == 1 and first not in stored(site, names.BUNDLES)
    store.delete("main")
    store.gc()
    assert stored(site, names.BUNDLES) == stored(site, names.HINTS) == []


def test_gc_spares_a_bundle_whose_hint_is_yet_to_be_written(bucket):
    bucket.save(bucket.node(), "main", CONTENT)
    writer = bucket.hooked()
    writer.backend.before("put", names.HINTS, bucket.hooked().gc)
    with writer.open("main") as snapshot:
        snapshot.save_working_set({"mem": HOT})
    assert writer.backend.fired
    assert cold_resume(bucket, CONTENT, "little") == ["bundles"] * 2


def test_a_bundle_of_an_encrypted_store_shows_no_page(tmp_path):
    (tmp_path / "mem").write_bytes(CONTENT)
    with Store.init(tmp_path / "store", encrypt=True, key=bytes(range(32))) as store:
        store.save("main", {"mem": tmp_path / "mem"})
        with store.open("main") as snapshot:
            snapshot.save_working_set({"mem": HOT})
        (bundle,) = (tmp_path / "store/bundles").iterdir()
        assert CONTENT[HOT[0] * PAGE :][100:132] not in bundle.read_bytes()
        for data in (tmp_path / "store/data").iterdir():
            data.unlink()
        with store.open("main") as snapshot:
            snapshot.prefetch(snapshot.working_set())
            assert snapshot.image("mem").read(HOT[0] * PAGE, PAGE) == CONTENT[HOT[0] * PAGE :][:PAGE]
