"""Tables of figures, printed as Markdown, and the choice of rows on the command line."""

import argparse
import json
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

COLUMNS = ("Measure", "Ours", "Peer", "Ratio", "Target", "Met")
FIGURES = Path(__file__).parents[1] / "build/figures"


class Table:
    def __init__(self, title: str) -> None:
        self._title = title
        self._rows: list[tuple[str, ...]] = []
        self._notes: list[str] = []

    def add(
        self,
        measure: str,
        ours: str,
        peer: str = "",
        ratio: float | None = None,
        target: str = "",
        met: bool | None = None,
    ) -> None:
        verdict = "" if met is None else "yes" if met else "no"
        self._rows.append((measure, ours, peer, "" if ratio is None else f"{ratio:.3g}", target, verdict))

    def compare(self, measure: str, ours: list[float], peer: list[float], name: str, most: float = 0) -> None:
        """Add the medians of two lists of seconds. `most` is the target for their ratio."""
        mine, theirs = statistics.median(ours), statistics.median(peer)
        target = (f"at most {most:g}", mine <= most * theirs) if most else ()
        self.add(measure, seconds(mine), f"{seconds(theirs)} ({name})", mine / theirs, *target)

    def note(self, text: str) -> None:
        self._notes.append(text)

    def print(self) -> None:
        widths = [max(map(len, column)) for column in zip(COLUMNS, *self._rows, strict=True)]
        print(f"\n### {self._title}\n\n{machine()}\n")
        for row in (COLUMNS, tuple("-" * width for width in widths), *self._rows):
            cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
            print(f"| {' | '.join(cells)} |")
        print(*(f"\n{note}\n" for note in self._notes), sep="", end="", flush=True)


def keep_for_plot(name: str, figures: object) -> None:
    FIGURES.mkdir(parents=True, exist_ok=True)
    (FIGURES / f"{name}.json").write_text(json.dumps(figures))


def machine() -> str:
    from snapstore.kernel import vector_path

    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = len(os.sched_getaffinity(0))
    return f"{model[1] if model else os.uname().machine}, {cores} cores, vector path {vector_path()}."


def seconds(value: float) -> str:
    if value >= 1:
        return f"{value:.2f} s"
    return f"{value * 1e3:.1f} ms" if value >= 1e-3 else f"{value * 1e6:.1f} us"


def size(count: float) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if abs(count) >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def rate(count: float, elapsed_s: float) -> str:
    return f"{count / elapsed_s / 1e6:,.0f} MB/s"


def elapsed(function: Callable[[], object]) -> float:
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def median_time(function: Callable[[], object], repeats: int = 5) -> float:
    return statistics.median(elapsed(function) for _ in range(repeats))


def chosen_rows(rows: Mapping[str, T], description: str | None) -> list[T]:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(rows)}; all by default")
    names = parser.parse_args().rows
    if unknown := [name for name in names if name not in rows]:
        parser.error(f"no row is called {unknown[0]}; choose from {', '.join(rows)}")
    return [rows[name] for name in names or rows]


def run_rows(title: str, rows: Mapping[str, Callable[[Table, Path], None]], description: str | None) -> None:
    """Runs each chosen row in an empty folder of its own, and prints their table."""
    table = Table(title)
    for row in chosen_rows(rows, description):
        with tempfile.TemporaryDirectory() as folder:
            row(table, Path(folder))
    table.print()
