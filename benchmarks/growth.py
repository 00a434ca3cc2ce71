"""Time and peak memory of whole commands, at the usual image, store and history and at ten times each."""

import os
import shutil
import statistics
import subprocess
from collections.abc import Callable
from pathlib import Path

from benchmarks.report import Table, elapsed, keep_for_plot, seconds, size
from benchmarks.scaling import deepen, node, save_image, seeds, watch
from benchmarks.synthetic import GIB, PAGE, Pages, write_diff, write_image
from benchmarks.tools import SNAPSTORE, environment

USUAL_DEPTH = 200
REPEATS = 3

Cost = tuple[float, int]
"""Seconds, and peak private bytes."""


def _cost(home: Path, *arguments: str | Path, before: Callable[[], object] = lambda: None) -> Cost:
    """The median of a few runs, on the node that made the store."""
    options = ["--store", home, "--cache", f"{home}-writer/cache", "--spool", f"{home}-writer/spool"]
    runs = []
    for _ in range(REPEATS):
        before()
        runs.append(watch([SNAPSTORE, *options, *arguments]))
    peak_bytes, taken_s = map(statistics.median, zip(*runs, strict=True))
    return taken_s, peak_bytes


def _restore_cost(home: Path, out: Path) -> Cost:
    """Replacing the last run's file would time how the file system frees it."""
    return _cost(home, "restore", "vm", f"mem={out}", before=lambda: out.unlink(missing_ok=True))


def _of_image(folder: Path, times: int) -> dict[str, Cost]:
    home, image = folder / "store", write_image(folder / "image", times * GIB, next(seeds))

    def empty() -> None:
        for path in (home, f"{home}-writer"):
            shutil.rmtree(path, ignore_errors=True)

    return {
        "save": _cost(home, "save", "vm", f"mem={image}", before=empty),
        "restore": _restore_cost(home, folder / "out"),
    }


def _of_store(folder: Path, times: int) -> dict[str, Cost]:
    home, diff = folder / "store", folder / "diff"
    with node(home) as store:
        for number in range(times):
            save_image(store, f"vm{number}", folder, GIB)
    save = ("save", "vm0", f"mem={diff}", "--diff", "mem", "--parent", "vm0")
    return {
        "save a Diff": _cost(home, *save, before=lambda: write_diff(diff, GIB, next(seeds))),
        "gc": _cost(home, "gc"),
        "verify": _cost(home, "verify"),
    }


def _of_history(folder: Path, times: int) -> dict[str, Cost]:
    home = folder / "store"
    with node(home) as store:
        save_image(store, "vm", folder, GIB)
        deepen(store, times * USUAL_DEPTH - 1)
    return {
        "restore": _restore_cost(home, folder / "out"),
        "log": _cost(home, "log", "vm"),
        "gc": _cost(home, "gc"),
    }


def restore_at_depth(table: Table, folder: Path) -> None:
    """The image has no holes, so its content has the same size at both depths."""
    home, pages = folder / "store", Pages(next(seeds))
    with open(folder / "image", "wb") as image:
        image.writelines(pages.take(1024) for _ in range(GIB // (1024 * PAGE)))
    with node(home) as store:
        store.save("vm", {"mem": folder / "image"})
        deepen(store, USUAL_DEPTH - 1)
        store.fork("vm", "early")
        deepen(store, 9 * USUAL_DEPTH)

    def restore(rev: str) -> float:
        (folder / "out").unlink(missing_ok=True)
        os.sync()
        command = [
            SNAPSTORE,
            "--store",
            home,
            "--cache",
            folder / "cache",
            "restore",
            rev,
            f"mem={folder}/out",
        ]
        return elapsed(
            lambda: (
                subprocess.run(command, env=environment(), stdout=subprocess.DEVNULL, check=True),
                os.sync(),
            )
        )

    deep, early = map(
        statistics.median, zip(*[(restore("vm"), restore("early")) for _ in range(5)], strict=True)
    )
    measure = f"Restore after {10 * USUAL_DEPTH:,} snapshots; peer: after {USUAL_DEPTH}"
    table.add(measure, seconds(deep), seconds(early), deep / early, "within 1.3", deep <= 1.3 * early)


AXES = {
    "a 1 GiB image": _of_image,
    "a store of one such image": _of_store,
    f"{USUAL_DEPTH} snapshots of one": _of_history,
}


def tenfold(table: Table, folder: Path) -> None:
    figures = {}
    for axis, measure in AXES.items():
        costs = []
        for times in (1, 10):
            (place := folder / "run").mkdir()
            costs.append(measure(place, times))
            shutil.rmtree(place)
        figures[axis] = {command: [cost[command] for cost in costs] for command in costs[0]}
        for command, (usual, large) in figures[axis].items():
            shown = (f"{seconds(taken_s)}, {size(peak_bytes)}" for taken_s, peak_bytes in (large, usual))
            table.add(f"{command}, at ten times {axis}", *shown, large[0] / usual[0])
    keep_for_plot("growth", figures)
