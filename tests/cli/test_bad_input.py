"""Bad input gets a clear error, with no traceback, and changes nothing."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from snapstore.formats import envelope
from tests.cli.shell import image
from tests.support.images import PAGE, contents, write_sparse

A, B = image(1), image(2)


@pytest.fixture
def unchanged(sh):
    """A store with two snapshots, which the test must leave byte for byte as it was."""
    saved = sh.save("vm", A), sh.save("vm", B)
    before = contents("store")
    yield saved
    assert contents("store") == before


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("sve vm", "did you mean 'save'"),
        ("--json", "COMMAND"),
        ("save", "BRANCH"),
        ("save vm", "NAME=FILE"),
        ("save vm input", "NAME=FILE"),
        ("save vm mem=", "NAME=FILE"),
        ("save vm mem=a mem=b", "given twice"),
        ("save vm mem=a --diff mem", "--parent"),
        ("save vm mem=a --diff disk --parent vm", "disk=FILE"),
        ("save vm mem=a --label plain", "KEY=VALUE"),
        ("restore vm", "--into"),
        ("restore vm mem=a --into b", "either"),
        ("forget vm", "what to keep"),
        ("forget vm --keep-last 0", "at least 1"),
        ("forget vm --keep-within soon", "not an age"),
        ("list --cache-size lots", "not a size"),
        ("list --nonsense", "--nonsense"),
        ("--store '' list", "no store"),
    ],
)
def test_wrong_usage_exits_with_2(sh, line, cause):
    assert cause in sh.fails(line, status=2)
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("save vm mem=absent", "absent"),
        ("save vm mem=.", "folder"),
        ("save vm mem=/dev/zero", "/dev/zero"),
        ("save ../vm mem=input", "cannot name a branch"),
        ("save /vm mem=input", "cannot name a branch"),
        ("save '' mem=input", "cannot name a branch"),
        ("save new ../mem=input", "cannot name an image"),
        ("save new ..=input", "cannot name an image"),
        ("save vm mem=input --keep disk", "disk"),
        ("fork vm a/../../b", "cannot name a branch"),
        ("fork vm new vm", "already exists"),
        ("restore absent --into out", "absent"),
        ("restore vm~2 --into out", "vm~2"),
        ("restore vm~x --into out", "not a REV"),
        (f"restore {'0' * 32} --into out", "0" * 32),
        ("restore vm disk=out", "disk"),
        ("rollback absent vm", "absent"),
        ("log absent", "absent"),
        ("delete absent", "absent"),
        ("list --key-file absent", "absent"),
        ("--store http://localhost/x list", "s3://"),
        ("init", "already"),
    ],
)
def test_a_refusal_names_its_cause(sh, unchanged, line, cause):
    assert cause in sh.fails(line)
    assert not Path("out").exists()


def test_a_pipe_is_refused_and_not_waited_for(sh, unchanged):
    os.mkfifo("pipe")
    assert "pipe" in sh.fails("save vm mem=pipe")


def test_a_failed_first_save_makes_no_store(sh):
    sh.fails("save vm mem=absent")
    assert not Path("store").exists()


def test_an_unreadable_file(sh, unchanged):
    Path("secret").write_bytes(A)
    Path("secret").chmod(0)
    # Root gives up its right to read anything.
    wrapper = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    status, _, err = sh.finish("save vm mem=secret", wrapper=wrapper)
    assert status == 1 and "secret" in err and "Permission denied" in err


def test_a_diff_of_the_wrong_length_or_on_a_stale_parent(sh, unchanged):
    stale, head = unchanged
    write_sparse("diff", len(B) + PAGE, {0: A[:PAGE]})
    assert str(len(B)) in sh.fails(f"save vm mem=diff --diff mem --parent {head}").replace(",", "")
    write_sparse("diff", len(B), {0: A[:PAGE]})
    assert "head" in sh.fails(f"save vm mem=diff --diff mem --parent {stale}")


def test_an_ambiguous_prefix(sh):
    saved = sh.save("vm", A)
    twin = saved[:-1] + ("0" if saved[-1] != "0" else "1")
    shutil.copy(f"store/snapshots/{saved}", f"store/snapshots/{twin}")
    err = sh.fails(f"show {saved[:8]}")
    assert "ambiguous" in err and saved in err and twin in err


def test_a_file_that_shrinks_during_the_save(sh):
    head = sh.save("vm", A)
    Path("big").write_bytes(image(3, pages=2048))
    shrink_once_begun = """
import os
from snapstore.backends.directory import DirectoryBackend as Backend
write = Backend._write
Backend._write = lambda *args, **options: (os.truncate("big", 5000), write(*args, **options))[1]
"""
    status, _, err = sh.finish("save vm mem=big", prelude=shrink_once_begun)
    assert status == 1 and "big changed size" in err
    assert [entry["id"] for entry in sh.json("log vm")] == [head]


@pytest.mark.parametrize("line", ["list", "save vm mem=input", "gc", "init"])
def test_a_folder_or_file_that_is_not_a_store(sh, line):
    Path("input").write_bytes(A)
    Path("papers").mkdir()
    Path("papers/letter").write_text("mine")
    assert "not a snapstore store" in sh.fails(f"--store papers {line}")
    assert "not a snapstore store" in sh.fails(f"--store papers/letter {line}")
    assert contents("papers") == {Path("papers/letter"): b"mine"} and os.listdir("papers") == ["letter"]


def test_reading_does_not_create_a_store(sh):
    assert "not a snapstore store" in sh.fails("list")
    assert not Path("store").exists()


def test_a_newer_format(sh, monkeypatch):
    with monkeypatch.context() as newer:
        newer.setattr(envelope, "FORMAT_VERSION", 99)
        sh.save("vm", A)
    before = contents("store")
    for line in ("list", "save vm mem=input", "gc"):
        assert "format version 99" in sh.fails(line)
    assert contents("store") == before


@pytest.fixture
def small_disk(sh):
    Path("small").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", "small"]).returncode:
        pytest.skip("mounting a small tmpfs needs root")
    yield "small"
    subprocess.run(["umount", "--lazy", sh.home / "small"], check=True)


def test_a_full_disk_under_the_store(sh, small_disk):
    head = sh.save("vm", A, "--store small/store")
    Path("big").write_bytes(image(3, pages=512))
    assert "No space left" in sh.fails("save vm mem=big --store small/store")
    assert sh.json("show vm --store small/store")["id"] == head
    sh.save("vm", B, "--store small/store")
    assert sh.restored("vm", "--store small/store") == B


def test_a_full_disk_under_a_restore_keeps_the_old_file(sh, small_disk):
    sh.save("vm", image(3, pages=512))
    Path("small/mem").write_bytes(b"old")
    assert "No space left" in sh.fails("restore vm --into small")
    assert contents("small") == {Path("small/mem"): b"old"}
