"""Bad input gets an error that names its cause, and changes nothing."""

import os
import resource
import signal
import subprocess
import sys

import pytest

from snapstore import Conflict, Delta, InvalidInput, NoSpace, NotAStore, NotFound, Patch, Store, Unsupported
from snapstore.formats import envelope
from snapstore.units import parse_age, parse_size
from tests.support.images import PAGE, contents, page, pages

CASES = {
    "missing file": (
        lambda s, f: s.save("main", {"mem": "/no/such"}),
        InvalidInput,
        "/no/such: No such file",
    ),
    "folder": (lambda s, f: s.save("main", {"mem": f.parent}), InvalidInput, "is a folder"),
    "character device": (
        lambda s, f: s.save("main", {"mem": "/dev/zero"}),
        InvalidInput,
        "neither a regular",
    ),
    "diff length": (
        lambda s, f: s.save("main", {"mem": f}, diff=["mem"], parent="main"),
        InvalidInput,
        "4096 bytes",
    ),
    "diff alone": (lambda s, f: s.save("main", {"mem": f}, diff=["mem"]), InvalidInput, "needs the parent"),
    "stale parent": (
        lambda s, f: s.save("main", {"mem": f}, diff=["mem"], parent="main~1"),
        Conflict,
        "stale",
    ),
    "none on a head": (lambda s, f: s.save("main", {"mem": f}, parent="none"), Conflict, "stale"),
    "unnamed image": (lambda s, f: s.save("main", {"disk": f}), InvalidInput, "keep or drop"),
    "keep unknown": (lambda s, f: s.save("main", {"mem": f}, keep=["disk"]), InvalidInput, "no such image"),
    "keep and save": (lambda s, f: s.save("main", {"mem": f}, keep=["mem"]), InvalidInput, "only one of"),
    "no image": (lambda s, f: s.save("main", {}, drop=["mem"]), InvalidInput, "1 to 64"),
    "part of a page": (
        lambda s, f: s.save("main", {"mem": Delta(4 * PAGE, [Patch(f, [(0, 100)])])}, parent="main"),
        InvalidInput,
        "whole 4096-byte pages",
    ),
    "branch escapes": (lambda s, f: s.save("../x", {"mem": f}), InvalidInput, "cannot name a branch"),
    "absolute branch": (lambda s, f: s.fork("main", "/etc/x"), InvalidInput, "cannot name a branch"),
    "image escapes": (lambda s, f: s.save("new", {"../x": f}), InvalidInput, "cannot name an image"),
    "huge label": (
        lambda s, f: s.save("main", {"mem": f}, labels={"k": "v" * 70000}),
        InvalidInput,
        "labels",
    ),
    "unknown rev": (lambda s, f: s.restore("nope", {"mem": f}), NotFound, "no branch or snapshot 'nope'"),
    "unknown id": (lambda s, f: s.fork("0" * 32, "new"), NotFound, "no snapshot"),
    "too far back": (lambda s, f: s.show("main~2"), NotFound, "only 1 ancestors"),
    "odd rev": (lambda s, f: s.show("main~x"), InvalidInput, "not a REV"),
    "unknown image": (lambda s, f: s.restore("main", {"disk": f}), NotFound, "no image 'disk'"),
    "onto a folder": (lambda s, f: s.restore("main", {"mem": f.parent}), InvalidInput, "not a regular file"),
    "into nowhere": (lambda s, f: s.restore("main", {"mem": "/no/such/x"}), InvalidInput, "No such file"),
    "fork onto a branch": (lambda s, f: s.fork("main", "new", "main"), Conflict, "already exists"),
    "forget blindly": (lambda s, f: s.forget("main"), InvalidInput, "what to keep"),
    "delete a head": (lambda s, f: s.delete(s.resolve("main")), Conflict, "is the head"),
}


@pytest.mark.parametrize("case", CASES)
def test_refused_and_nothing_changes(directory, case):
    action, kind, cause = CASES[case]
    store = directory.node()
    directory.save(store, "main", pages(4, "old"))
    directory.save(store, "main", pages(4))
    before, file = contents(directory.location), directory.file(page("other"))
    with pytest.raises(kind, match=cause):
        action(store, file)
    assert (contents(directory.location), file.read_bytes()) == (before, page("other"))


