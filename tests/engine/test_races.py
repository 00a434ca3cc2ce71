"""Each race forced in turn. In all of them, what was acknowledged restores exactly."""

from contextlib import suppress

import pytest

from snapstore import Conflict, Damaged, NotFound, PinLapsed, Unavailable
from tests.engine.conftest import new_site
from tests.simulation.world import Crash
from tests.support.images import PAGE, page, pages, patched

OLD = pages(40, "old")
KEPT = OLD[: 4 * PAGE] + pages(4, "kept")


def with_garbage(site):
    """Leave a forgotten snapshot, a pack to delete and a pack to thin, all known to node `w`."""
    writer = site.hooked("w")
    old = site.save(writer, "main", OLD).id
    site.save(writer, "gone", pages(4, "gone"))
    site.save(writer, "main", KEPT)
    writer.forget("main", keep_last=1)
    writer.delete("gone")
    return writer, old


def at_every_request(tmp_path):
    """Yield (site, n) for n = 0, 1, ... until the caller breaks."""
    for step in range(300):
        (tmp_path / str(step)).mkdir()
        yield new_site(tmp_path / str(step), "bucket"), step
    pytest.fail("the operation never ended")


def collect_and_check(site, **expected):
    for _ in range(2):
        assert {rev: site.restored(rev) for rev in expected} == expected
        site.hooked().gc(patience_s=0)
    assert site.hooked().verify().ok


@pytest.mark.slow
def test_dedup_from_a_stale_index_at_every_collector_step(tmp_path):
    content = OLD + pages(4, "gone")
    for site, step in at_every_request(tmp_path):
        (writer, _), collector = with_garbage(site), site.hooked()
        collector.backend.before("*", "", lambda: site.save(writer, "new", content), skip=step)  # noqa: B023
        collector.gc()
        if not collector.backend.fired:
            break
        collect_and_check(site, new=content, main=KEPT)
    assert step > 30


def test_gc_stops_before_deleting_while_another_node_reuses_the_pack(bucket):
    with_garbage(bucket)
    collector = bucket.hooked()
    collector.backend.before(
        "delete", "packs/", lambda: bucket.save(bucket.hooked(), "new", pages(4, "gone"))
    )
    assert collector.gc().packs_deleted == 1
    assert bucket.restored("new") == pages(4, "gone")


@pytest.mark.slow
@pytest.mark.parametrize("verb", ["save", "diff", "fork", "rollback", "pin"])
def test_a_writer_paused_beyond_every_timeout(tmp_path, verb):
    for site, step in at_every_request(tmp_path):
        writer, old = with_garbage(site)
        writer.backend.before("*", "", lambda: [site.hooked().gc(patience_s=0) for _ in "12"], skip=step)  # noqa: B023
        expected = {}
        with suppress(NotFound):
            if verb == "save":
                expected[site.save(writer, "new", OLD).id] = OLD
            elif verb == "diff":
                expected[site.save_diff(writer, "new", len(OLD), {0: page(0)}, parent=old).id] = patched(
                    OLD, {0: page(0)}
                )
            else:
                arguments = {"fork": (old, "new"), "rollback": ("main", old), "pin": (old,)}[verb]
                expected[getattr(writer, verb)(*arguments)] = OLD
        assert expected or verb != "save"
        collect_and_check(site, **expected)
        if not writer.backend.fired:
            break
    assert expected


@pytest.mark.slow
def test_two_collectors_and_one_paused_at_every_step(tmp_path):
    for site, step in at_every_request(tmp_path):
        (writer, _), paused = with_garbage(site), site.hooked()

        def meanwhile(site=site, writer=writer):
            site.hooked().gc(patience_s=0)
            site.save(writer, "new", OLD)
            site.hooked().gc(patience_s=0)

        paused.backend.before("*", "", meanwhile, skip=step)
        with suppress(Conflict):
            paused.gc()
        if not paused.backend.fired:
            break
        collect_and_check(site, new=OLD, main=KEPT)


