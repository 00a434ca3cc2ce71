"""Root disks from tarballs, the image cache and kernels."""

import io
import os
import subprocess
import tarfile
import threading

import pytest

from lifecycle.images.cache import cached
from lifecycle.images.debian import debian_tarball
from lifecycle.images.disk import copy_sparse, write_disk
from lifecycle.images.errors import ImageError, MissingTool
from lifecycle.images.kernel import elf_kernel, own_kernel
from lifecycle.images.programs import find_program
from tests.support.containers import entry, link


@pytest.fixture
def make_disk(tmp_path):
    """Makes a disk of some entries, and returns a function that asks debugfs about it."""
    try:
        debugfs = find_program("debugfs", "e2fsprogs")
    except MissingTool as error:
        pytest.skip(str(error))

    def make(*entries, mode="w"):
        with tarfile.open(tmp_path / "root.tar", mode) as archive:
            for info, data in entries:
                archive.addfile(info, io.BytesIO(data))
        write_disk(tmp_path / "disk", [tmp_path / "root.tar"], 16 << 20)
        return lambda request: (
            subprocess.run([debugfs, "-R", request, tmp_path / "disk"], capture_output=True, text=True).stdout
        )

    return make


@pytest.fixture
def outside(tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/precious").write_text("the host's")
    yield tmp_path / "outside"
    assert [path.name for path in (tmp_path / "outside").iterdir()] == ["precious"]
    assert (tmp_path / "outside/precious").read_text() == "the host's"


@pytest.mark.parametrize("mode", ["w", "w:gz", "w:xz"])
def test_a_disk_keeps_contents_owners_modes_and_links(make_disk, mode):
    ask = make_disk(
        entry("./usr/bin/sudo", b"program", mode=0o4755),
        entry("home/ünï code", b"text", uid=1234, gid=99, mode=0o600),
        link("bin", "usr/bin"),
        link("usr/bin/again", "./usr/bin/sudo", tarfile.LNKTYPE),
        entry("bin/through", b"link"),
        mode=mode,
    )
    assert ask("cat /usr/bin/again") == "program"
    assert ask("cat /usr/bin/through") == "link"
    assert "04755" in ask("stat /usr/bin/sudo") and "Links: 2" in ask("stat /usr/bin/sudo")
    assert "/100600/1234/99/ünï code/4/" in ask("ls -p /home")


@pytest.mark.parametrize("climb", ["", "../" * 30])
def test_links_lead_into_the_disk_and_never_to_the_host(make_disk, outside, climb):
    ask = make_disk(
        link("folder", f"{climb}{outside}"),
        entry("folder/planted", b"one"),
        link("file", f"{climb}{outside}/precious"),
        entry("file", b"two"),
        entry(f"{outside}/precious", b"three"),
    )
    assert [ask(f"cat {name}") for name in (outside / "planted", "/file", outside / "precious")] == [
        "one",
        "two",
        "three",
    ]


def test_a_hard_link_cannot_bring_in_a_file_of_the_host(make_disk, outside):
    with pytest.raises(ImageError, match="cannot unpack 'copy'"):
        make_disk(link("folder", outside), link("copy", "folder/precious", tarfile.LNKTYPE))


def test_device_files_are_left_out(make_disk):
    ask = make_disk(entry("dev/kept"), entry("dev/null", type=tarfile.CHRTYPE, devmajor=1, devminor=3))
    assert "kept" in ask("ls /dev") and "null" not in ask("ls /dev")


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        (lambda: [entry("../../outside/planted", b"x")], "leaves the root"),
        (lambda: [link("a", "b"), link("b", "a"), entry("a/file")], "loop of links"),
        (lambda: [entry("d/" * 300 + "file")], "nested more than"),
        (lambda: [entry("large", bytes(17 << 20))], "larger than the disk"),
    ],
)
def test_a_bad_tarball_is_refused_with_the_cause(make_disk, outside, entries, cause):
    with pytest.raises(ImageError, match=cause) as caught:
        make_disk(*entries())
    assert "Traceback" not in str(caught.value)


def test_a_file_that_is_no_whole_tarball_is_refused(make_disk, tmp_path):
    make_disk(entry("file", os.urandom(100_000)))
    for data in (b"some text", (tmp_path / "root.tar").read_bytes()[:50_000]):
        (tmp_path / "bad.tar").write_bytes(data)
        with pytest.raises(ImageError, match="not a usable root file system tarball"):
            write_disk(tmp_path / "disk", [tmp_path / "bad.tar"], 16 << 20)


@pytest.mark.parametrize("name", ["git,curl", "$(id)", "--hook-dir=x", "a b", ""])
def test_a_package_name_stays_a_name(name):
    with pytest.raises(ImageError, match="not the name of a Debian package"):
        debian_tarball([name])


def test_the_cache_builds_once_and_keeps_nothing_of_a_failure(tmp_path, monkeypatch):
    monkeypatch.setenv("SNAPBOX_IMAGE_CACHE", str(tmp_path))
    builds, found = [], []

    def fail(folder):
        (folder / "half").touch()
        raise ImageError("no")

    def build(folder):
        builds.append(folder)
        (folder / "whole").touch()

    with pytest.raises(ImageError):
        cached("part", 1, fail)
    threads = [
        threading.Thread(target=lambda: found.append(os.listdir(cached("part", 1, build)))) for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(builds) == 1 and found == [["whole"]] * 4


def test_a_sparse_copy_is_exact_and_keeps_holes(tmp_path):
    with (tmp_path / "source").open("wb") as file:
        file.truncate((8 << 20) + 5)
        file.seek(4 << 20)
        file.write(b"data")
    copy_sparse(tmp_path / "source", tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == (tmp_path / "source").read_bytes()
    assert (tmp_path / "copy").stat().st_blocks * 512 < 1 << 20


@pytest.mark.parametrize(
    "read", [lambda path: own_kernel(path, None, path.parent), elf_kernel], ids=["own", "elf"]
)
def test_a_file_that_is_no_kernel_is_refused(tmp_path, read):
    (tmp_path / "kernel").write_bytes(bytes(4096))
    with pytest.raises(ImageError, match="neither a bzImage nor an ELF"):
        read(tmp_path / "kernel")
