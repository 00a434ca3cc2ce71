"""Writers, readers and collectors on one store, beside a model of what must survive.

`python -m tests.simulation.scenario FIRST COUNT` runs many seeds.
"""

import gc
import os
import shutil
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import closing, contextmanager
from functools import lru_cache, partial
from pathlib import Path
from unittest.mock import patch

from snapstore import Conflict, NotFound, Store, Unavailable
from snapstore.backends.objects import create_config
from snapstore.collect import holders, plan
from snapstore.formats import names
from snapstore.formats.branch import Branch
from snapstore.formats.snapshot import STUB_SIZES
from snapstore.refs import snapshots
from tests.simulation.roles import RECORD_NAMES, Owner, keeper, upgrader
from tests.simulation.world import Crash, ReadOnly, SeededHost, World
from tests.support.images import patched, write_sparse
from tests.support.ledgers import assert_ledger_is_exact
from tests.support.memory import MemoryBackend

PAGE = 4096
IMAGE_PAGES = 6
PALETTE = [bytes([shade]) * PAGE for shade in range(14)]
WRITER_STEPS = 7
ON_A_BRANCH = [
    "save",
    "save",
    "diff",
    "stage",
    "share",
    "copy",
    "rollback",
    "rollback",
    "forget",
    "forget",
    "delete",
    "delete",
    "flush",
]
STARTING_ONE = ["save", "branch off", "copy", "fork", "fork", "hop", "hop"]
CASTS = ["writers", "writers", "writers", "owners", "owners", "forkers", "keepers", "all"]
STARTS = ["format 2", "format 2", "format 2", "upgrade", "upgrade", "format 1"]