def test_a_commit_against_an_abort_starts_over(bucket):
    writer, _ = with_garbage(bucket)
    writer.backend.before("swap", "branches/", lambda: bucket.hooked().gc(patience_s=0))
    saved = bucket.save(writer, "main", OLD)
    assert [entry.id for entry in writer.log("main") if entry.retained][0:1] == [saved.id]
    assert writer.backend.requests.count(("swap", "branches/main")) == 5
    collect_and_check(bucket, main=OLD)


def test_a_commit_during_a_paginated_listing(bucket):
    """The history hops to a name that the listing has passed, during both of gc's listings."""
    writer, collector = bucket.hooked(), bucket.hooked()
    first = bucket.save(writer, "c", OLD).id
    bucket.save(writer, "c", KEPT)
    for old, new in ("cb", "ba"):
        collector.backend.before(
            "get", f"branches/{old}", lambda o=old, n=new: (writer.fork(o, n), writer.delete(o))
        )
    collector.gc()
    assert collector.backend.fired
    collect_and_check(bucket, a=KEPT, **{first: OLD})


def test_a_fork_during_its_parents_deletion(bucket):
    writer, other = bucket.hooked(), bucket.hooked()
    bucket.save(other, "main", OLD)
    writer.backend.before("swap", "branches/fork", lambda: (other.delete("main"), other.gc(dry_run=True)))
    writer.fork("main", "fork")
    assert writer.backend.fired
    collect_and_check(bucket, fork=OLD)


def test_a_lazy_read_during_deletion_and_repacking(site):
    store = site.node()
    site.save(store, "main", OLD)
    site.save(store, "main", KEPT)
    with site.node().open("main") as snapshot:
        image = snapshot.image("mem")
        assert image.read(7 * PAGE, PAGE) == KEPT[7 * PAGE :]
        for table in store.backend.list("packs/"):
            snapshot._view.pages.store.table(table.name.removeprefix("packs/"))
        store.delete("main")
        assert store.gc().packs_thinned == 1
        assert image.read(0, len(KEPT)) == KEPT


def test_a_reader_whose_pin_lapsed_fails_loudly(bucket):
    store = bucket.hooked()
    bucket.save(store, "main", OLD)
    with bucket.hooked().open("main") as snapshot:
        store.delete("main")
        bucket.world.wall_s += 3600
        store.gc()
        with pytest.raises(PinLapsed):
            snapshot.image("mem").read(0, PAGE)


def test_a_lost_reply_then_412_is_recognised_by_the_nonce(bucket, monkeypatch):
    swap, rival = bucket.location.swap, bucket.hooked()

    def lose_reply(name, data, expected):
        version = swap(name, data, expected)
        if not name.startswith("branches/"):
            return version
        monkeypatch.undo()
        bucket.save(rival, "main", KEPT)
        raise Conflict("412 on the retry")

    monkeypatch.setattr(bucket.location, "swap", lose_reply)
    saved = bucket.save(bucket.hooked(), "main", OLD)
    assert rival.resolve("main~1") == saved.id
    collect_and_check(bucket, main=KEPT, **{saved.id: OLD})


def test_a_delayed_put_landing_after_deletion(bucket):
    writer, _ = with_garbage(bucket)
    tables = {name: data for name, data in bucket.location.objects.items() if name.startswith("packs/")}
    writer.gc()
    for name in tables.keys() - bucket.location.objects.keys():
        bucket.location.swap(name, tables[name], None)
    for node in (writer, bucket.hooked()):
        assert bucket.restored(bucket.save(node, f"new{id(node)}", pages(4, "gone")).id) == pages(4, "gone")
    assert writer.gc().packs_deleted == 1


def delayed_swap(bucket, write):
    """Have the write time out at its swap of a branch. Return a function that lets that swap arrive."""
    swap, delayed = bucket.location.swap, []

    def delay(name, *rest):
        if not name.startswith("branches/"):
            return swap(name, *rest)
        delayed.append((name, *rest))
        raise Unavailable("timed out")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Unavailable):
        patch.setattr(bucket.location, "swap", delay)
        write(bucket.hooked())
    return lambda: swap(*delayed[0])


def test_a_delayed_commit_landing_after_collection(bucket):
    arrive = delayed_swap(bucket, lambda store: bucket.save(store, "main", OLD))
    assert bucket.hooked().gc(patience_s=0).packs_deleted == 1
    with pytest.raises(Conflict):
        arrive()


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    site = new_site(tmp_path / "source", "bucket")
    site.save(store := site.hooked(), "main", KEPT)
    return store