def test_an_ambiguous_prefix_names_its_matches(directory, monkeypatch):
    store = directory.node()
    monkeypatch.setattr(
        store._host, "random", lambda n: (b"\xab\xcd" + os.urandom(14)) if n == 16 else os.urandom(n)
    )
    ids = [directory.save(store, "main", page(number)).id for number in range(2)]
    with pytest.raises(InvalidInput, match=f"ambiguous.*{ids[0]}"):
        store.show("abcd")
    assert store.resolve(ids[0][:12].upper()) == ids[0]


@pytest.mark.parametrize("keep_pages", [0, 4000])
def test_a_file_that_shrinks_during_a_save(directory, keep_pages):
    file, before = directory.file(os.urandom(PAGE * 12000)), contents(directory.location)
    with pytest.raises(InvalidInput, match="changed size"):
        directory.node().save("main", {"mem": file}, progress=lambda *_: os.truncate(file, keep_pages * PAGE))
    assert contents(directory.location) == before


@pytest.mark.slow
def test_a_full_disk_gets_its_room_back(tmp_path):
    script = """
import os, sys, snapstore
store = snapstore.Store(sys.argv[1] + "/store")
def attempt(action):
    before = os.statvfs(sys.argv[1]).f_bavail
    try:
        action()
    except snapstore.NoSpace as error:
        print(error.args[0].split(": ")[-1], os.statvfs(sys.argv[1]).f_bavail == before)
store.save("main", {"mem": sys.argv[2]})
attempt(lambda: store.save("main", {"mem": sys.argv[3]}))
attempt(lambda: store.restore("main", {"mem": sys.argv[1] + "/out"}))
store.restore("main", {"mem": sys.argv[2] + ".out"})
"""
    (small := tmp_path / "small").write_bytes(os.urandom(PAGE) * 15000)
    (large := tmp_path / "large").write_bytes(os.urandom(60 << 20))
    (disk := tmp_path / "disk").mkdir()
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=40m none "$0" && exec "$@"', disk]
    if subprocess.run([*mount, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs in a namespace")
    output = subprocess.check_output([*mount, sys.executable, "-c", script, disk, small, large], text=True)
    assert output.splitlines() == ["No space left on device True"] * 2
    assert (tmp_path / "small.out").read_bytes() == small.read_bytes()


def test_a_failed_restore_leaves_the_old_file(directory):
    store, out = directory.node(), directory.file(b"old")
    directory.save(store, "main", pages(64))
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8 * PAGE, limits[1]))
    try:
        with pytest.raises(NoSpace):
            store.restore("main", {"mem": out})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert (out.read_bytes(), list(directory.folder.glob(".snapstore*"))) == (b"old", [])


def test_a_folder_that_is_not_a_store_is_left_alone(tmp_path):
    (file := tmp_path / "notes").write_bytes(b"mine")
    for location in (tmp_path, file):
        with pytest.raises(NotAStore, match="not a snapstore store"):
            Store(location).save("main", {"mem": file})
    with pytest.raises(InvalidInput):
        Store(tmp_path / "new").save("main", {"mem": tmp_path / "missing"})
    assert list(tmp_path.iterdir()) == [file]


def test_a_newer_format_is_refused_by_name(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(envelope, "FORMAT_VERSION", 3)
        Store.init(tmp_path / "store").close()
    with pytest.raises(Unsupported, match="format version 3"):
        Store(tmp_path / "store").list()


@pytest.mark.parametrize(
    ("text", "size"),
    [("512M", 512 << 20), ("1.5 GiB", 3 << 29), (" 2gb ", 2 * 10**9), ("4096", 4096), (".5k", 512)],
)
def test_sizes_as_typed(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(("text", "age_s"), [("90s", 90), ("1h 30m", 5400), ("2 Days", 172800), (5, 5)])
def test_ages_as_typed(text, age_s):
    assert parse_age(text) == age_s


@pytest.mark.parametrize("text", ["", "-1", "1,5G", "1e9", "nan", "5 parsecs", "9" * 400])
def test_what_is_neither_size_nor_age(text):
    for parse in (parse_size, parse_age):
        with pytest.raises(InvalidInput):
            parse(text)
