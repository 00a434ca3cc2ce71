"""The fastest that this machine could save and restore the corpus, from the parts timed one by one.

The limit is the larger of the parts' processor time, shared evenly among the cores, and the time
to make the output durable. Finding duplicates, maps and all other metadata count as free.
"""

import os
import shutil
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyzstd

from benchmarks import corpus
from benchmarks.report import Table, elapsed, seconds
from benchmarks.tools import check_restored, warm
from snapstore.formats.frames import STORE_LEVEL
from snapstore.kernel import PAGE, hash_pages
from snapstore.limits import FRAME_PAGES, ID_BYTES
from snapstore.sparse import data_ranges
from snapstore.store import Store

BLOCK_BYTES = 1 << 20
ZERO_ID = bytes(ID_BYTES)


class Parts:
    def __init__(self) -> None:
        self.processor_s: Counter[str] = Counter()
        self.durable_s = 0.0

    @contextmanager
    def timing(self, part: str) -> Iterator[None]:
        started = time.thread_time()
        yield
        self.processor_s[part] += time.thread_time() - started

    def write(self, path: Path, pieces: list[tuple[int, bytes]]) -> None:
        os.sync()
        started = time.perf_counter()
        with self.timing("write"), path.open("wb", buffering=0) as file:
            for offset, data in pieces:
                os.pwrite(file.fileno(), data, offset)
            os.fsync(file.fileno())
        self.durable_s += time.perf_counter() - started

    @property
    def limit_s(self) -> float:
        return max(self.processor_s.total() / len(os.sched_getaffinity(0)), self.durable_s)

    def __str__(self) -> str:
        parts = ", ".join(f"{part} {seconds(value)}" for part, value in self.processor_s.items())
        return f"processor time {parts}; writing and syncing alone {seconds(self.durable_s)}"


def blocks(path: Path, parts: Parts) -> Iterator[tuple[int, memoryview, bytes]]:
    """Yield the offset, bytes and page ids of everything that is not a hole."""
    buffer, key = memoryview(bytearray(BLOCK_BYTES)), bytes(32)
    with path.open("rb", buffering=0) as file:
        for start, length in data_ranges(file.fileno()):
            end = start + length
            for offset in range(start, end, BLOCK_BYTES):
                block = buffer[: min(BLOCK_BYTES, end - offset)]
                with parts.timing("read"):
                    os.preadv(file.fileno(), [block], offset)
                with parts.timing("hash"):
                    ids = hash_pages(key, block)
                yield offset, block, ids


def new_frames(step: corpus.Step, seen: set[bytes], parts: Parts) -> list[bytes]:
    pages = bytearray()
    for path in (step.disk, step.mem):
        for _, block, ids in blocks(path, parts):
            for number in range(len(block) // PAGE):
                if (page_id := ids[number * ID_BYTES : (number + 1) * ID_BYTES]) not in seen:
                    seen.add(page_id)
                    pages += block[number * PAGE : (number + 1) * PAGE]
    view, length = memoryview(pages), FRAME_PAGES * PAGE
    zstd = pyzstd.ZstdCompressor(STORE_LEVEL)
    with parts.timing("compress"):
        return [zstd.compress(view[at : at + length], zstd.FLUSH_FRAME) for at in range(0, len(view), length)]


def nonzero_runs(path: Path) -> list[tuple[int, bytes]]:
    runs = []
    for offset, block, ids in blocks(path, Parts()):
        start = 0
        for number in range(len(block) // PAGE + 1):
            if ids[number * ID_BYTES : (number + 1) * ID_BYTES] in (ZERO_ID, b""):
                if start < number:
                    runs.append((offset + start * PAGE, bytes(block[start * PAGE : number * PAGE])))
                start = number + 1
    return runs


def parts_of_saving(steps: list[corpus.Step], folder: Path) -> Parts:
    parts, seen = Parts(), {ZERO_ID}
    for number, step in enumerate(steps):
        parts.write(folder / f"frames{number}", [(0, b"".join(new_frames(step, seen, parts)))])
    return parts


def parts_of_restoring(step: corpus.Step, folder: Path) -> Parts:
    parts, frames = Parts(), new_frames(step, {ZERO_ID}, Parts())
    (folder / "frames").write_bytes(b"".join(frames))
    buffer = bytearray(BLOCK_BYTES)
    with parts.timing("read"), (folder / "frames").open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass
    with parts.timing("decode"):
        for frame in frames:
            pyzstd.decompress(frame)
    for path in (step.disk, step.mem):
        parts.write(folder / path.name, nonzero_runs(path))
    return parts


def engine_times(steps: list[corpus.Step], folder: Path, key: str | None = None) -> tuple[float, float]:
    os.sync()
    options = {"spool": folder / "spool", "key": key}
    with Store.init(folder / "store", encrypt=bool(key), cache=folder / "cache", **options) as store:
        save_s = elapsed(lambda: [store.save("vm", {"disk": step.disk, "mem": step.mem}) for step in steps])
    os.sync()
    with Store(folder / "store", cache=folder / "empty", **options) as store:
        restore_s = elapsed(lambda: store.restore("vm", into=folder / "out"))
    check_restored(folder / "out", steps[-1])
    shutil.rmtree(folder)
    return save_s, restore_s


def against_the_limit(table: Table, folder: Path) -> None:
    steps = corpus.steps()
    rounds = []
    for _ in range(3):
        warm(*(path for step in steps for path in (step.mem, step.disk)))
        (scratch := folder / "parts").mkdir()
        limits = parts_of_saving(steps, scratch), parts_of_restoring(steps[-1], scratch)
        shutil.rmtree(scratch)
        rounds.append(zip(limits, engine_times(steps, folder / "ours"), strict=True))
    for name, *measured in zip(("Saving the six steps", "Restoring the last step"), *rounds, strict=True):
        # The best round of each: a limit that was measured in a slow moment is no limit.
        parts = min((parts for parts, _ in measured), key=lambda parts: parts.limit_s)
        ours = min(taken_s for _, taken_s in measured)
        share = parts.limit_s / ours
        peer = f"{seconds(parts.limit_s)} (computed limit)"
        table.add(f"{name}, in process", seconds(ours), peer, share, "0.8", share >= 0.8)
        table.note(f"{name}: {parts}.")