def test_a_delayed_delete_does_not_undo_a_repeated_copy(bucket, source):
    source.copy("main", bucket.hooked())
    arrive = delayed_swap(bucket, lambda store: store.delete("main"))
    assert source.copy("main", bucket.hooked()).new_bytes == 0
    with suppress(Conflict):
        arrive()
    collect_and_check(bucket, main=KEPT)


def test_a_repeated_copy_starts_over_if_its_branch_is_deleted_meanwhile(bucket, source):
    source.copy("main", target := bucket.hooked())
    target.backend.before("swap", "branches/", lambda: bucket.hooked().delete("main"))
    source.copy("main", target)
    assert target.backend.fired
    collect_and_check(bucket, main=KEPT)


@pytest.mark.parametrize("verb", ["delete", "rollback"])
def test_a_delayed_swap_does_not_undo_a_rollback_to_the_head(bucket, verb):
    old, head = (bucket.save(bucket.hooked(), "main", content).id for content in (OLD, KEPT))
    arrive = delayed_swap(
        bucket, lambda store: store.delete("main") if verb == "delete" else store.rollback("main", old)
    )
    bucket.hooked().rollback("main", head)
    with suppress(Conflict):
        arrive()
    collect_and_check(bucket, main=KEPT)


@pytest.mark.slow
@pytest.mark.parametrize("verb", ["save", "gc"])
def test_a_crash_after_each_request(tmp_path, verb):
    for site, step in at_every_request(tmp_path):
        with_garbage(site)
        victim = site.hooked("w")

        def die(*_, victim=victim, step=step):
            if len(victim.backend.requests) > step:
                raise Crash

        victim.backend.always = die
        with suppress(Crash):
            victim.gc() if verb == "gc" else site.save(victim, "main", OLD)
            break
        head = site.restored("main")
        assert head in (KEPT, OLD)
        collect_and_check(site, main=head)
        site.hooked().delete("main")
        site.hooked().gc(patience_s=0)
        assert not [name for name in site.location.objects if name.startswith(("packs", "data", "pending"))]


def test_a_partial_batch_delete_is_finished_by_the_next_gc(bucket):
    writer, _ = with_garbage(bucket)

    def fail():
        raise Unavailable("503")

    writer.backend.before("delete", "data/", fail)
    with pytest.raises(Unavailable):
        writer.gc()
    assert writer.gc().packs_deleted == 1
    assert len(list(bucket.location.list("data/"))) == len(list(bucket.location.list("packs/"))) == 2
    assert bucket.restored("main") == KEPT


@pytest.mark.parametrize("root", ["branches/main", "snapshots/"])
def test_an_unreadable_root_stops_gc(bucket, root):
    writer, _ = with_garbage(bucket)
    name = root if root.startswith("b") else root + writer.resolve("main")
    objects = bucket.location.objects
    good, objects[name] = objects[name], objects[name][:-1]
    before = dict(objects)
    with pytest.raises(Damaged, match=name):
        bucket.hooked().gc()
    assert objects == before
    objects[name] = good
    collect_and_check(bucket, main=KEPT)


def test_of_two_racing_saves_the_loser_is_told(site):
    store, rival = site.node(), site.node()
    with pytest.raises(Conflict, match="another writer moved"):
        site.save(store, "main", OLD, progress=lambda *_: site.save(rival, "main", KEPT))
    assert site.restored("main") == KEPT


def test_deleting_a_branch_that_comes_and_goes_releases_nothing_of_other_branches(bucket):
    other, deleter = bucket.node(), bucket.hooked()
    old = bucket.save(other, "main", OLD).id
    bucket.save(other, "main", KEPT)
    deleter.backend.before("get", "branches/brief", lambda: other.fork(old, "brief"), skip=1)
    deleter.backend.before("list", "pins/", lambda: other.delete("brief"))
    with pytest.raises(NotFound, match="no branch or snapshot 'brief'"):
        deleter.delete("brief")
    other.gc()
    assert bucket.restored("main~1") == OLD
