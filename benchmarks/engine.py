"""The engine on a directory store: beside its peers on a real guest's images, and as things grow."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import corpus, growth, limit, scaling
from benchmarks.report import Table, chosen_rows, elapsed, keep_for_plot, rate, seconds, size
from benchmarks.tools import SNAPSTORE, Borg, BorgPages, Restic, Snapstore, Tool, Zstd, environment, warm
from snapstore.kernel import hash_pages, paths


class Run(NamedTuple):
    save_s: float
    restore_s: float
    first_bytes: int
    later_bytes: int


def run_corpus(kind: type[Tool], steps: list[corpus.Step], folder: Path, repeats: int) -> Run:
    """Save the six steps into a new store, and restore the last. Give the median of each figure."""
    runs = []
    for _ in range(repeats):
        tool = kind(folder / "tool")
        times, sizes = [], []
        for step in steps:
            warm(step.mem, step.disk)
            times.append(tool.save(step))
            sizes.append(tool.stored_bytes())
        restore_s = tool.restore(steps[-1], check=not runs)
        runs.append(Run(sum(times), restore_s, sizes[0], sizes[-1] - sizes[0]))
        print(
            f"{kind.name}: saves {', '.join(map(seconds, times))}; restore {seconds(restore_s)}",
            file=sys.stderr,
        )
        shutil.rmtree(tool.folder)
    return Run(*map(statistics.median_low, zip(*runs, strict=True)))


def without_holes(step: corpus.Step, folder: Path) -> corpus.Step:
    """QEMU leaves untouched memory as holes, which only some tools skip. Firecracker writes it out."""
    folder.mkdir()
    subprocess.run(["cp", "--sparse=never", step.mem, folder], check=True)
    subprocess.run(["cp", "--sparse=always", step.disk, folder], check=True)
    return corpus.Step(step.name, folder / "mem", folder / "disk")


def compare(kind: type[Tool], table: Table, folder: Path, *, dense: bool = False) -> None:
    steps = corpus.steps()
    if dense:
        steps = [without_holes(step, folder / str(number)) for number, step in enumerate(steps)]
    ours, peer = run_corpus(Snapstore, steps, folder, 3), run_corpus(kind, steps, folder, 1)
    if not dense:
        for tool, run in ((Snapstore, ours), (kind, peer)):
            keep_for_plot(f"corpus-{tool.__name__}", (tool.name, run._asdict()))

    def add_time(measure: str, mine: float, theirs: float, least: int) -> None:
        goal = (f"{least} times its speed", theirs / mine >= least) if kind is Restic else ("", None)
        table.add(measure, seconds(mine), f"{seconds(theirs)} ({kind.name})", theirs / mine, *goal)

    def add_size(measure: str, mine: int, theirs: int, most: float | None) -> None:
        goal = (f"under {most}", mine / theirs < most) if most else ("", None)
        table.add(measure, size(mine), f"{size(theirs)} ({kind.name})", mine / theirs, *goal)

    add_time(
        "Saving the six steps" + dense * ", memory without holes", ours.save_s, peer.save_s, 6 if dense else 7
    )
    if not dense:
        add_time("Restoring the last step", ours.restore_s, peer.restore_s, 3)
        add_size("Bytes of the first step", ours.first_bytes, peer.first_bytes, None)
        most = {Restic: 0.40, BorgPages: 1}.get(kind)
        add_size("Bytes added after the first step", ours.later_bytes, peer.later_bytes, most)


def hashing(table: Table, folder: Path) -> None:
    from blake3 import blake3

    key, data = os.urandom(32), os.urandom(16 << 20)
    for path in paths():
        pairs = [
            (elapsed(partial(hash_pages, key, data, path)), elapsed(lambda: blake3(data, key=key).digest()))
            for _ in range(41)
        ]
        ours, peer = map(statistics.median, zip(*pairs, strict=True))
        goal = ("0.85", peer / ours >= 0.85) if path == paths()[0] else ("", None)
        speeds = rate(len(data), ours), f"{rate(len(data), peer)} (blake3, streaming)"
        table.add(f"Page hashing on one core, {path}", *speeds, peer / ours, *goal)


def start_up(table: Table, folder: Path) -> None:
    tool = Snapstore(folder / "tool")
    (folder / "image").write_bytes(os.urandom(1 << 20))
    tool.run("save", "vm", f"mem={folder / 'image'}")
    tool.run("fork", "vm", *(f"fork{number}" for number in range(9)))
    commands = {
        "bare": [sys.executable, "-c", "pass"],
        "`snapstore --help`": [SNAPSTORE, "--help"],
        "`snapstore list`, 10 branches": [SNAPSTORE, "--store", tool.location, "list"],
    }
    variables = environment(SNAPSTORE_CACHE=str(tool.cache), SNAPSTORE_SPOOL=str(folder / "spool"))

    def time_of(command: list) -> float:
        return elapsed(lambda: subprocess.run(command, env=variables, stdout=subprocess.DEVNULL, check=True))

    rounds = [[time_of(command) for command in commands.values()] for _ in range(31)]
    bare, *times = map(statistics.median, zip(*rounds, strict=True))
    for name, ours in zip(list(commands)[1:], times, strict=True):
        table.add(
            name, seconds(ours), f"{seconds(bare)} (bare Python)", ours / bare, "at most 3", ours <= 3 * bare
        )


ROWS = {
    "hashing": hashing,
    "restic": partial(compare, Restic),
    "restic-dense": partial(compare, Restic, dense=True),
    "zstd": partial(compare, Zstd),
    "borg": partial(compare, Borg),
    "borg-4k": partial(compare, BorgPages),
    "limit": limit.against_the_limit,
    "diff": scaling.diffs_and_forks,
    "depth": scaling.depth,
    "memory": scaling.memory,
    "growth": growth.tenfold,
    "restore-depth": growth.restore_at_depth,
    "start-up": start_up,
}


def main() -> None:
    table = Table("The engine on a directory")
    for row in chosen_rows(ROWS, __doc__):
        with tempfile.TemporaryDirectory(prefix="snapstore-benchmark-") as folder:
            row(table, Path(folder))
    table.print()


if __name__ == "__main__":
    main()
