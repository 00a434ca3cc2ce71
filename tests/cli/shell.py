"""Running the command, and making files for it."""

import json
import os
import random
import shlex
import signal
import subprocess
import sys
from pathlib import Path

from snapstore.cli import main
from tests.support.images import PAGE

CHECKOUT = Path(__file__).parents[2]


def image(seed, pages=64, tail=0):
    """Distinct pages, then zeros, then a part of a page."""
    chance = random.Random(seed)
    return chance.randbytes(pages * PAGE) + bytes(pages // 2 * PAGE) + chance.randbytes(tail)


class Shell:
    """Runs commands in this process, which is quick; `spawn` is for what needs a real one."""

    def __init__(self, home, capture):
        self.home = home
        self._capture = capture

    def attempt(self, line):
        self._capture.readouterr()
        handler = signal.getsignal(signal.SIGTERM)
        try:
            status = main(shlex.split(line))
        except SystemExit as exit:
            status = exit.code
        finally:
            signal.signal(signal.SIGTERM, handler)
        out, err = self._capture.readouterr()
        assert "Traceback" not in err and "internal error" not in err, err
        return status, out, err

    def __call__(self, line):
        status, out, err = self.attempt(line)
        assert (status, err) == (0, "")
        return out

    def json(self, line):
        return json.loads(self(f"--json {line}"))

    def fails(self, line, status=1):
        actual, _, err = self.attempt(line)
        assert actual == status, err
        assert err.startswith("snapstore")
        return err

    def save(self, branch, data, options=""):
        (self.home / "input").write_bytes(data)
        return self.json(f"save {branch} mem=input {options}")["id"]

    def restored(self, rev, options=""):
        self(f"restore {rev} mem=output {options}")
        return (self.home / "output").read_bytes()

    def spawn(self, line, *, prelude="", wrapper=(), **options):
        """`prelude` is Python to run first, to place a fault."""
        code = f"{prelude}\nfrom snapstore.cli import command\ncommand()"
        return subprocess.Popen(
            [*wrapper, sys.executable, "-c", code, *shlex.split(line)],
            env={**os.environ, "PYTHONPATH": str(CHECKOUT)},
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options},
        )

    def finish(self, line, **options):
        process = self.spawn(line, **options)
        out, err = process.communicate(timeout=300)
        assert "Traceback" not in (err or "") and "internal error" not in (err or ""), err
        return process.returncode, out, err
