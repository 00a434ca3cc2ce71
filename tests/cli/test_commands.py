"""Each command from end to end, on a directory store."""

import json
import os
import shutil
from pathlib import Path

import pytest

from snapstore.cli import graph
from snapstore.cli.parsing import COMMANDS
from snapstore.results import LogEntry
from tests.cli.shell import image
from tests.support.images import PAGE, contents, write_sparse

A, B, C = image(1, tail=100), image(2, tail=100), image(3, tail=100)


def test_save_and_restore(sh):
    Path("vm.mem").write_bytes(A)
    Path("disk").write_bytes(B)
    Path("empty").touch()
    assert sh("save vm mem=vm.mem disk=disk state=empty").startswith("Saved ")
    assert "out/mem" in sh("restore vm --into out")
    assert {path.name: data for path, data in contents("out").items()} == {"mem": A, "disk": B, "state": b""}
    sh("restore vm disk=only")
    assert Path("only").read_bytes() == B


def test_a_diff_keeps_holes_and_written_zeros_apart(sh):
    parent = sh.save("vm", b"\xaa" * 3 * PAGE)
    write_sparse("diff", 3 * PAGE, {1: bytes(PAGE), 2: b"\xbb" * PAGE})
    sh(f"save vm --diff mem mem=diff --parent {parent[:8]}")
    assert sh.restored("vm") == b"\xaa" * PAGE + bytes(PAGE) + b"\xbb" * PAGE
    sh("save new mem=diff --diff mem --parent none")
    assert sh.restored("new") == bytes(2 * PAGE) + b"\xbb" * PAGE


def test_an_image_of_the_parent_is_named_kept_or_dropped(sh):
    Path("disk").write_bytes(B)
    sh.save("vm", A, "disk=disk")
    assert "disk" in sh.fails("save vm mem=input")
    sh.save("vm", C, "--keep disk")
    sh("restore vm disk=kept")
    assert Path("kept").read_bytes() == B
    sh("save vm --keep mem --drop disk")
    assert list(sh.json("show vm")["images"]) == ["mem"]
    assert "dropped" in sh("diff vm~1 vm") and "added" in sh("diff vm vm~1")


def test_fork_rollback_list_and_log(sh):
    first, second = sh.save("vm", A), sh.save("vm", B, "--label step=two")
    assert sh.json("fork vm left right") == {"id": second, "branches": ["left", "right"]}
    third = sh.save("left", C)
    sh("rollback vm vm~1")
    assert [sh.restored(rev) for rev in ("vm", "right", "left", "left~2")] == [A, B, C, A]
    assert {branch["name"]: branch["head"] for branch in sh.json("list")} == {
        "left": third,
        "right": second,
        "vm": first,
    }
    assert sh("list ri").split()[:2] == ["right", second[:12]]
    assert [(entry["id"], entry["abandoned"]) for entry in sh.json("log vm")] == [
        (second, True),
        (first, False),
    ]
    assert "(abandoned)  step=two" in sh("log vm")
    assert [entry["branches"] for entry in sh.json("log")] == [["left"], ["right"], ["vm"]]
    assert len(sh("log left -n 2").splitlines()) == 2
    fourth = sh.save("vm", C)
    assert [line.partition("  ")[0] for line in sh("log --graph").splitlines()] == [
        f"* {fourth[:12]}",
        f"| * {third[:12]}",
        f"| * {second[:12]}",
        "|-'",
        f"* {first[:12]}",
    ]


def test_the_graph_puts_children_above_parents_whatever_the_clocks_said():
    def entry(name, parent, time):
        return LogEntry(name, parent, time, {}, True, False, False)

    root, other = entry("root", None, 100), entry("other", None, 1)
    logs = [[entry("a", "root", 9), root], [entry("x", "other", 8), other], [entry("b", "root", 7), root]]
    entries = graph.merge(logs)
    assert list(graph.draw(entries, [entry.id for entry in entries])) == [
        *("* a", "| * x", "| | * b", "|-|-'", "* | root", "  * other"),
    ]


def test_show_diff_and_stats(sh):
    first = sh.save("vm", A)
    second = sh.save("vm", A[:PAGE] + bytes(PAGE) + A[2 * PAGE :], "--label 'note=a=b \x1b[31m'")
    shown = sh.json("show vm")
    assert (shown["id"], shown["parent"], shown["labels"]) == (second, first, {"note": "a=b \x1b[31m"})
    assert shown["images"]["mem"]["size"] == len(A)
    assert "note=a=b \\x1b[31m" in sh("show vm") and "\x1b" not in sh("log")
    assert sh.json("diff vm~1 vm")["mem"]["ranges"] == [[PAGE, PAGE]]
    assert "4.0 KiB changed" in sh("diff vm~1 vm") and "the same" in sh("diff vm vm")
    stats = sh.json("stats")
    assert (stats["branches"], stats["snapshots"], stats["image_bytes"]) == (1, 2, 2 * len(A))
    assert "stored" in sh("stats")


def test_stage_and_flush(sh):
    sh.save("vm", A)
    staged = sh.save("vm", B, "--stage")
    assert all("staged" in sh(command) for command in ("list", "log vm", "show vm"))
    assert sh.restored("vm", "--spool elsewhere") == A
    assert staged[:12] in sh("flush")
    assert sh.restored("vm", "--spool elsewhere") == B
    assert "staged" not in sh("log vm")
    assert sh("flush") == "Nothing is staged\n"


