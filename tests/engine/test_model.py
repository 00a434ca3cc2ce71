"""Any sequence of operations, beside a plain model in memory."""

import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from tests.engine.conftest import new_site
from tests.support.images import PAGE, page, patched

PAGES = st.integers(0, 8).map(lambda tag: page(tag) if tag else bytes(PAGE))
IMAGES = st.builds(
    lambda some, tail: b"".join(some) + tail, st.lists(PAGES, min_size=1, max_size=20), st.binary(max_size=3)
)
CHOICE = st.integers(0, 1000)


class Model(RuleBasedStateMachine):
    def __init__(self, kind):
        super().__init__()
        self.site = new_site(Path(tempfile.mkdtemp()), kind)
        self.store = self.site.node("a")
        self.contents, self.heads, self.held = {}, {}, {}

    def teardown(self):
        for snapshot in set().union(*self.held.values()):
            assert self.site.restored(snapshot, self.store) == self.contents[snapshot]
        self.site.close()
        shutil.rmtree(self.site.folder)

    def branch(self, choice):
        return sorted(self.heads)[choice % len(self.heads)]

    def snapshot(self, choice):
        held = [
            snapshot for snapshot in self.contents if any(snapshot in some for some in self.held.values())
        ]
        return held[choice % len(held)]

    def point(self, branch, snapshot):
        self.heads[branch] = snapshot
        self.held.setdefault(branch, set()).add(snapshot)

    def saved(self, result, content):
        assert result.parent == self.heads.get(result.branch)
        self.contents[result.id] = content
        self.point(result.branch, result.id)

    @initialize(content=IMAGES)
    def start(self, content):
        self.saved(self.site.save(self.store, "main", content), content)

    @rule(choice=CHOICE, content=IMAGES, stage=st.booleans())
    def save(self, choice, content, stage):
        self.saved(self.site.save(self.store, self.branch(choice), content, stage=stage), content)

    @rule(choice=CHOICE, changes=st.dictionaries(CHOICE, PAGES, max_size=4), stage=st.booleans())
    def save_diff(self, choice, changes, stage):
        old = self.contents[self.heads[branch := self.branch(choice)]]
        count = -(-len(old) // PAGE)
        parts = {n % count: data[: len(old) - n % count * PAGE] for n, data in changes.items()}
        self.saved(self.site.save_diff(self.store, branch, len(old), parts, stage=stage), patched(old, parts))

    @rule(choice=CHOICE)
    def fork(self, choice):
        name = f"fork{len(self.heads)}"
        self.point(name, self.store.fork(self.snapshot(choice), name))

    @rule(choice=CHOICE, target_choice=CHOICE)
    def rollback(self, choice, target_choice):
        self.point(
            self.branch(choice), self.store.rollback(self.branch(choice), self.snapshot(target_choice))
        )

    @rule(choice=CHOICE)
    def restore(self, choice):
        branch = self.branch(choice)
        assert self.site.restored(branch, self.store) == self.contents[self.heads[branch]]

    @rule(old=CHOICE, new=CHOICE)
    def diff(self, old, new):
        before, after = (
            self.contents[self.snapshot(choice)].ljust(21 * PAGE, b"\0") for choice in (old, new)
        )
        ranges = self.store.diff(self.snapshot(old), self.snapshot(new))["mem"].ranges
        changed = [at for at in range(0, 21 * PAGE, PAGE) if before[at : at + PAGE] != after[at : at + PAGE]]
        assert [at for offset, length in ranges for at in range(offset, offset + length, PAGE)] == changed

    @rule(choice=CHOICE)
    def forget_and_collect(self, choice):
        branch = self.branch(choice)
        self.store.flush(branch)
        self.store.forget(branch, keep_last=1)
        self.held[branch] = {self.heads[branch]}
        self.store.gc()

    @rule()
    def lose_the_cache(self):
        shutil.rmtree(self.site.folder / "a-cache", ignore_errors=True)
        self.store = self.site.node("a")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["directory", "bucket"])
def test_the_store_matches_the_model(kind):
    quick = settings(max_examples=25, stateful_step_count=20, derandomize=True, deadline=None, database=None)
    run_state_machine_as_test(lambda: Model(kind), settings=quick)
