"""The code interpreter under QEMU, against that of another checkout, through E2B's SDK.

Each checkout builds its own template and runs its own service, and the two take turns.
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from e2b_code_interpreter import Sandbox

from benchmarks.report import Table, elapsed, seconds
from benchmarks.sandbox import QUIET
from tests.support.service import Service

SANDBOXES = 7
CELLS = 30
TARGET = 1.5
_SEED = "import sys, tests.support.service as s; s.seeded_store(sys.argv[1], ['code-interpreter-v1'])"
_PLOT = "import matplotlib.pyplot as plt; plt.plot([1, 4, 9]); plt.show()"
_CREATE, _FIRST, _SUM = "Create a sandbox", "Create one and run its first cell", "`run_code` of `1 + 1`"


@contextlib.contextmanager
def _node(checkout: Path, folder: Path) -> Iterator[Service]:
    folder.mkdir()
    # Its page server ignores the working folder, and would import whichever checkout is installed.
    inside = ["env", "-C", str(checkout), f"PYTHONPATH={checkout}"]
    subprocess.run([*inside, sys.executable, "-c", _SEED, folder / "store"], check=True)
    with Service(folder / "store", folder / "node", *QUIET, prefix=inside) as node:
        yield node


def _cell_s(sandbox: Sandbox, code: str, text: str | None = None, **options: object) -> float:
    def run() -> None:
        execution = sandbox.run_code(code, **options)
        if execution.error is not None or execution.text != text:
            raise RuntimeError(f"{code!r} gave {execution}")

    return elapsed(run)


def _round(nodes: list[Service], times: list[dict[str, list[float]]], *, new_context: bool) -> None:
    sandboxes: list[Sandbox] = []
    for node, own in zip(nodes, times, strict=True):
        own[_CREATE].append(elapsed(lambda node=node: sandboxes.append(Sandbox.create(**node.opts))))
        own[_FIRST].append(own[_CREATE][-1] + _cell_s(sandboxes[-1], "1 + 1", "2"))
    for _ in range(CELLS):
        for sandbox, own in zip(sandboxes, times, strict=True):
            own[_SUM].append(_cell_s(sandbox, "1 + 1", "2"))
    for sandbox, own in zip(sandboxes, times, strict=True):
        own["The first plot"].append(_cell_s(sandbox, _PLOT))
        if new_context:
            context = sandbox.create_code_context()
            own["The first cell of a new context"].append(_cell_s(sandbox, "1 + 1", "2", context=context))
        sandbox.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path, help="a checkout of the release to compare with, with its C built")
    checkouts = [Path(__file__).parents[1], parser.parse_args().peer.absolute()]
    ours, peer = times = [defaultdict(list), defaultdict(list)]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        nodes = [stack.enter_context(_node(path, Path(folder, str(i)))) for i, path in enumerate(checkouts)]
        for number in range(SANDBOXES):
            _round(nodes, times, new_context=number == 0)
    table = Table("The code interpreter, under emulation")
    for row in ours:
        mine, theirs = median(ours[row]), median(peer[row])
        target = (f"at most {TARGET}", mine <= TARGET * theirs) if row in (_CREATE, _FIRST, _SUM) else ()
        table.add(row, seconds(mine), seconds(theirs), mine / theirs, *target)
    table.print()


if __name__ == "__main__":
    main()