def test_a_flush_whose_branch_has_moved_says_where_it_went(sh):
    sh.save("vm", A)
    staged = sh.save("vm", B, "--stage")
    sh.save("vm", C, "--spool elsewhere")
    assert "rescue branch, because vm had moved" in sh("flush vm")
    assert (sh.restored("vm"), sh.restored(staged)) == (C, B)


def test_forget_pin_delete_and_gc(sh):
    first, second, _ = sh.save("vm", A), sh.save("vm", B), sh.save("vm", C)
    sh("pin vm~2")
    assert sh.json("forget vm --keep-within 2d")["released"] == []
    assert sh.json("forget vm --keep-last 1")["released"] == [second, first]
    before = contents("store")
    assert sh("gc --dry-run").startswith("Would free")
    assert contents("store") == before
    assert sh.json("gc")["freed_bytes"] > 60 * PAGE
    assert (sh.restored(first), sh.restored("vm")) == (A, C)
    sh.fails(f"restore {second} mem=output")
    assert "released" in sh("log vm")
    sh(f"unpin {first}")
    sh("delete vm")
    sh("gc --patience 1s")
    assert sh("list") == "" and sh.json("list") == []
    assert sum(map(len, contents("store").values())) < 4 * PAGE


def test_verify_names_damage_and_repair_says_what_is_lost(sh):
    saved = sh.save("vm", A)
    assert "no damage" in sh("verify") and sh("repair") == "Nothing needs repair\n"
    victim = max(Path("store/data").iterdir(), key=lambda path: path.stat().st_size)
    data = bytearray(victim.read_bytes())
    data[1000] ^= 1
    victim.write_bytes(data)
    shutil.rmtree("cache", ignore_errors=True)
    assert victim.name in sh.fails("restore vm mem=output")
    assert not Path("output").exists()
    status, out, _ = sh.attempt("verify vm")
    assert status == 1 and victim.name in out and saved in out
    status, out, _ = sh.attempt("verify --json")
    assert status == 1 and json.loads(out)["ok"] is False
    status, out, _ = sh.attempt("repair")
    assert status == 1 and f"lost snapshot {saved}" in out
    sh.save("again", A)
    sh("repair")
    assert sh.restored("vm") == A


@pytest.mark.slow
def test_encryption_and_copy(sh):
    Path("key").write_text("a pass phrase\n")
    Path("other").write_text("another\n")
    assert "key" in sh.fails("init --encrypt")
    assert "encrypted" in sh("init --encrypt --key-file key")
    saved = sh.save("vm", A, "--key-file key")
    assert "encrypted" in sh.fails("list")
    assert "key does not open" in sh.fails("list --key-file other")
    sh("--store sealed init --encrypt --key-file other")
    assert sh.json("copy vm --to sealed --key-file key --to-key-file other")["id"] == saved
    assert sh.restored("vm", "--store sealed --key-file other") == A
    sh("--store plain init")
    sh("copy vm --to ~/plain --branch golden --key-file key")
    assert sh.restored("golden", "--store plain") == A
    sh("--store plain copy golden --to store --to-key-file key")
    assert sh.restored("golden", "--key-file key") == A


def test_paths_and_sizes_as_people_type_them(sh):
    Path("größe 1=2.mem").write_bytes(A)
    store = "'--store=~/my stores/日本/'"
    sh(f"{store} --cache-size '1.5 GiB' save 'équipe/vm 1' 'mém=~/größe 1=2.mem' --cache=~/c/")
    sh(f"restore 'équipe/vm 1' --into '~/out put/' --cache-size 512M {store}")
    assert Path("out put/mém").read_bytes() == A
    assert Path("my stores/日本").is_dir() and not Path("~").exists()


def test_a_file_name_that_is_not_utf8(sh):
    name = os.fsdecode(b"caf\xe9")
    Path(name).write_bytes(A)
    sh(f"save vm mem={name}")
    sh(f"restore vm mem={name}.out")
    assert Path(f"{name}.out").read_bytes() == A


def test_options_stand_anywhere_and_the_later_wins(sh):
    Path("-x").write_bytes(A)
    sh("--store first save --store second -- -vm mem=-x")
    assert not Path("first").exists()
    assert sh.json("--store second list")[0]["name"] == "-vm"


@pytest.mark.parametrize("command", [name for group in COMMANDS.values() for name in group])
def test_every_command_has_help_with_examples(sh, command):
    assert f"  {command} " in sh("--help")
    assert f" {command}" in sh(f"{command} --help").partition("examples:")[2]
    assert sh(f"help {command}") == sh(f"{command} -h")


def test_bench_measures_dedup_and_leaves_the_store_as_it_was(sh):
    sh.save("vm", C)
    before = contents("store"), sorted(os.listdir("store"))
    Path("one").write_bytes(A)
    Path("two").write_bytes(B[:PAGE] + A)
    result = sh.json("bench one two")
    first, second = (step["new_bytes"] for step in result["saves"])
    assert second < 4 * PAGE < 64 * PAGE < first
    assert result["image_bytes"] == 2 * len(A) + PAGE
    assert result["diff"]["moved_bytes"] == 8 * PAGE
    assert (contents("store"), sorted(os.listdir("store"))) == before
    assert "absent" in sh.fails("bench one absent")


def test_bench_needs_no_store_and_takes_an_empty_file(sh, monkeypatch):
    Path("empty").touch()
    assert "restore, cold" in sh("bench empty")
    assert not Path("store").exists()
    monkeypatch.delenv("SNAPSTORE_STORE")
    assert "restore, cold" in sh("bench empty")
