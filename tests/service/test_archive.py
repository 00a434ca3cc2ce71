"""Retention and the archive, against a plain model of a history, through crashes."""

import asyncio
import contextlib
import itertools
import random
from types import SimpleNamespace

import pytest

from lifecycle import clock
from lifecycle.records import archive, checkpoints, thinning
from lifecycle.records.models import MAX_COMMAND, CheckpointEntry
from lifecycle.records.records import Records
from lifecycle.records.timeline import Timeline
from lifecycle.sandbox import retention
from lifecycle.settings import DEFAULT_TIERS, NodeSettings, Tier
from snapstore.errors import Conflict, Unavailable
from snapstore.limits import MAX_RECORD_BYTES
from snapstore.results import Record
from tests.service.test_rules import record

HOUR, DAY = 3600, 86400


class FailingRecords:
    """A write may fail before it lands, or after."""

    def __init__(self, rng):
        self.rng, self.chance, self.values, self.versions = rng, 0, {}, itertools.count()

    def get(self, name):
        return self.values.get(name)

    def put(self, name, value, *, expect):
        if (self.values[name].version if name in self.values else None) != expect:
            raise Conflict(name)
        self.fail()
        self.values[name] = Record(name, value, str(next(self.versions)))
        self.fail()
        return self.values[name].version

    def delete(self, name, *, expect):
        self.fail()
        del self.values[name]

    def names(self, prefix="", **_):
        return [name for name in self.values if name.startswith(prefix)]

    def fail(self):
        if self.rng.random() < self.chance:
            raise Unavailable("crashed")


@pytest.fixture
def now():
    moment = SimpleNamespace(s=1e9)
    token = clock.current.set(SimpleNamespace(time=lambda: moment.s))
    yield moment
    clock.current.reset(token)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_history_stays_what_a_plain_model_says(seed, now, monkeypatch, tmp_path):
    for module, name, value in [
        (archive, "BATCH_ENTRIES", 8),
        (retention, "ARCHIVE_AT", 6),
        (retention, "RECENT", 2),
    ]:
        monkeypatch.setattr(module, name, value)
    rng, held, compared = random.Random(seed), [], []
    stored = FailingRecords(rng)
    store = SimpleNamespace(forget=lambda branch, keep, **_: held.append(set(keep)))
    settings = NodeSettings("", "", tmp_path, keep_history=(Tier(0, 60), Tier(5, 150)))
    parents, labels, times, name = {"template": None}, {}, {"template": 0}, record().id
    kept, first = ["template"], record()
    first.head = first.checkpoints[0].id = "template"

    async def story():
        await Records(stored).sandboxes.put(name, first, None)
        most = 0
        for step in range(220):
            now.s += 1
            # A new node each time, so that nothing is remembered.
            records = Records(stored)
            rules, current = retention.Retention(store, records, settings), await records.sandboxes.get(name)
            await rules.check_format()
            entry = await Timeline(records, current.record).find(rng.choice(kept))
            changed, act = current.record.model_copy(deep=True), rng.random()
            if act < 0.75:
                new = f"{rng.getrandbits(64):016x}"
                parents[new], times[new] = changed.head, now.s
                checkpoints.add(
                    changed, CheckpointEntry(id=new, parent=changed.head, time=now.s, kind="command")
                )
                kept.append(new)
            elif act < 0.83:
                checkpoints.add(changed, entry)
            elif act < 0.92:
                label = rng.choice("xyz")
                labels.update({k: None for k, v in labels.items() if v == entry.id} | {label: entry.id})
                checkpoints.put(changed, entry.model_copy(update={"label": label}))
            elif entry.id != changed.head:
                checkpoints.put(changed, entry)
                checkpoints.remove(changed, entry.id)
                kept.remove(entry.id)
                labels.update({k: None for k, v in labels.items() if v == entry.id})
            rules.trim(changed)
            current = await records.sandboxes.put(name, changed, current.version)
            stored.chance = 0.15
            with contextlib.suppress(Unavailable):
                await rules.tidy_stored(current, None)
                assert len((await records.sandboxes.get(name)).record.checkpoints) < 16
            stored.chance = 0
            timeline = Timeline(Records(stored), (await records.sandboxes.get(name)).record)
            await compare(timeline, step % 10 == 0)
            most = max(most, len(timeline.record.archive))
        assert most > 3 and any(now.s - times[old] > 150 for old in times.keys() - kept)
        assert compared, "the branch was never told what to keep"
        await records.archive.clear(timeline.record)
        assert list(stored.values) == [f"sandboxes/{name}"]

    async def compare(timeline, thoroughly):
        entries = await timeline.all()
        ids = [entry.id for entry in entries]
        for thinned in set(kept) - set(ids):
            assert now.s - times[thinned] >= 60 and thinned not in (*labels.values(), timeline.record.head)
            kept.remove(thinned)
        assert ids == kept and len(timeline) == len(kept)
        if held:
            assert held[-1] == set(kept)
            compared.append(held[-1])
        held.clear()
        assert {e.label: e.id for e in entries if e.label} == {k: v for k, v in labels.items() if v}
        if thoroughly:
            for entry in entries:
                before = parents[entry.id]
                while before and before not in kept:
                    before = parents[before]
                assert getattr(await timeline.previous(entry), "id", None) == before
            paged, size = [], rng.randint(1, 12)
            while page := await timeline.page(size, paged[-1].number if paged else None):
                assert len(page) == min(size, len(entries) - len(paged))
                paged += page
            assert paged == entries[::-1]

    asyncio.run(story())


