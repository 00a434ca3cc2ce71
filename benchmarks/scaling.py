"""How time and memory grow with the image, the store and the history. Times are taken in process."""

import contextlib
import itertools
import os
import random
import re
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from benchmarks.report import Table, elapsed, seconds, size
from benchmarks.synthetic import CLUSTERS, GIB, PAGE, RUN_PAGES, Pages, write_diff, write_image
from benchmarks.tools import SNAPSTORE, environment, size_of
from snapstore.store import Store

REPEATS = 15
seeds = itertools.count()


def node(location: Path, name: str = "writer") -> Store:
    home = Path(f"{location}-{name}")
    return Store(location, cache=home / "cache", spool=home / "spool")


def save_image(store: Store, branch: str, folder: Path, size_bytes: int) -> None:
    image = write_image(folder / "image", size_bytes, next(seeds))
    store.save(branch, {"mem": image})
    image.unlink()


def interleaved(measures: Sequence[Callable[[], float]], repeats: int = REPEATS) -> list[float]:
    """Take turns, so that a drift of the machine falls on all alike. Give each one's median."""
    os.sync()
    rounds = [[measure() for measure in measures] for _ in range(repeats)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def add_pair(
    table: Table, measure: str, large: float, small: float, against: str, most: float | None
) -> None:
    goal = (f"at most {most}", large / small <= most) if most else ("", None)
    table.add(measure, seconds(large), f"{seconds(small)} ({against})", large / small, *goal)


def diffs_and_forks(table: Table, folder: Path) -> None:
    with node(folder / "small") as small, node(folder / "large") as large, node(folder / "full") as full:
        for store, size_bytes in ((small, GIB), (large, 16 * GIB), (full, GIB)):
            save_image(store, "vm", folder, size_bytes)
            store.fork("vm", "base")
        for number in range(9):
            save_image(full, f"other{number}", folder, GIB)

        def diff(store: Store, size_bytes: int, clusters: int = CLUSTERS) -> float:
            path = write_diff(folder / "diff", size_bytes, next(seeds), clusters=clusters)
            parent = store.resolve("vm")
            os.sync()
            return elapsed(lambda: store.save("vm", {"mem": path}, diff=["mem"], parent=parent))

        cases = [(small, GIB), (large, 16 * GIB), (full, GIB)]
        base, on_large, in_full = interleaved([partial(diff, *case) for case in cases])
        add_pair(table, "A 16 MiB Diff on a 16 GiB image", on_large, base, "1 GiB image", 1.5)
        add_pair(table, "A 16 MiB Diff in a store ten times as large", in_full, base, "the small store", 1.5)
        base, on_large = interleaved([partial(diff, *case, 256) for case in cases[:2]], 7)
        add_pair(
            table, "The same in 256 clusters, not 8, on a 16 GiB image", on_large, base, "1 GiB image", None
        )
        _forks(table, small, large)


def _forks(table: Table, small: Store, large: Store) -> None:
    def page_bytes() -> int:
        return sum(
            size_of(Path(store.location, part)) for store in (small, large) for part in ("data", "packs")
        )

    def fork(store: Store) -> float:
        return elapsed(lambda: store.fork("vm", f"fork{next(seeds)}"))

    def rollback(store: Store) -> float:
        return elapsed(lambda: store.rollback("vm", "vm~1"))

    before = page_bytes()
    for name, verb in (("Fork", fork), ("Rollback", rollback)):
        on_small, on_large = interleaved([partial(verb, small), partial(verb, large)])
        add_pair(table, f"{name}, 16 GiB image", on_large, on_small, "1 GiB image", 1.2)
    written = page_bytes() - before
    table.add("Pages written by forks and rollbacks", size(written), "", None, "none", before > 0 == written)


def deepen(store: Store, snapshots: int, branch: str = "vm") -> None:
    """Add small, scattered Diffs to the branch's image `mem`, which has 1 GiB."""
    chance, pages, head = random.Random(seed := next(seeds)), Pages(seed), store.resolve(branch)
    keep = sorted(set(store.show(head).images) - {"mem"})
    # In memory, since a disk can be slow to free a file's scattered blocks.
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as diff:
        for _ in range(snapshots):
            diff.truncate(0)
            diff.truncate(GIB)
            for _ in range(16):
                os.pwrite(diff.fileno(), pages.take(4), chance.randrange(GIB // PAGE - 4) * PAGE)
            head = store.save(branch, {"mem": diff.name}, diff=["mem"], parent=head, keep=keep).id


def depth(table: Table, folder: Path) -> None:
    chance = random.Random(1)
    with node(folder / "deep") as store:
        save_image(store, "vm", folder, GIB)
        shutil.copytree(folder / "deep", folder / "shallow")
        deepen(store, 999)

    def first_page(location: Path) -> float:
        offset = chance.randrange(0, GIB, 4 * RUN_PAGES * PAGE)
        started = time.perf_counter()
        with node(location, f"reader{next(seeds)}") as reader, reader.open("vm") as snapshot:
            page = snapshot.image("mem").read(offset, PAGE)
            elapsed_s = time.perf_counter() - started
        if page == bytes(PAGE):
            raise RuntimeError("the page that was timed is not a stored one")
        return elapsed_s

    shallow, deep = interleaved([partial(first_page, folder / name) for name in ("shallow", "deep")], 51)
    add_pair(table, "Open and read a page at depth 1,000, empty cache", deep, shallow, "depth 1", 1.5)


def memory(table: Table, folder: Path) -> None:
    peaks = {}
    for gib in (1, 16):
        image = write_image(folder / "image", gib * GIB, next(seeds))
        home = folder / f"{gib}"
        options = ["--store", home / "store", "--cache", home / "cache", "--spool", home / "spool"]
        os.sync()
        peaks["saving", gib] = watch([SNAPSTORE, *options, "save", "vm", f"mem={image}"])
        peaks["restoring", gib] = watch([SNAPSTORE, *options, "restore", "vm", f"mem={home / 'out'}"])
        subprocess.run(["cmp", image, home / "out"], check=True)
        shutil.rmtree(home)
    for verb in ("saving", "restoring"):
        small, large = peaks[verb, 1][0], peaks[verb, 16][0]
        table.add(
            f"Peak private memory, {verb} a 16 GiB image",
            *(size(large), f"{size(small)} (1 GiB image)", large / small, "under 300 MiB", large < 300 << 20),
        )


def watch(command: list[str | Path]) -> tuple[int, float]:
    """Run a command. Give the peak of its anonymous memory, read every 2 ms, and its seconds."""
    started, peak_bytes = time.perf_counter(), 0
    with subprocess.Popen(command, env=environment(), stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with contextlib.suppress(OSError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                private = re.findall(r"^(?:RssAnon|RssShmem|VmSwap):\s*(\d+) kB", status, re.MULTILINE)
                peak_bytes = max(peak_bytes, 1024 * sum(map(int, private)))
            time.sleep(0.002)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return peak_bytes, time.perf_counter() - started
