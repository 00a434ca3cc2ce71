"""A file that changes during its save is refused, and one that only seems to is saved."""

import mmap
import os
import random

import pytest

from snapstore import Delta, InvalidInput, Patch
from snapstore.save import changes

PAGE = 4096
OLD, NEW = (random.Random(seed).randbytes(8 * PAGE) for seed in (1, 2))


def overwrite(path):
    with open(path, "r+b") as file:
        file.write(bytes(PAGE))


def overwrite_and_set_the_old_time(path):
    before = path.stat()
    overwrite(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def append(path):
    with open(path, "ab") as file:
        file.write(b"more")


def replace(path):
    path.with_name("other").write_bytes(OLD)
    path.with_name("other").replace(path)


def save(store, path, kind, during, **options):
    image = {
        "delta": Delta(len(NEW), [Patch(path)]),
        "layer": Delta(len(NEW), [Patch(path, [(0, len(NEW))])]),
    }.get(kind, path)
    diff = ["mem"] if kind == "diff" else []
    store.save("vm", {"mem": image}, diff=diff, parent="vm", progress=lambda *_: during(path), **options)


@pytest.fixture
def store(directory):
    store = directory.node()
    directory.save(store, "vm", OLD)
    return store


@pytest.mark.parametrize("stage", [False, True])
@pytest.mark.parametrize("kind", ["whole", "diff", "delta", "layer"])
def test_a_file_that_changes_is_refused(directory, store, kind, stage):
    for change in (overwrite, overwrite_and_set_the_old_time, append, replace):
        path = directory.file(NEW)
        os.utime(path, (1, 1))
        if change is overwrite_and_set_the_old_time:
            store._host.sleep(0.011)  # Past the tick of the file system's clock.
        with pytest.raises(InvalidInput, match=f"{path.name} .* while it was being saved"):
            save(store, path, kind, change, stage=stage)
    assert len(store.log("vm")) == 1 and directory.restored("vm", store) == OLD


def test_a_write_through_a_mapping_is_noticed_though_no_time_moves(directory, store, monkeypatch):
    monkeypatch.setattr(changes, "_TICK_NS", 0)
    path = directory.file(NEW)
    with open(path, "r+b") as file:
        memory = mmap.mmap(file.fileno(), 0)
    with memory:
        memory[:4] = b"once"
        with pytest.raises(InvalidInput, match="changed while"):
            save(store, path, "whole", lambda _: memory.write(b"anew"))
        save(store, path, "whole", lambda _: None)
    assert directory.restored("vm") == b"anew" + NEW[4:]


@pytest.mark.parametrize(
    "harmless",
    [
        lambda path: path.chmod(0o400),
        lambda path: path.unlink(),
        lambda path: path.rename(path.with_name("moved")),
        lambda path: os.link(path, path.with_name("linked")),
        lambda path: open(path, "r+b").close(),
    ],
)
def test_a_file_whose_bytes_stand_still_is_saved(directory, store, harmless):
    save(store, directory.file(NEW), "whole", harmless)
    assert directory.restored("vm") == NEW
