"""A routine gc after the same few changes, among 100 paused sandboxes and among 5,000."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from statistics import median

from benchmarks.prepared import prepared
from benchmarks.report import Table, elapsed, seconds
from snapstore.backends.protocol import traffic_of
from snapstore.limits import MIB, PAGE
from snapstore.store import Store
from tests.support.images import write_sparse
from tests.support.s3 import S3Server

FEW, MANY = 100, 5000
CHANGED = 10
"""Between two runs, so many sandboxes are killed, so many are checkpointed, and so many are new."""
MEMORY_BYTES = 16 * MIB
REPEATS = 5


def _location(sandboxes: int) -> str:
    return f"s3://{S3Server.bucket}/alive-{sandboxes}"


def _checkpoint(store: Store, number: int) -> None:
    name = f"sandboxes/{number}"
    with tempfile.TemporaryDirectory() as folder:
        diff = write_sparse(Path(folder, "diff"), MEMORY_BYTES, {number % 4000: os.urandom(8 * PAGE)})
        store.save(name, {"mem": diff}, diff=["mem"], parent=name, epoch=1)


def _create(store: Store, numbers: Iterable[int]) -> None:
    def create(number: int) -> None:
        store.fork("template", f"sandboxes/{number}", owner="node")
        _checkpoint(store, number)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(create, numbers))


def prepare(folder: Path) -> None:
    with S3Server(folder) as server, tempfile.TemporaryDirectory() as scratch:
        os.environ.update(server.environment())
        (memory := Path(scratch, "mem")).write_bytes(os.urandom(MEMORY_BYTES))
        for sandboxes in (FEW, MANY):
            with Store.init(
                _location(sandboxes), cache=f"{scratch}/cache", spool=f"{scratch}/spool"
            ) as store:
                store.save("template", {"mem": memory})
                _create(store, range(sandboxes))
                store.gc()


def _timed_gc(sandboxes: int, turn: int, folder: Path, *, full: bool) -> tuple[float, int]:
    """Nodes take turns at gc, so it runs with an empty cache. Returns its time and its requests."""
    location, first = _location(sandboxes), turn * CHANGED
    with Store(location, cache=folder / "cache", spool=folder / "spool") as store:
        for number in range(first, first + CHANGED):
            store.delete(f"sandboxes/{number}", epoch=1)
            _checkpoint(store, sandboxes - 1 - number % CHANGED)
        _create(store, range(sandboxes + first, sandboxes + first + CHANGED))
    with Store(location, cache=folder / f"cold-{sandboxes}-{turn}", spool=folder / "spool") as store:

        def collect() -> None:
            if store.gc(full=full).snapshots != CHANGED:
                raise RuntimeError("gc has not collected what the killed sandboxes left")

        return elapsed(collect), traffic_of(store.backend).requests


def alive(table: Table, folder: Path) -> None:
    with contextlib.ExitStack() as stack:
        copy = shutil.copytree(stack.enter_context(prepared("alive", prepare)), folder / "server")
        os.environ.update(stack.enter_context(S3Server(copy)).environment(), SNAPSTORE_S3_HEDGE="0")
        turns = count()
        for name, repeats in (("A routine gc", REPEATS), ("gc --full", 1)):
            runs = [
                [_timed_gc(size, turn, folder, full=repeats == 1) for size in (FEW, MANY)]
                for _, turn in zip(range(repeats), turns, strict=False)
            ]
            for place, (measure, show) in enumerate([("time", seconds), ("requests", "{:.0f}".format)]):
                few, many = (median(run[side][place] for run in runs) for side in (0, 1))
                table.add(f"{name} among {MANY:,}: {measure}", show(many), f"{show(few)} ({FEW})", many / few)
