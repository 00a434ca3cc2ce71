"""A routine gc reads what has changed since the last, and frees what a full one would."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from snapstore import Unavailable
from snapstore.collect import holders, plan
from tests.support.images import page, pages, patched
from tests.support.ledgers import assert_ledger_is_exact, ledger_of

pytestmark = pytest.mark.slow

CONTENT = pages(64)


@pytest.fixture(autouse=True)
def no_spot_checks(monkeypatch):
    monkeypatch.setattr(holders, "SPOT_CHECKS", 0)


def edit(site, store, branch, number, **options):
    return site.save_diff(store, branch, len(CONTENT), {0: page(1000 + number)}, **options).id


def edited(number):
    return patched(CONTENT, {0: page(1000 + number)})


def start(site, store, numbers):
    for number in numbers:
        store.fork("template", f"vm/{number}", owner="node")
        edit(site, store, f"vm/{number}", number, epoch=1)


def routine_gc(site):
    """On a node that has nothing cached. Returns the result, and the objects that it read."""
    cold = site.hooked()
    done = cold.gc()
    read = [name for verb, name in cold.backend.requests if verb == "get"]
    assert assert_ledger_is_exact(cold)
    return done, read


def test_it_reads_no_more_when_more_is_alive(bucket):
    store, reads = bucket.node(), []
    bucket.save(store, "template", CONTENT)
    for first, count in ((100, 3), (200, 40)):
        start(bucket, store, range(first, first + count))
        for number in range(first, first + count):
            with store.open(f"vm/{number}") as snapshot:
                snapshot.save_working_set({"mem": [0, 1]})
        bucket.location.put(f"bundles/{'0' * 32}.{'0' * 32}", [b"nobody's"])
        store.gc()
        start(bucket, store, [first - 1])
        edit(bucket, store, f"vm/{first}", first - 2, epoch=1)
        store.delete(f"vm/{first + 1}", epoch=1)
        bucket.location.put(f"bundles/{'0' * 32}.{'0' * 32}", [b"nobody's"])
        done, read = routine_gc(bucket)
        assert (done.snapshots, done.packs_deleted) == (1, 1)
        assert not any(name.startswith("bundles/") for name in bucket.location.objects)
        reads.append(len(read))
        assert bucket.restored(f"vm/{first + 2}") == edited(first + 2)
    assert reads[0] == reads[1]
    assert bucket.node().gc(full=True).freed_bytes == 0


def test_it_reads_no_more_when_a_history_is_longer(bucket):
    store, reads = bucket.node(), []
    bucket.save(store, "main", CONTENT)
    for length in (3, 40):
        for _ in range(length):
            bucket.save(store, "main", CONTENT)
        store.gc()
        bucket.save(store, "main", CONTENT)
        reads.append(len(routine_gc(bucket)[1]))
    assert reads[0] == reads[1]


def test_with_no_change_it_writes_nothing(bucket):
    store = bucket.node()
    bucket.save(store, "main", CONTENT)
    store.gc()
    before = dict(bucket.location.objects)
    assert not [name for name in routine_gc(bucket)[1] if name.startswith(("branches/", "snapshots/"))]
    assert bucket.location.objects == before


def test_a_rollback_to_another_branchs_snapshot_keeps_it(site):
    store = site.node()
    site.save(store, "mine", page(1))
    theirs = site.save(store, "theirs", CONTENT).id
    store.gc()
    store.rollback("mine", theirs)
    store.delete("theirs")
    assert store.gc().snapshots == 0
    assert site.restored("mine") == CONTENT
    assert not list(store.backend.list("live/changes/"))


def test_the_notice_of_a_rollback_that_ends_after_gc_is_left_for_the_next(bucket):
    store, writer, collector = bucket.node(), bucket.hooked(), bucket.hooked()
    bucket.save(store, "mine", page(1))
    theirs = bucket.save(store, "theirs", CONTENT).id
    stalled, collected, rollbacks = threading.Event(), threading.Event(), []
    writer.backend.before("swap", "branches/mine", lambda: (stalled.set(), collected.wait(20)))
    with ThreadPoolExecutor(1) as pool:

        def begin_rollback():
            rollbacks.append(pool.submit(writer.rollback, "mine", theirs))
            assert stalled.wait(20)

        collector.backend.before("list", "live/changes/", begin_rollback, skip=1)
        collector.gc()
        collected.set()
    assert [job.result() for job in rollbacks] == [theirs]
    store.delete("theirs")
    store.gc()
    assert bucket.restored("mine") == CONTENT


@pytest.mark.parametrize("verb", ["repair", "gc --full"])
def test_a_branch_that_was_put_back_by_hand_is_heeded_after(bucket, verb):
    store, objects = bucket.node(), bucket.location.objects
    bucket.save(store, "main", CONTENT)
    store.fork("main", "other")
    edit(bucket, store, "main", 1)
    backup = objects["branches/main"]
    store.forget("main", keep_last=1)
    store.gc()
    objects["branches/main"] = backup
    store.repair() if verb == "repair" else store.gc(full=True)
    store.delete("other")
    assert store.gc().snapshots == 0
    assert bucket.restored("main~1") == CONTENT


def test_a_save_whose_entry_was_lost_is_kept(bucket):
    store, objects = bucket.node(), bucket.location.objects
    bucket.save(store, "main", CONTENT)
    store.gc()
    edit(bucket, store, "main", 1)
    (entry,) = [name for name in objects if name.startswith("live/snapshots/")]
    del objects[entry]
    routine_gc(bucket)
    assert bucket.restored("main") == edited(1)


def test_a_lost_snapshot_that_was_copied_back_is_kept(bucket, directory):
    store, objects, backup = bucket.node(), bucket.location.objects, directory.node("backup")
    bucket.save(store, "other", page(1))
    before = set(objects)
    bucket.save(store, "main", CONTENT)
    store.copy("main", backup)
    store.gc()
    for name in [name for name in objects.keys() - before if name.startswith(("snap", "packs", "data"))]:
        del objects[name]
    store.delete("main")
    backup.copy("main", bucket.node())
    routine_gc(bucket)
    assert bucket.restored("main") == CONTENT


def test_it_frees_what_forget_released(site):
    store = site.node()
    site.save(store, "main", CONTENT)
    for number in range(3):
        edit(site, store, "main", number)
    store.gc()
    store.forget("main", keep_last=2)
    assert store.gc(dry_run=True).snapshots == store.gc().snapshots == 2
    assert [site.restored(rev) for rev in ("main~1", "main")] == [edited(1), edited(2)]


def test_a_spot_check_finds_a_release_that_left_no_notice(bucket, monkeypatch):
    store = bucket.hooked()
    bucket.save(store, "main", CONTENT)
    edit(bucket, store, "main", 1)
    store.gc()

    def fail():
        raise Unavailable("no answer")

    store.backend.before("put", "live/changes/", fail)
    assert len(store.forget("main", keep_last=1)) == 1 and store.backend.fired
    assert store.gc().snapshots == 0
    monkeypatch.setattr(holders, "SPOT_CHECKS", 1)
    assert store.gc().snapshots == 1


def test_waste_in_packs_that_unread_snapshots_use_is_thinned_once_it_adds_up(bucket):
    store = bucket.node()
    bucket.save(store, "large", pages(1000, "large"))
    for number in range(8):
        content = pages(40, number)
        bucket.save(store, f"parent/{number}", content)
        bucket.save(store, f"cousin/{number}", content[:4096])
    store.gc()
    thinned = []
    for number in range(8):
        store.delete(f"parent/{number}")
        thinned.append(routine_gc(bucket)[0].packs_thinned)
        assert sum(ledger_of(store).waste.values()) <= plan.MOST_WASTE * store.stats().stored_bytes
    assert thinned[0] == 0 and sum(thinned) >= 4
    for number in range(8):
        assert bucket.restored(f"cousin/{number}") == pages(40, number)[:4096]


@pytest.mark.parametrize("fault", ["damaged", "missing"])
def test_without_its_ledger_it_reads_everything(bucket, fault):
    store, objects = bucket.node(), bucket.location.objects
    bucket.save(store, "template", CONTENT)
    start(bucket, store, range(2))
    store.gc()
    (name,) = [name for name in objects if name.endswith(".ledger")]
    if fault == "damaged":
        objects[name] = b"junk"
        assert list(store.verify().damaged_objects) == [name]
    else:
        del objects[name]
    store.delete("vm/0", epoch=1)
    assert routine_gc(bucket)[0].snapshots == 1
    assert bucket.restored("vm/1") == edited(1) and not store.verify().damaged_objects


@pytest.mark.parametrize("seed", range(4))
def test_it_leaves_no_snapshot_and_no_whole_pack_to_a_full_gc(bucket, monkeypatch, seed):
    monkeypatch.setattr(plan, "MOST_WASTE", 9)
    store, rng, heads = bucket.node(), random.Random(seed), {"template": CONTENT}
    bucket.save(store, "template", CONTENT)
    for step in range(40):
        name, verb = rng.choice(sorted(heads)), rng.choice(["save", "save", "fork", "forget", "delete", "gc"])
        if verb == "save":
            parts = {rng.randrange(64): page(rng.randrange(20)) for _ in range(8)}
            bucket.save_diff(store, name, len(CONTENT), parts)
            heads[name] = patched(heads[name], parts)
        elif verb == "fork":
            store.fork(name, f"fork/{step}")
            heads[f"fork/{step}"] = heads[name]
        elif verb == "forget":
            store.forget(name, keep_last=rng.randint(1, 2))
        elif verb == "delete" and len(heads) > 1:
            store.delete(name)
            del heads[name]
        elif verb == "gc":
            routine_gc(bucket)
            left = store.gc(full=True, dry_run=True)
            assert (left.snapshots, left.packs_deleted) == (0, 0)
    routine_gc(bucket)
    assert {name: bucket.restored(name) for name in heads} == heads
