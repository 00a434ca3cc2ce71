"""The command as a process: signals, pipes, terminals and start-up."""

import itertools
import os
import pty
import signal
import subprocess
from pathlib import Path

import pytest

from snapstore.kernel import frames
from tests.cli.shell import image

A, B = image(1), image(2)

SIGNAL_AT_STEP = """
import itertools, os
steps = itertools.count()
def signalling(call):
    def step(*args, **options):
        if next(steps) == {step}:
            os.kill(os.getpid(), {signal})
        return call(*args, **options)
    return step
os.rename, os.unlink, os.writev = map(signalling, (os.rename, os.unlink, os.writev))
"""


@pytest.mark.slow
@pytest.mark.parametrize("first", [False, True], ids=["on a branch", "creating the store"])
def test_kill_9_at_each_step_of_a_save_leaves_the_old_head_or_the_new(sh, first):
    outcomes = set()
    for step in itertools.count():
        where = f"--store store{step} --cache cache{step}"
        if not first:
            sh.save("vm", A, where)
        Path("new").write_bytes(B)
        prelude = SIGNAL_AT_STEP.format(step=step, signal=int(signal.SIGKILL))
        status, _, _ = sh.finish(f"save vm mem=new {where}", prelude=prelude)
        if status == 0:
            break
        assert status == -signal.SIGKILL
        absent = first and sh.attempt(f"show vm {where}")[0] == 1
        outcomes.add(None if absent else sh.restored("vm", where))
        sh.save("vm", B + A, where)
        assert sh.restored("vm", where) == B + A
        sh(f"verify {where}")
    assert outcomes == {None if first else A, B}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_save_says_so_and_changes_no_branch(sh, number):
    sh.save("vm", A)
    Path("new").write_bytes(B)
    # A shell starts background jobs, and so perhaps these tests, with Ctrl-C ignored.
    prelude = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    prelude += SIGNAL_AT_STEP.format(step=3, signal=int(number))
    assert sh.finish("save vm mem=new", prelude=prelude) == (128 + number, "", "snapstore: interrupted\n")
    assert sh.restored("vm") == A


@pytest.mark.slow
def test_of_saves_racing_on_one_branch_none_is_silently_lost(sh):
    sh.save("vm", A)
    for seed in range(4):
        Path(f"racer{seed}").write_bytes(image(10 + seed, pages=512))
    racers = [sh.spawn(f"save vm mem=racer{seed} --label seed={seed}") for seed in range(4)]
    errors = [racer.communicate(timeout=300)[1] for racer in racers]
    logged = {int(entry["labels"]["seed"]): entry["id"] for entry in sh.json("log vm")[:-1]}
    assert logged and set(logged) == {seed for seed, racer in enumerate(racers) if racer.returncode == 0}
    for seed, error in enumerate(errors):
        if seed in logged:
            assert sh.restored(logged[seed]) == image(10 + seed, pages=512)
        else:
            assert error.startswith("snapstore: ") and "'vm'" in error


def test_a_closed_pipe_ends_the_command_quietly(sh):
    sh.save("vm", A)
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        assert sh.finish("log", stdout=pipe) == (128 + signal.SIGPIPE, None, "")


def test_output_that_cannot_be_written_is_a_failure(sh):
    sh.save("vm", A)
    with open("/dev/full", "w") as full:
        assert sh.finish("list", stdout=full) == (1, None, "snapstore: No space left on device\n")


def test_a_terminal_gets_a_progress_bar_and_the_result_stays_clean(sh, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    Path("input").write_bytes(A)
    ours, theirs = pty.openpty()
    process = sh.spawn("save vm mem=input --json", stderr=theirs, stdin=subprocess.DEVNULL)
    os.close(theirs)
    drawn = b""
    with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError):
        while True:
            drawn += terminal.read(4096)
    assert process.communicate(timeout=120)[0].startswith('{"id": ')
    assert b"Saving" in drawn and b"KiB" in drawn


@pytest.mark.parametrize(
    ("line", "unwanted"),
    [
        ("--help", {"snapstore.store", "typing", "json", "shutil"}),
        ("list", {"snapstore.local.index", "pyzstd"}),
        ("restore vm mem=output", {"snapstore.local.index", *["pyzstd"] * frames.IN_C}),
    ],
)
def test_a_command_loads_only_what_it_uses(sh, line, unwanted):
    sh.save("vm", A)
    prelude = """
import atexit, os, sys
before, os._exit = set(sys.modules), sys.exit
atexit.register(lambda: print(*set(sys.modules) - before, file=sys.stderr))
"""
    status, _, loaded = sh.finish(line, prelude=prelude)
    assert status == 0 and "snapstore.cli" in loaded.split()
    assert not set(loaded.split()) & (unwanted | {"boto3", "rich", "cryptography", "fastapi", "pyfuse3"})
