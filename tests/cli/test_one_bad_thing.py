"""Other programs' files, and damage to one branch or staged snapshot, stop nothing else."""

import shutil
from pathlib import Path

import pytest

from snapstore import Store
from tests.cli.shell import image

A, B, C = image(1), image(2), image(3)
LITTER = [
    *(
        ".DS_Store",
        "._vm",
        "Thumbs.db",
        "desktop.ini",
        ".nfs000000000123abcd00000001",
        ".vm.swp",
        ".vm.Xy12Ab",
    ),
    *("vm~", "#vm#", "vm (copy)", ".keep", "_$folder$", "@eaDir/vm", "café"),
]


@pytest.mark.parametrize("content", [b"", b"\0\0\0\1Bud1 and so on"])
def test_foreign_files_are_ignored_mentioned_and_left(sh, content):
    Path("store").mkdir()
    Path("store/.DS_Store").touch()
    sh.save("vm", A)
    sh.save("vm", B)
    sh.save("gone", C)
    sh("pin vm")
    sh("delete gone")
    sh("gc")
    sh.save("vm", C, "--stage")
    with Store("store") as store:
        store.records.put("vm", b"value", expect=None)
    for folder in ("hints", "probe"):
        Path("store", folder).mkdir(exist_ok=True)
    (spool,) = Path("spool").iterdir()
    everything = [*Path("store").rglob("*"), *spool.rglob("*")]
    left = set()
    for folder in [Path("store"), spool, *filter(Path.is_dir, everything)]:
        for name in LITTER:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
            left.add(folder / name)
        (folder / ".#vm").symlink_to(".#vm")
    for path in filter(Path.is_file, everything):
        for name in (f"{path.name}~", f"{path.name}.bak", f".{path.name}.q1W2e3"):
            left.add(Path(shutil.copy(path, path.with_name(name))))

    assert [branch["name"] for branch in sh.json("list")] == ["vm"]
    assert len(sh.json("log")) == 3 and sh.json("stats")["branches"] == 1
    expected = left - {spool / "@eaDir/vm"} | {spool / "@eaDir", spool / ".#vm"}
    assert set(sh.json("verify")["foreign_files"]) == {str(path.absolute()) for path in expected}
    assert "store/branches/.DS_Store" in sh("verify")
    assert "Nothing needs repair" in sh("repair")
    with Store("store") as store:
        assert [record.value for record in store.records.list()] == [b"value"]
    sh("flush")
    sh("delete vm~2")
    assert sh.json("gc --patience 1h")["snapshots"] == 1
    sh.save("new", A)
    assert (sh.restored("vm"), sh.restored("new")) == (C, A)
    assert all(path.exists() for path in left if path.parts[0] == "store")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "damage"),
    [
        *((name, lambda stored: stored[:-1]) for name in ("vm", ".DS_Store", "vm.bak")),
        *((name, lambda stored: b"X" + stored[1:]) for name in (".DS_Store", "vm.bak")),
        *((name, lambda _: b"") for name in ("vm", ".hidden", "vm.bak")),
        ("vm", lambda _: b"other text"),
    ],
)
def test_a_damaged_branch_stops_gc_whatever_its_name(sh, name, damage):
    sh.save("sound", A)
    sh.save(name, B)
    assert len(sh.json("list")) == 2 and sh.json("gc")["snapshots"] == 0
    path = Path("store/branches", name)
    path.write_bytes(damage(path.read_bytes()))
    assert f"branches/{name} is damaged" in sh.fails("gc")
    for verb in ("list", "log"):
        status, out, err = sh.attempt(verb)
        assert status == 1 and "sound" in out and f"branches/{name} is damaged" in err


def flip(path):
    stored = bytearray(path.read_bytes())
    stored[len(stored) // 2] ^= 1
    path.write_bytes(stored)


@pytest.mark.slow
@pytest.mark.parametrize("way_out", ["repair", "delete vm"])
@pytest.mark.parametrize("damaged", ["entry", "entry of the first release", "data/*", "packs/*"])
def test_a_damaged_staged_snapshot_stops_only_its_branch(sh, damaged, way_out):
    for branch in ("vm", "other"):
        sh.save(branch, A)
    kept, lost, on_top = (sh.save("vm", image(seed), "--stage") for seed in (4, 5, 6))
    sh.save("other", B, "--stage")
    (folder,) = Path("spool").glob(f"*/{lost}.*")
    flip(next(folder.glob(damaged.split()[0])))
    if "release" in damaged:
        next(folder.glob("branch-*")).unlink()

    assert sh.restored("other") == B
    sh.save("other", C, "--stage")
    sh.save("new", C)
    for verb in ("list", "log"):
        status, out, _ = sh.attempt(verb)
        assert status == 0 and "other" in out
    for line in ("flush", "flush vm", "save vm mem=input"):
        assert folder.name in (message := sh.fails(line)) and "snapstore repair" in message
    assert not sh.json("show other")["staged"]
    assert lost in sh.attempt("verify")[1]
    sh("gc")

    status, out, _ = sh.attempt(way_out)
    if way_out == "repair":
        assert status == 1 and lost in out and on_top in out
        assert sh.json("show vm")["id"] == kept and sh.restored("vm") == image(4)
    sh.save("vm", B)
    assert sh.restored("vm") == B and sh.json("verify")["ok"]
    assert not list(Path("store/pins").iterdir())
