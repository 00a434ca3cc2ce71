"""Lazy serving: cold resumes from a far bucket, the fault path, and the mount. Needs root.

The first run builds a guest, its history and its traces, which takes about ten minutes.
"""

import contextlib
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path

from benchmarks.report import Table, chosen_rows, elapsed, rate, seconds, size
from benchmarks.serving_guest import stage
from benchmarks.serving_passthrough import passthrough
from benchmarks.serving_replay import Replayer, serve_memory
from benchmarks.serving_resume import cold_resumes, depth, great_depth, locality_bytes, round_trips
from snapstore import Store
from snapstore.limits import PAGE
from snapstore.serving import PageServer
from snapstore.sparse import data_ranges

REPEATS = 5
FAULTS = 50_000
MAPPINGS = 16


def write_trace(path: Path, runs: Iterable[tuple[int, int]]) -> Path:
    path.write_bytes(array("Q", [number for first, count in runs for number in (0, first, count)]))
    return path


def nonzero_pages(path: Path) -> Iterator[tuple[int, bytes]]:
    zeros = bytes(PAGE)
    with open(path, "rb") as file:
        for offset, length in data_ranges(file.fileno()):
            for at in range(offset, offset + length, PAGE):
                if (page := os.pread(file.fileno(), PAGE, at)) != zeros:
                    yield at // PAGE, page


def uncache(path: Path) -> None:
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def stored(folder: Path, **images: Path) -> str:
    with Store(str(folder / "store")) as store:
        store.save("vm", images)
        return store.location


def faults(table: Table, folder: Path) -> None:
    memory = stage("shallow").folder / "mem"
    pages = random.Random(1).sample([page for page, _ in nonzero_pages(memory)], FAULTS)
    trace = write_trace(folder / "trace", [(page, 1) for page in pages])
    replayer = Replayer(folder, memory, os.devnull, trace)
    location = stored(folder, mem=memory)
    times: dict[str, list[float]] = {"ours": [], "peer": [], "mount": [], "fork": []}
    with (
        serve_memory(location, "vm", folder / "ours"),
        replayer.minimal_handler(folder / "peer"),
        PageServer(location, folder / "server") as server,
        server.attach("vm", prefetch=False, record_s=0) as view,
    ):
        # The first round is the one that decodes.
        for _ in range(REPEATS + 1):
            times["ours"].append(replayer.by_userfaultfd(folder / "ours"))
            times["peer"].append(replayer.by_userfaultfd(folder / "peer"))
            uncache(view.path("mem"))
            times["mount"].append(replayer.by_file(view.path("mem")))
            times["fork"].append(replayer.by_file(view.path("mem")))
    ours, peer, mount, fork = (statistics.median(found[1:]) / FAULTS for found in times.values())
    measure = "A fault on a decoded, cached page, userfaultfd; peer: minimal C handler"
    table.add(measure, seconds(ours), seconds(peer), ours / peer, "at most 1.5", ours <= 1.5 * peer)
    measure = "The same touch through a mount, first VM"
    table.add(measure, seconds(mount), seconds(peer), mount / peer, "at most 1.3", mount <= 1.3 * peer)
    for way, name in (("ours", "userfaultfd"), ("mount", "a mount")):
        first = times[way][0] / FAULTS
        table.add(
            f"The same when no frame is decoded yet, through {name}",
            seconds(first),
            seconds(peer),
            first / peer,
        )
    table.add("The same touch through a mount, later forks", seconds(fork), seconds(peer), fork / peer)


def sequential(table: Table, folder: Path) -> None:
    # Zero pages cost us nothing, so they are left out.
    with open(folder / "disk", "wb") as dense:
        dense.writelines(page for _, page in nonzero_pages(stage("shallow").folder / "disk"))
    length = (folder / "disk").stat().st_size

    def read(path: Path) -> float:
        uncache(path)
        return elapsed(
            lambda: subprocess.run(["dd", f"if={path}", "of=/dev/null", "bs=1M", "status=none"], check=True)
        )

    with (
        PageServer(stored(folder, disk=folder / "disk"), folder / "server") as server,
        server.attach("vm", record_s=0) as view,
        passthrough(folder / "peer", [folder / "disk"]),
    ):
        pairs = [(read(view.path("disk")), read(folder / "peer/disk")) for _ in range(REPEATS + 1)]
    # The best of each: the peer is slow whenever the host has dropped its file from the page cache.
    ours, peer = map(min, zip(*pairs[1:], strict=True))
    measure = f"Sequential read of {size(length)} through a warm mount; peer: pass-through pyfuse3"
    table.add(
        measure, rate(length, ours), rate(length, peer), peer / ours, "at least 0.7", peer >= 0.7 * ours
    )
    table.add(
        "The same at its first reading",
        *(rate(length, taken_s) for taken_s in pairs[0]),
        pairs[0][1] / pairs[0][0],
    )


