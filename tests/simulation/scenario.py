"""Writers, a reader and collectors on one store, beside a model of what must survive.

`python -m tests.simulation.scenario FIRST COUNT` runs many seeds.
"""

import os
import shutil
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import closing, contextmanager

from snapstore import Conflict, NotFound, Store, Unavailable
from snapstore.formats.snapshot import STUB_BYTES
from tests.simulation.world import Crash, ReadOnly, SeededHost, World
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


class Scenario:
    def __init__(self, seed, folder):
        self.world = world = World(seed)
        self.random = world.random
        self.folder = folder
        self.done = Counter()
        self.contents = []
        self.parents = {}
        self.must_keep = defaultdict(set)
        """By holder: acknowledged snapshots that nobody has begun to release."""
        self.admin = self.open(world.store, "admin")
        self.admin._connect(create=True)
        self.elsewhere = self.open(MemoryBackend(), "elsewhere")
        self.elsewhere._connect(create=True)
        self.foreign = [self.save_full(self.elsewhere, "far", "elsewhere").id for _ in range(2)]
        for name in ("a0", "b0", "shared"):
            self.must_keep[name].add(self.save_full(self.admin, name, "admin").id)

    def open(self, backend, node, actor=None):
        store = Store(backend, cache=f"{self.folder}/{node}-cache", spool=f"{self.folder}/{node}-spool")
        store._host = SeededHost(self.world, actor)
        return store

    def label(self, content):
        self.contents.append(content)
        return {"content": str(len(self.contents) - 1)}

    def save_full(self, store, branch, node, **options):
        content = b"".join(self.random.choices(PALETTE, k=IMAGE_PAGES))
        with open(path := f"{self.folder}/{node}-image", "wb") as file:
            file.write(content)
        saved = store.save(branch, {"mem": path}, labels=self.label(content), **options)
        self.parents[saved.id] = saved.parent
        return saved

    def save_diff(self, store, branch, node, parent, **options):
        base = store.show(parent)
        content = bytearray(self.contents[int(base.labels["content"])])
        with open(path := f"{self.folder}/{node}-image", "wb") as file:
            file.truncate(len(content))
            for page in self.random.sample(range(IMAGE_PAGES), 2):
                file.seek(page * PAGE)
                file.write(shade := self.random.choice(PALETTE))
                content[page * PAGE : (page + 1) * PAGE] = shade
        labels = self.label(bytes(content))
        saved = store.save(branch, {"mem": path}, diff=["mem"], parent=base.id, labels=labels, **options)
        self.parents[saved.id] = saved.parent
        return saved

    def assert_exact(self, snapshot):
        expected = self.contents[int(snapshot.info.labels["content"])]
        assert snapshot.image("mem").read(0, IMAGE_PAGES * PAGE) == expected, snapshot.id

    def check(self, revs, node="checker"):
        """Read from the store alone, and from a node's spool, with nothing running meanwhile."""
        with closing(self.open(ReadOnly(self.world.store), node)) as store:
            for rev in sorted(revs):
                try:
                    with store.open(rev) as snapshot:
                        self.assert_exact(snapshot)
                except Exception as error:
                    raise AssertionError(f"{rev} is retained, but: {error}") from error
                self.done["restore checked"] += 1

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
                actor.store.gc(patience_s=self.random.choice((0, 0, 0.5, 5)))

    def run(self):
        scripts = {"a": self.writer, "b": self.writer, "r": self.reader, "gc1": self.collector}
        if self.random.random() < 0.5:
            scripts["gc2"] = self.collector
        self.world.run(scripts)
        for node in "ab":
            self.open(self.world.store, node).flush()
        self.check_all()
        self.admin.gc(patience_s=0)
        self.check_all()
        self.assert_garbage_goes()

    def check_all(self):
        self.check({branch.head for branch in self.admin.list()}.union(*self.must_keep.values()))

    def assert_garbage_goes(self):
        objects = self.world.store.objects
        for branch in self.admin.list():
            self.admin.delete(branch.name)
        for snapshot in {name[5:37] for name in objects if name.startswith("pins/") and "lease" not in name}:
            self.admin.unpin(snapshot, force=True)
        self.world.wall_s += 86400
        self.admin.gc(patience_s=0)
        stubs = {
            name
            for name in objects
            if name.startswith("snapshots/") and len(objects[name]) == STUB_BYTES + 16
        }
        left = [name for name in objects.keys() - stubs if not name.startswith(("branches/", "co"))]
        assert [name.split("/")[0] for name in left] == ["catalogues"], left


def simulate(seed):
    folder = tempfile.mkdtemp(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None)
    try:
        scenario = Scenario(seed, folder)
        scenario.run()
        return scenario
    except BaseException as error:
        error.add_note(f"seed {seed}")
        raise
    finally:
        shutil.rmtree(folder)


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    totals = Counter()
    for seed in range(first, first + count):
        scenario = simulate(seed)
        totals.update(
            {"seeds": 1, "requests": len(scenario.world.trace), **scenario.done, **scenario.world.faults}
        )
    print(dict(totals))
