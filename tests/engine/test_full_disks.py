"""Real file systems that fill up: under the store, the cache and the spool, at any write."""

import itertools
import os
import random
import shutil
import subprocess
import threading
from contextlib import suppress
from functools import partial

import pytest

from snapstore import NoSpace, Store, accounts
from snapstore.collect import holders
from snapstore.local.index import Index
from tests.support.memory import MemoryBackend

PAGE = 4096
PLACES = ("store", "cache", "spool")


class Disk:
    def __init__(self, path):
        self.path = path

    def fill(self, *, inodes=False):
        with suppress(OSError), open(self.path / "filler", "ab", buffering=0) as filler:
            os.posix_fallocate(filler.fileno(), filler.tell(), max(1, self.free_bytes()))
        with suppress(OSError):
            for number in itertools.count() if inodes else ():
                (self.path / f"filler{number}").touch()

    def make_room(self):
        for filler in self.path.glob("filler*"):
            filler.unlink()

    def free_bytes(self):
        return shutil.disk_usage(self.path).free


@pytest.fixture
def disk(tmp_path):
    (path := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m,nr_inodes=200", "tmpfs", path]).returncode:
        pytest.skip("mounting a small tmpfs needs root")
    yield Disk(path)
    subprocess.run(["umount", "--lazy", path], check=True)


class Scene:
    """A store whose every acknowledged snapshot is remembered with its bytes."""

    def __init__(self, folder, disk, on_disk, seed=0):
        self.folder = folder
        self.chance = random.Random(seed)
        self.paths = {place: (disk.path if place in on_disk else folder) / place for place in PLACES}
        for path in self.paths.values():
            shutil.rmtree(path, ignore_errors=True)
        # Only a remote store keeps its objects in the cache, beside the index.
        location = MemoryBackend() if on_disk == ["cache"] else self.paths["store"]
        self.store = Store.init(location, cache=self.paths["cache"], spool=self.paths["spool"])
        self.saved = {}

    def pages(self, count):
        return self.chance.randbytes(count * PAGE)

    def save(self, branch, content, **options):
        (self.folder / "image").write_bytes(content)
        saved = self.store.save(branch, {"mem": self.folder / "image"}, **options)
        self.saved[saved.id] = content
        return saved.id

    def check(self):
        for snapshot, content in self.saved.items():
            self.store.restore(snapshot, {"mem": self.folder / "out"})
            assert (self.folder / "out").read_bytes() == content
        assert self.store.verify().ok


@pytest.fixture
def at_write(monkeypatch, disk):
    """Run an action just before the Nth write to the disk from now. Return what was left of the last N."""
    plan, lock = {"left": -1}, threading.Lock()

    def is_on_disk(target):
        if isinstance(target, int):
            return os.fstat(target).st_dev == disk.path.stat().st_dev
        return str(getattr(target, "_folder", target)).startswith(str(disk.path))

    def counted(function):
        def step(target, *arguments, **options):
            with lock:
                if is_on_disk(target):
                    plan["left"] -= 1
                    if plan["left"] == -1:
                        plan["action"]()
            return function(target, *arguments, **options)

        return step

    for owner, name in [(accounts, "create"), (os, "mkdir"), (os, "writev"), (os, "pwritev"), (Index, "add")]:
        monkeypatch.setattr(owner, name, counted(getattr(owner, name)))

    def arm(number, action):
        left = plan["left"]
        plan.update(left=number, action=action)
        return left

    return arm


def prepare(scene, verb):
    """Return the verb, ready to run."""
    base = scene.pages(40)
    if verb == "first save":
        return lambda: scene.save("vm", base)
    old, changed = scene.save("vm", base), base[: 16 * PAGE] + scene.pages(24)
    if verb in ("save", "stage"):
        return lambda: scene.save("vm", changed, stage=verb == "stage")
    scene.save("vm", changed, stage=verb == "flush")
    if verb == "flush":
        return scene.store.flush
    del scene.saved[old], scene.saved[scene.save("other", scene.pages(8), stage=verb == "delete")]

    def free():
        scene.store.forget("vm", keep_last=1)
        scene.store.delete("other")

    if verb == "delete":
        return free
    free()
    return scene.store.gc


@pytest.mark.slow
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("verb", ["first save", "save", "stage", "flush", "delete", "gc"])
def test_a_disk_that_fills_at_any_write(tmp_path, disk, at_write, monkeypatch, place, verb):
    monkeypatch.setattr(os, "fsync", lambda _: None)  # Nothing crashes here, and it is most of the time.
    may_fail = {"store": ("first save", "save", "stage", "flush"), "spool": ("stage",), "cache": ()}[place]
    failures = 0
    for number in itertools.count(-1):
        scene = Scene(tmp_path, disk, [place], seed=number)
        run = prepare(scene, verb)
        fill = partial(disk.fill, inodes=scene.chance.random() < 0.5)
        at_write(number, fill)
        if number < 0:
            fill()
        try:
            run()
        except NoSpace as error:
            assert verb in may_fail and "No space left" in str(error)
            failures += 1
        was_filled = at_write(-1, None) < 0
        scene.check()
        disk.make_room()
        scene.store.flush()
        scene.save("vm", scene.pages(8))
        scene.store.gc(patience_s=0)
        scene.check()
        scene.store.close()
        if not was_filled:
            break
    assert bool(failures) == (verb in may_fail)


@pytest.mark.parametrize("inodes", [False, True])
def test_a_routine_gc_hears_of_a_forget_on_a_full_disk(tmp_path, disk, monkeypatch, inodes):
    monkeypatch.setattr(holders, "SPOT_CHECKS", 0)
    scene = Scene(tmp_path, disk, ["store"])
    del scene.saved[scene.save("vm", scene.pages(40))]
    scene.save("vm", scene.pages(40))
    scene.store.gc()
    disk.fill(inodes=inodes)
    scene.store.forget("vm", keep_last=1)
    assert scene.store.gc().snapshots == 1
    scene.check()


@pytest.mark.parametrize("inodes", [False, True])
def test_a_full_store_is_freed_again_and_again(tmp_path, disk, inodes):
    scene = Scene(tmp_path, disk, PLACES)
    for _ in range(3):
        old = [scene.save(branch, scene.pages(200)) for branch in ("vm", "other")]
        scene.saved = {}
        scene.save("vm", scene.pages(10))
        disk.fill(inodes=inodes)
        with pytest.raises(NoSpace):
            scene.save("vm", scene.pages(10))
        assert old[0] in scene.store.forget("vm", keep_last=1)
        scene.store.delete("other")
        scene.store.gc()
        scene.store.close()
        assert disk.free_bytes() > 350 * PAGE
        scene.check()
        disk.make_room()


@pytest.mark.parametrize(("live", "thinned"), [(400, 1), (800, 0)])
def test_a_pack_larger_than_the_reserve_gives_up_its_dead_frames(tmp_path, disk, caplog, live, thinned):
    scene = Scene(tmp_path, disk, ["store"])
    content = scene.pages(1100)
    del scene.saved[scene.save("vm", content)]
    scene.save("vm", content[: live * PAGE])
    disk.fill()
    scene.store.forget("vm", keep_last=1)
    done = scene.store.gc()
    scene.store.close()
    assert done.packs_thinned == thinned and ("no room to thin" in caplog.text) != thinned
    assert min(done.freed_bytes, disk.free_bytes()) > (1050 - live) * PAGE
    scene.check()
    disk.make_room()
    scene.save("again", content[-100 * PAGE :])  # The index still points at the pages that were freed.
    scene.check()
    scene.store.delete("again")
    scene.saved.popitem()
    scene.store.gc()
    assert scene.store.stats().stored_bytes < (live + 30) * PAGE
    scene.check()
