"""Branches, retention and ownership, judged by what can still be restored after gc."""

import pytest

from snapstore import Conflict, NotFound, Superseded
from tests.support.images import page, pages


def chain(site, store, branch, count):
    return [
        site.save(store, branch, pages(4, (branch, step)), labels={"step": str(step)}).id
        for step in range(count)
    ]


def alive(site, store, ids):
    store.gc()
    found = []
    for snapshot in ids:
        try:
            info = store.show(snapshot)
        except NotFound:
            continue
        assert any(
            site.restored(snapshot) == pages(4, (name, int(info.labels["step"]))) for name in ("a", "b")
        )
        found.append(snapshot)
    return found


def test_a_fork_keeps_its_history_when_its_parent_goes(site):
    store = site.node()
    ids = chain(site, store, "a", 4)
    store.fork("a~1", "by-name")
    store.fork(ids[1], "by-id")
    store.delete("a")
    assert alive(site, store, ids) == ids[:3]
    store.delete("by-name")
    assert alive(site, store, ids) == ids[:2]


def test_forgotten_snapshots_leave_stubs_that_history_reads_through(site):
    store = site.node()
    ids = chain(site, store, "a", 5)
    assert store.forget("a", keep_last=2, keep=[ids[0]]) == [ids[2], ids[1]]
    assert alive(site, store, ids) == [ids[0], *ids[3:]]
    assert [(entry.id, entry.retained) for entry in site.node().log("a")] == list(
        zip(ids[::-1], [True, True, False, False, True], strict=True)
    )
    assert site.node().resolve("a~4") == ids[0]
    with pytest.raises(NotFound, match="forgotten"):
        store.rollback("a", "a~2")


def test_keep_within_goes_by_age(bucket):
    store = bucket.hooked()
    old = chain(bucket, store, "a", 2)
    bucket.world.wall_s += 7200
    chain(bucket, store, "a", 2)
    assert store.forget("a", keep_within="1h") == old[::-1]


def test_a_rollback_can_be_undone_until_it_is_forgotten(site):
    store = site.node()
    ids = chain(site, store, "a", 3)
    store.rollback("a", "a~2")
    assert [(entry.id, entry.abandoned) for entry in store.log("a")] == [
        (ids[2], True),
        (ids[1], True),
        (ids[0], False),
    ]
    assert alive(site, store, ids) == ids
    store.rollback("a", ids[2])
    assert [entry.abandoned for entry in store.log("a")] == [False] * 3
    store.rollback("a", ids[1])
    store.forget("a", keep_last=1)
    assert alive(site, store, ids) == [ids[1]]


def test_a_pin_outlasts_its_branch(site):
    store = site.node()
    ids = chain(site, store, "a", 2)
    store.pin("a~1")
    with pytest.raises(Conflict, match="pinned"):
        store.delete(ids[0])
    store.delete("a")
    assert alive(site, store, ids) == ids[:1]
    store.unpin(ids[0])
    assert (alive(site, store, ids), store.stats().packs) == ([], 0)


def test_deleting_a_snapshot_releases_it_from_every_branch(site):
    store = site.node()
    ids = chain(site, store, "a", 3)
    store.fork("a", "fork")
    other = chain(site, store, "b", 3)
    store.delete(ids[1][:8])
    assert alive(site, store, ids + other) == [ids[0], ids[2], *other]


def test_only_the_owner_writes(site):
    old, new = site.node(), site.node()
    site.save(old, "a", page(0))
    first = old.take_over("a", "old")
    site.save(old, "a", page(1), epoch=first)
    with pytest.raises(Conflict, match="epoch"):
        new.take_over("a", "new", expect=first - 1)
    second = new.take_over("a", "new", expect=first)
    for epoch in (first, None):
        for write in (
            site.save,
            lambda s, b, _, **o: s.rollback(b, "a~1", **o),
            lambda s, b, _, **o: s.delete(b, **o),
        ):
            with pytest.raises(Superseded):
                write(old, "a", page(2), epoch=epoch)
    new.release("a", second)
    assert site.restored("a") == page(1)
    new.delete("a")
    site.save(new, "a", page(3))
    assert new.take_over("a", "again") > second


def test_gc_thins_to_about_a_fresh_store_and_a_dry_run_changes_nothing(site):
    store, content = site.node(), pages(400)
    site.save(store, "a", content)
    for step in range(1, 6):
        content = b"".join(
            page((step, n)) if n % 7 == step else content[n * 4096 : (n + 1) * 4096] for n in range(400)
        )
        site.save(store, "a", content)
    store.forget("a", keep_last=1)
    before, forecast = store.stats(), store.gc(dry_run=True)
    assert store.stats() == before
    done = store.gc()
    assert (done.snapshots, done.packs_thinned) == (forecast.snapshots, forecast.packs_thinned) == (5, 1)
    assert done.freed_bytes == pytest.approx(forecast.freed_bytes, rel=0.05)
    fresh = site.node(location=site.folder / "fresh")
    site.save(fresh, "a", content)
    assert store.stats().stored_bytes < 1.15 * fresh.stats().stored_bytes
    assert site.restored("a") == site.restored("a", store) == content
    assert site.save(store, "b", content).new_pages == 0


def test_records_change_only_by_compare_and_swap(site):
    records = site.node().records
    first = records.put("k/1", b"", expect=None)
    second = records.put("k/1", b"two", expect=first)
    for stale in (None, first):
        with pytest.raises(Conflict):
            records.put("k/1", b"lost", expect=stale)
    site.node().gc()
    assert records.list("k/") == [("k/1", b"two", second)]
    records.delete("k/1", expect=second)
    assert (records.get("k/1"), records.names()) == (None, [])
    assert records.put("k/1", b"", expect=None) != first


def test_copy_keeps_the_id_and_sends_only_what_is_lacking(site):
    source, target = site.node(), site.node(location=site.folder / "target")
    first = site.save(source, "a", pages(100), labels={"k": "v"})
    second = site.save_diff(source, "a", 100 * 4096, {3: page("new")})
    assert source.copy("a~1", target).new_bytes > 100 * 2048
    assert source.copy("a", target).new_bytes < 2 * 4096
    assert source.copy(second.id, target).new_bytes == 0
    assert target.show("a~1") == source.show(first.id)
    target.delete("a")
    target.gc()
    source.copy("a", target, branch="again")
    target.gc()
    assert site.restored(second.id, target) == site.restored("a")