def freeze(table: Table, folder: Path) -> None:
    chance = random.Random(1)
    times: dict[int, list[float]] = {16: [], 1: []}
    with Store(str(folder / "store")) as store:
        for gib in times:
            with open(folder / "disk", "wb") as disk:
                disk.truncate(gib << 30)
                for offset in range(0, gib << 30, 1 << 20):
                    os.pwrite(disk.fileno(), chance.randbytes(PAGE), offset)
            store.save(str(gib), {"disk": folder / "disk"})
    with PageServer(str(folder / "store"), folder / "server") as server:
        views = {gib: server.attach(str(gib), writable=["disk"], record_s=0) for gib in times}
        for _ in range(25):
            for gib, view in views.items():
                with open(view.path("disk"), "r+b", buffering=0) as disk:
                    for page in chance.sample(range((gib << 30) // PAGE), 500):
                        os.pwrite(disk.fileno(), bytes(PAGE), page * PAGE)
                started = time.perf_counter()
                frozen = view.freeze()
                times[gib].append(time.perf_counter() - started)
                assert frozen.changed_bytes == 500 * PAGE
                view.saved(frozen, view.snapshot)
    large, small = map(statistics.median, times.values())
    measure = "Freezing 500 scattered writes, 16 GiB disk; peer: 1 GiB"
    table.add(
        measure, seconds(large), seconds(small), large / small, "the same (within 1.2)", large < 1.2 * small
    )


def memory(table: Table, folder: Path) -> None:
    image = stage("shallow").folder / "mem"
    replayer = Replayer(
        folder, image, os.devnull, write_trace(folder / "trace", [(0, image.stat().st_size // PAGE)])
    )
    location = stored(folder, mem=image)

    def used(pids: list[int]) -> int:
        """Proportional set sizes count a shared page once in all. Page tables come on top."""
        text = "".join(
            Path(f"/proc/{pid}/{name}").read_text() for pid in pids for name in ("smaps_rollup", "status")
        )
        return sum(int(kib) << 10 for kib in re.findall(r"^(?:Pss|VmPTE):\s*(\d+)", text, re.MULTILINE))

    with PageServer(location, folder / "server") as server, contextlib.ExitStack() as stack:
        pids, totals = [server.pid], []
        for _ in range(MAPPINGS):
            view = stack.enter_context(server.attach("vm", record_s=0))
            pids.append(stack.enter_context(replayer.holding("file", view.path("mem")))[0])
            totals.append(used(pids))
    ratio = totals[-1] / totals[0]
    measure = f"Host memory for {MAPPINGS} private mappings, all read; peer: one"
    table.add(measure, size(totals[-1]), size(totals[0]), ratio, "under 1.5", ratio < 1.5)

    with serve_memory(location, "vm", folder / "socket") as handler, contextlib.ExitStack() as stack:
        pids, totals = [handler], []
        for _ in range(4):
            pids.append(
                stack.enter_context(replayer.holding("uffd", folder / "socket", image.stat().st_size))[0]
            )
            totals.append(used(pids))
    table.add(
        "The same by userfaultfd, for only 4", size(totals[-1]), size(totals[0]), totals[-1] / totals[0]
    )


ROWS = {
    "resume": cold_resumes,
    "depth": depth,
    "great-depth": great_depth,
    "locality-bytes": locality_bytes,
    "round-trips": round_trips,
    "faults": faults,
    "sequential": sequential,
    "freeze": freeze,
    "memory": memory,
}


def main() -> None:
    rows = chosen_rows(ROWS, __doc__)
    if os.geteuid():
        sys.exit("benchmarks.serving needs root, for userfaultfd and the mount's settings")
    table = Table("Serving")
    for row in rows:
        with tempfile.TemporaryDirectory() as name:
            for variable in ("SNAPSTORE_CACHE", "SNAPSTORE_SPOOL", "XDG_STATE_HOME"):
                os.environ[variable] = str(Path(name, variable.lower()))
            row(table, Path(name))
    table.print()


if __name__ == "__main__":
    main()
