import os

import pytest

from snapstore import Conflict, NoSpace, NotFound, Unavailable
from tests.simulation.world import Crash
from tests.support.images import PAGE, page, pages, patched

BASE = pages(8)
CHANGES = [{1: page("x"), 2: bytes(PAGE)}, {2: page("y"), 7: page("z")}]
STATES = [patched(BASE, CHANGES[0]), patched(BASE, CHANGES[0] | CHANGES[1])]


def stage_both(site, store):
    site.save(store, "main", BASE)
    return [site.save_diff(store, "main", len(BASE), parts, stage=True).id for parts in CHANGES]


def test_staged_snapshots_read_on_their_node_and_keep_their_ids(site):
    store = site.node("a")
    ids = stage_both(site, store)
    assert [entry.staged for entry in store.log("main")] == [True, True, False]
    assert store.show("main").staged and store.branch("main").staged
    assert [site.restored(snapshot, store) for snapshot in ids] == STATES
    assert site.restored("main") == BASE
    restarted = site.node("a", cache=site.folder / "another-cache")
    assert [flushed.id for flushed in restarted.flush()] == ids
    assert [site.restored(snapshot) for snapshot in ids] == STATES
    assert not store.show("main").staged
    assert list(store.backend.list("pins/")) == []
    assert [path for path in (site.folder / "a-spool").glob("*/*") if path.is_dir()] == []


def test_a_reader_outlives_the_flush_of_what_it_reads(site):
    store = site.node()
    stage_both(site, store)
    with store.open("main") as snapshot:
        store.flush()
        store.delete("main")
        store.gc()
        assert snapshot.image("mem").read(0, len(BASE)) == STATES[1]


def test_the_base_is_pinned_and_a_moved_branch_gets_a_rescue(site):
    store, other = site.node(), site.node()
    ids = stage_both(site, store)
    site.save(other, "main", pages(8, "rival"))
    other.forget("main", keep_last=1)
    other.gc()
    flushed = store.flush()
    assert {(one.branch, one.rescued_from) for one in flushed} == {(f"rescue/main-{ids[0][:8]}", "main")}
    other.gc()
    assert [site.restored(f"{flushed[0].branch}~{back}") for back in (1, 0)] == STATES
    assert site.restored("main") == pages(8, "rival")


def test_a_superseded_owner_flushes_only_to_a_rescue(site):
    store = site.node()
    site.save(store, "main", BASE)
    site.save_diff(store, "main", len(BASE), CHANGES[0], stage=True, epoch=store.take_over("main", "old"))
    site.node().take_over("main", "new")
    assert site.restored(store.flush()[0].branch) == STATES[0]
    assert site.restored("main") == BASE


def test_staging_goes_on_while_the_store_is_down(bucket):
    store = bucket.hooked()
    stage_both(bucket, store)

    def down(*_):
        raise Unavailable("down")

    store.backend.always = down
    bucket.save_diff(store, "main", len(BASE), {0: page("offline")}, stage=True)
    with pytest.raises(Unavailable):
        store.flush()
    store.backend.always = None
    assert len(store.flush()) == 3
    assert bucket.restored("main") == patched(STATES[1], {0: page("offline")})


@pytest.mark.slow
def test_a_flush_that_dies_at_any_request_can_be_run_again(bucket):
    for survived in range(200):
        store = bucket.hooked(f"n{survived}")
        ids = stage_both(bucket, store)
        store.backend.requests.clear()

        def die(*_, store=store, survived=survived):
            if len(store.backend.requests) > survived:
                raise Crash

        store.backend.always = die
        try:
            store.flush()
            break
        except Crash:
            restarted = bucket.hooked(f"n{survived}")
        if survived % 2:
            restarted.gc(patience_s=0)
        assert not any(flushed.rescued_from for flushed in restarted.flush())
        assert [bucket.restored(snapshot) for snapshot in ids] == STATES
        assert list(bucket.location.list("pins/")) == []
        restarted.delete("main")
    assert 10 < survived < 199


def test_a_plain_save_and_a_fork_flush_first(site):
    store = site.node()
    stage_both(site, store)
    store.fork("main", "fork")
    site.save(store, "main", pages(8, "staged whole"), stage=True)
    store.save("main", {"disk": site.file(b"disk")}, keep=["mem"], stage=True)
    site.save(store, "main", BASE, drop=["disk"])
    assert (site.restored("fork"), site.restored("main~1")) == (STATES[1], pages(8, "staged whole"))


def test_the_spool_is_bounded(site):
    store = site.node(spool_size="1M")
    site.save(store, "main", os.urandom(700_000), stage=True)
    with pytest.raises(NoSpace, match="spool is full"):
        site.save(store, "main", os.urandom(700_000), stage=True)
    assert len(store.flush()) == 1


def test_of_two_racing_stages_the_loser_is_told(site):
    store = site.node("a")
    site.save(store, "main", BASE)
    with pytest.raises(Conflict, match="staged"):
        rival = lambda *_: site.save(site.node("a"), "main", STATES[1], stage=True)  # noqa: E731
        site.save(store, "main", STATES[0], stage=True, progress=rival)
    store.flush()
    assert site.restored("main") == STATES[1]


def test_deleting_a_branch_discards_what_is_staged_and_a_lost_node_can_be_unpinned(site):
    store = site.node()
    stage_both(site, store)
    with pytest.raises(NotFound, match="only staged"):
        site.node().unpin("main")
    site.node().unpin("main", force=True)
    store.delete("main")
    assert (store.flush(), store.list(), store.gc().snapshots) == ([], [], 1)