def entries_at(times, **fields):
    return [
        CheckpointEntry(
            id=str(n), number=n, time=time, kind="automatic", **{"previous": n - 1 or None, **fields}
        )
        for n, time in enumerate(times, 1)
    ]


def test_the_default_keeps_all_for_a_day_then_hours_then_days(now):
    now.s = 100 * DAY
    entries = entries_at(range(60 * DAY + 600, 100 * DAY, 1200))
    entries[0].label, entries[2000].forks = "first", ("child",)
    doomed, next_change = thinning.aged(entries, DEFAULT_TIERS, now.s)
    gone = {entry.id for entry in doomed}
    left = [entry for entry in entries if entry.id not in gone]
    ages = [(now.s - entry.time) / DAY for entry in left]
    counts = [sum(low <= age < high for age in ages) for low, high in ((0, 1), (1, 7), (7, 30), (30, 99))]
    assert counts == [72, 6 * 24, 23 + 1, 1] and next_change == now.s + 600
    assert thinning.aged(left, DEFAULT_TIERS, now.s)[0] == []
    # However long it is paused, it keeps what the newest ten would have.
    assert len(left) - len(thinning.aged(left, DEFAULT_TIERS, now.s + 999 * DAY)[0]) == 10 + 1


def test_thinning_comes_back_when_one_of_the_newest_will_take_an_older_ones_place():
    tiers, entries = (Tier(0, HOUR), Tier(DAY, float("inf"))), entries_at([0, *range(HOUR, HOUR + 10)])
    assert thinning.aged(entries, tiers, HOUR + 10) == ([], 2 * HOUR)
    assert thinning.aged(entries, tiers, 2 * HOUR) == (entries[:1], float("inf"))


def test_the_oldest_abandoned_lines_go_before_the_store_refuses_a_rollback(now):
    entries = entries_at([0] * (thinning.MAX_LINES + 5), previous=1)
    entries[0].previous, entries[2].previous, entries[3].label = None, 2, "kept"
    assert [entry.number for entry in thinning.crowded_lines(entries, head="x")] == [3, 2, 5]


def test_a_batch_of_the_longest_commands_fits_in_a_record():
    fields = {"command": "\x01" * MAX_COMMAND, "forks": ("a" * 20,) * 20, "parent": "f" * 32}
    batch = archive.Batch(entries=entries_at([1e9] * archive.BATCH_ENTRIES, **fields))
    assert len(batch.encode()) < MAX_RECORD_BYTES and archive.Batch.decode("b", batch.encode()) == batch
