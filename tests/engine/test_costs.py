"""What must not grow with depth or size, counted in requests."""

import random
import statistics

import pytest

from tests.support.images import PAGE, page, pages, patched


def requests_of(site, action):
    store = site.hooked()
    action(store)
    return store.backend.requests


def read_a_page(store):
    with store.open("main") as snapshot:
        assert snapshot.image("mem").read(0, PAGE) == page("/0")


def test_open_fork_and_rollback_cost_the_same_at_any_depth(bucket):
    writer, counts = bucket.hooked(), []
    first = bucket.save(writer, "main", pages(64)).id
    for more in (2, 60):
        for step in range(more):
            head = bucket.save_diff(writer, "main", 64 * PAGE, {1 + step: page(step + more)}).id
        actions = (
            read_a_page,
            lambda s, m=more: s.fork("main", f"fork{m}"),
            lambda s: s.rollback("main", first),
        )
        made = [requests_of(bucket, action) for action in actions]
        assert not [
            one
            for some in made
            for one in some
            if one[0] == "list" or (one[0] != "get" and "data/" in one[1])
        ]
        counts.append(list(map(len, made)))
        writer.rollback("main", head)
    assert counts[0] == counts[1]


def test_a_delta_save_never_lists_and_takes_at_most_twelve_requests(bucket):
    writer = bucket.hooked("w")
    for step in range(6):
        bucket.save(writer, "main", pages(64, step))
    for name in ("w", "cold"):
        store = bucket.hooked(name)
        saved = bucket.save_diff(store, "main", 64 * PAGE, {1: page(name), 2: page("5/9")})
        assert saved.new_pages == 2  # One new page and one of the map: the other was in the parent.
        assert not [name for verb, name in store.backend.requests if verb == "list"]
        assert name == "cold" or len(store.backend.requests) <= 12


def test_a_node_fetches_only_the_tables_that_are_new_to_it(bucket):
    for step in range(3):
        bucket.save(bucket.hooked("a"), f"a{step}", pages(8, step))
        other = bucket.hooked("b")
        assert bucket.save(other, f"b{step}", pages(8, step)).new_pages == 0
        assert sum(name.startswith("packs/") for verb, name in other.backend.requests if verb == "get") == 1


def busy(step, lasting):
    """A checkpoint as guests make them: a few pages that last, among many that the next one overwrites."""
    return {number: page((step, number)) for number in (*lasting, *range(580, 600))}


def tables_read(bucket, content):
    reader = bucket.hooked()
    with reader.open("main") as snapshot:
        assert snapshot.image("mem").read(0, len(content)) == content
    return sum(name.startswith("packs/") for _, name in reader.backend.requests)


@pytest.mark.slow
def test_a_working_set_is_inherited_and_kept_together(bucket):
    writer, rng, content = bucket.hooked(), random.Random(1), pages(600)
    first = bucket.save(writer, "main", content).id
    hot = list(range(0, 560, 2))
    for step in range(100):
        if step == 1:  # After its child, as when a VM is checkpointed soon after it resumes.
            with writer.open(first) as snapshot:
                snapshot.save_working_set({"mem": [*hot, 10**6]})
        # So many cold pages last that there is no credit to merge them all.
        parts = busy(step, [rng.choice(hot), *rng.sample(range(1, 560, 2), 20)])
        bucket.save_diff(writer, "main", len(content), parts)
        content = patched(content, parts)
    writer.forget("main", keep_last=1)
    writer.gc()
    reader = bucket.hooked()
    with reader.open("main") as snapshot:
        image = snapshot.image("mem")
        assert image.read_nowait(0, PAGE) is None
        assert list(snapshot.working_set()["mem"]) == hot
        snapshot.prefetch(snapshot.working_set())
        assert sum(name.startswith("data/") for _, name in reader.backend.requests) < 16
        assert all(image.read_nowait(n * PAGE, PAGE) == content[n * PAGE : (n + 1) * PAGE] for n in hot)
    assert bucket.restored("main") == content


@pytest.mark.slow
@pytest.mark.parametrize("way", ["diff", "whole", "staged"])
def test_small_packs_are_merged_however_they_were_saved(bucket, way):
    writer, content = bucket.hooked(), pages(600)
    bucket.save(writer, "main", content)
    for step in range(96):
        content = patched(content, parts := busy(step, [step]))
        if way == "whole":
            bucket.save(writer, "main", content)
        else:
            bucket.save_diff(writer, "main", len(content), parts, stage=way == "staged")
    writer.flush()
    assert tables_read(bucket, content) <= 8


@pytest.mark.slow
def test_merges_add_a_bounded_share_of_bytes_even_when_every_page_lasts(bucket):
    writer, content = bucket.hooked(), pages(600)
    bucket.save(writer, "main", content)
    added = []
    for step in range(140):
        parts = {number: page(("new", number)) for number in range(4 * step, 4 * step + 4)}
        added.append(bucket.save_diff(writer, "main", len(content), parts).new_bytes)
        content = patched(content, parts)
    own = len(added) * statistics.median(added)
    assert 1.05 * own < sum(added) < 1.3 * own
    assert tables_read(bucket, content) < 130


def test_a_damaged_pack_does_not_stop_the_save_that_would_merge_it(directory):
    store, content = directory.node(), pages(600)
    directory.save(store, "main", content)
    for step in range(16):
        before = set(directory.location.glob("data/*"))
        directory.save_diff(store, "main", len(content), busy(step, [step]))
        if step == 11:
            (lost,) = set(directory.location.glob("data/*")) - before
        if step == 14:
            held = lost.read_bytes()
            lost.unlink()
        content = patched(content, busy(step, [step]))
    lost.write_bytes(held)
    assert directory.restored("main") == content