class Scenario:
    def __init__(self, seed, folder, cast=None, start=None):
        self.world = world = World(seed)
        self.random = world.random
        self.folder = folder
        self.cast = cast or self.random.choice(CASTS)
        self.start = start or self.random.choice(STARTS)
        self.done = Counter()
        self.contents = []
        self.parents = {}
        self.must_keep = defaultdict(set)
        """By holder: acknowledged snapshots that nobody has begun to release."""
        self.last_checked = {}, set()
        self.catalogues_checked = set()
        self.kills = 0
        self.dropped = set()
        self.acknowledged_values = set()
        create_config(world.store, None, 2 if self.start == "format 2" else 1)
        self.admin = self.open(world.store, "admin")
        self.elsewhere = self.open(MemoryBackend(), "elsewhere")
        self.elsewhere._connect(create=True)
        self.foreign = [self.save_full(self.elsewhere, "far", "elsewhere").id for _ in range(2)]
        for name in ("a0", "b0", "shared"):
            self.must_keep[name].add(self.save_full(self.admin, name, "admin").id)
        if self.start == "format 2" and self.random.random() < 0.7:
            self.admin.gc()  # So that the first gc has a ledger to go by.
        if self.cast not in ("writers", "all"):
            for name in ("a0", "b0"):  # So that the first gc has work to do.
                self.must_keep[name].clear()
                self.admin.delete(name)

    def open(self, backend, node, actor=None):
        store = Store(backend, cache=f"{self.folder}/{node}-cache", spool=f"{self.folder}/{node}-spool")
        store._host = SeededHost(self.world, actor)
        return store

    def label(self, content):
        self.contents.append(content)
        return {"content": str(len(self.contents) - 1)}

    def save_full(self, store, branch, node, **options):
        content = b"".join(self.random.choices(PALETTE, k=IMAGE_PAGES))
        with open(path := self.image_path(node), "wb") as file:
            file.write(content)
        saved = store.save(branch, {"mem": path}, labels=self.label(content), **options)
        self.parents[saved.id] = saved.parent
        return saved

    def content_of(self, info):
        return self.contents[int(info.labels["content"])]

    def image_path(self, node):
        return Path(self.folder, f"{node}-image")

    def changed(self, content):
        """Return two new pages by number, and the content with them."""
        parts = {page: self.random.choice(PALETTE) for page in self.random.sample(range(IMAGE_PAGES), 2)}
        return parts, patched(content, parts)

    def save_diff(self, store, branch, node, parent, **options):
        base = store.show(parent)
        parts, content = self.changed(self.content_of(base))
        path, labels = write_sparse(self.image_path(node), len(content), parts), self.label(content)
        saved = store.save(branch, {"mem": path}, diff=["mem"], parent=base.id, labels=labels, **options)
        self.parents[saved.id] = saved.parent
        return saved

    def assert_exact(self, snapshot):
        expected = self.content_of(snapshot.info)
        assert snapshot.image("mem").read(0, IMAGE_PAGES * PAGE) == expected, snapshot.id

    def check(self, revs, node="checker"):
        """Read from the store alone, and from a node's spool, with nothing running meanwhile."""
        if node == "checker":  # It would find the same again in a store that has not changed.
            if self.world.store.objects != self.last_checked[0]:
                self.last_checked = dict(self.world.store.objects), set()
            revs = set(revs) - self.last_checked[1]
            self.last_checked[1].update(revs)
        if not revs:
            return
        with closing(self.open(ReadOnly(self.world.store), node)) as store:
            for rev in sorted(revs):
                try:
                    with store.open(rev) as snapshot:
                        self.assert_exact(snapshot)
                except Exception as error:
                    raise AssertionError(f"{rev} is retained, but: {error}") from error
                self.done["restore checked"] += 1

    def check_every_snapshot(self):
        """Anyone may fork a snapshot that can be opened, so none may outlive its pages."""
        node = self.admin._connect()
        state = node.handshake.read()[0]
        self.check(set(node.snapshots.ids()) - state.doomed.keys())
        if state.catalogue not in self.catalogues_checked:
            self.catalogues_checked.add(state.catalogue)
            self.done["ledger checked"] += assert_ledger_is_exact(self.admin)

    def assert_all_is_listed(self):
        """Compare the listings with what is there by name."""
        node = self.admin._connect()
        for name in set(node.branches.scan()) - {branch.name for branch in self.admin.list()}:
            raise AssertionError(f"branch {name} is not listed")
        listed = self.admin.records.names()
        for name in RECORD_NAMES:
            record = self.admin.records.get(name)
            # Only a write that crosses the upgrade, and then fails, can leave a record without an entry.
            if record and (self.start != "upgrade" or record.value in self.acknowledged_values):
                assert name in listed, f"record {name} is not listed"
            assert record or name not in listed

    def release(self, holder, node):
        self.check(self.must_keep.pop(holder, ()), node)

    def any_snapshot(self):
        return self.random.choice(list(self.parents)[-10:])

    def ancestry(self, snapshot):
        return {snapshot, *self.ancestry(self.parents.get(snapshot))} if snapshot else set()

    @contextmanager
    def attempt(self, actor, verb):
        """Refusals and silence are in order. Damage never is: nothing here damages an object."""
        try:
            yield
            self.done[verb] += 1
        except (Conflict, NotFound, Unavailable):
            self.done["refused"] += 1
        except Crash:
            actor.dead = False
            actor.store = self.open(actor, actor.name, actor)

    def writer(self, actor):
        actor.store = self.open(actor, actor.name, actor)
        for _ in range(WRITER_STEPS):
            mine, other = self.random.sample([f"{actor.name}0", f"{actor.name}1"], 2)
            exists = self.admin._connect().branches.read(mine).branch.line
            with self.attempt(actor, verb := self.random.choice(ON_A_BRANCH if exists else STARTING_ONE)):
                self.write(actor.store, actor.name, verb, mine, other)

    def write(self, store, me, verb, mine, other):
        if verb == "save":
            acknowledged = self.save_full(store, mine, me).id
        elif verb == "share":
            acknowledged, mine = self.save_full(store, "shared", me).id, "shared"
        elif verb in ("diff", "stage"):
            acknowledged = self.save_diff(store, mine, me, mine, stage=verb == "stage").id
        elif verb == "branch off":
            acknowledged = self.save_diff(store, mine, me, self.any_snapshot()).id
        elif verb == "copy":
            acknowledged = self.elsewhere.copy(self.random.choice(self.foreign), store, branch=mine).id
        elif verb == "rollback":
            acknowledged = store.rollback(mine, self.any_snapshot())
        elif verb == "fork":
            acknowledged = store.fork(self.any_snapshot(), mine)
        elif verb == "hop":
            # The history moves to another name, which a listing under way may have passed.
            history = set(self.must_keep[other])
            head = store.fork(other, mine)
            self.must_keep[mine] |= history & self.ancestry(head) - {*self.foreign} | {head}
            self.release(other, me)
            return store.delete(other)
        elif verb == "flush":
            return store.flush()
        else:
            self.release(mine, me)
            return store.forget(mine, keep_last=1) if verb == "forget" else store.delete(mine)
        self.must_keep[mine].add(acknowledged)
        return None

    def forker(self, actor):
        """Makes and deletes branches under two names that all forkers use, and never saves."""
        actor.store = self.open(actor, actor.name, actor)
        for _ in range(10):
            name = self.random.choice(["f0", "f0", "f1"])
            exists = self.admin._connect().branches.read(name).branch.line
            with self.attempt(actor, "unfork" if exists else "fork"):
                actor.store.delete(name) if exists else actor.store.fork(self.any_snapshot(), name)
            self.assert_all_is_listed()
            self.check({branch.head for branch in self.admin.list("f")})

    def reader(self, actor):
        actor.store = self.open(actor, actor.name, actor)
        for _ in range(5):
            snapshot = self.any_snapshot()
            with self.attempt(actor, verb := self.random.choice(["read", "read", "pin", "unpin"])):
                if verb == "read":
                    with actor.store.open(snapshot) as opened:
                        self.world.pause(actor, self.random.choice((1, 60, 200)))
                        self.assert_exact(opened)
                elif verb == "pin":
                    self.must_keep[f"pin {snapshot}"].add(actor.store.pin(snapshot))
                else:
                    self.release(f"pin {snapshot}", actor.name)
                    actor.store.unpin(snapshot)

    def collector(self, actor):
        actor.store = self.open(actor, actor.name, actor)
        for _ in range(3):
            self.world.pause(actor, self.random.choice((10, 50, 120)))
            with self.attempt(actor, "gc"):
                actor.store.gc(patience_s=self.random.choice((0, 0, 0.5, 5)), full=self.random.random() < 0.1)
            self.check_every_snapshot()

    def run(self):
        def owner(actor):
            Owner(self, actor).run()

        casts = {
            "writers": {"a": self.writer, "b": self.writer, "r": self.reader},
            "owners": {"o": owner, "p": owner},
            "forkers": {"f": self.forker, "g": self.forker},
            "keepers": {"k": partial(keeper, self), "l": partial(keeper, self)},
        }
        casts["all"] = {name: script for cast in casts.values() for name, script in cast.items()}
        scripts = casts[self.cast] | {"gc1": self.collector}
        if self.start == "upgrade":
            scripts["upgrade"] = partial(upgrader, self)
        if self.random.random() < 0.5:
            scripts["gc2"] = self.collector
        with self.relying_on_the_ledger():
            self.world.run(scripts)
            for node in sorted(scripts.keys() & set("abop")):
                self.open(self.world.store, node).flush()
            self.check_all()
            if self.random.random() < 0.7:  # This gc would also find what the others have lost track of.
                self.admin.gc(patience_s=0)
                self.check_all()
        self.release_everything()
        self.check_every_snapshot()
        self.assert_garbage_goes()

    @contextmanager
    def relying_on_the_ledger(self):
        """In so small a store, gc would otherwise read every branch and often every snapshot."""
        spot_checks, most_waste = self.random.choice([(0, 9), (0, 9), (1, 9), (0, plan.MOST_WASTE)])
        with patch.object(holders, "SPOT_CHECKS", spot_checks), patch.object(plan, "MOST_WASTE", most_waste):
            yield

    def check_all(self):
        self.assert_all_is_listed()
        self.check_every_snapshot()
        self.check({branch.head for branch in self.admin.list()}.union(*self.must_keep.values()))

    def release_everything(self):
        objects = self.world.store.objects
        for branch in self.admin.list():
            self.admin.delete(branch.name, epoch=branch.epoch if branch.owner else None)
        for snapshot in {name[5:37] for name in objects if name.startswith("pins/") and "lease" not in name}:
            self.admin.unpin(snapshot, force=True)
        for record in filter(None, map(self.admin.records.get, RECORD_NAMES)):
            self.admin.records.delete(record.name, expect=record.version)
        self.world.wall_s += 86400
        self.admin.gc(patience_s=0)

    def assert_garbage_goes(self):
        objects = self.world.store.objects
        stubs = {
            name
            for name in objects
            if name.startswith("snapshots/") and len(objects[name]) - 16 in STUB_SIZES
        }
        left = [
            name for name in objects.keys() - stubs if not name.startswith(("branches/", "records/", "co"))
        ]
        assert [name.split("/")[0] for name in left] == ["catalogues"], left


def simulate(seed, cast=None, start=None):
    folder = tempfile.mkdtemp(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None)
    try:
        scenario = Scenario(seed, folder, cast, start)
        scenario.run()
        return scenario
    except BaseException as error:
        error.add_note(f"seed {seed}")
        raise
    finally:
        shutil.rmtree(folder)


def remember_parsing():
    """Seeds parse the same few names and objects again and again, which is a fifth of a long run."""
    pure = [(names, name) for name in ("quote", "unquote", "is_ours", "parse_entry", "id_in", "entry_name")]
    for owner, name in (*pure, (snapshots, "decode_snapshot"), (Branch, "decode")):
        setattr(owner, name, lru_cache(1024)(getattr(owner, name)))


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    remember_parsing()
    gc.freeze()
    gc.set_threshold(50_000)
    totals = Counter()
    for seed in range(first, first + count):
        scenario = simulate(seed)
        totals.update(
            {"seeds": 1, "requests": len(scenario.world.trace), **scenario.done, **scenario.world.faults}
        )
    print(dict(totals))
