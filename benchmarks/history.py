"""What history costs: a checkpoint for each command, and a very long history."""

import os
import random
import shutil
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.report import Table, elapsed, run_rows, seconds, size
from benchmarks.sandbox import QUIET
from lifecycle.client import Access
from lifecycle.images.cache import cached
from tests.support.service import Service, seeded_store
from tests.support.simulated import SimulatedService, simulated_store

KEEP_ALL = ("--keep-history", "all:forever")
LIFETIME_S = 7200
COMMANDS = 100
LONG, SHORT = 10_000, 10


def commands(table: Table, folder: Path) -> None:
    def run_all(sandbox: Access, count: int) -> None:
        for number in range(count):
            client.run(sandbox, f"echo {number} >> log")
        while not all(entry.durable for entry in client.history(sandbox.id)):
            time.sleep(0.02)

    with Service(seeded_store(folder / "store"), folder / "node", *QUIET) as node:
        client = node.client
        plain, kept = (client.create(timeout_s=LIFETIME_S, checkpoint_commands=on) for on in (False, True))
        times: dict[Access, list[float]] = {plain: [], kept: []}
        for count in (10, COMMANDS, COMMANDS, COMMANDS):
            for sandbox, taken in times.items():
                taken.append(elapsed(lambda: run_all(sandbox, count)))  # noqa: B023
        made = [entry for entry in client.history(kept.id) if entry.exit_code == 0]
    assert len(made) == 10 + 3 * COMMANDS, len(made)
    ours, peer = median(times[kept][1:]), median(times[plain][1:])
    measure = f"{COMMANDS} short commands with a checkpoint each, until all are durable"
    table.add(
        measure, seconds(ours), f"{seconds(peer)} (without)", ours / peer, "at most 1.5", ours <= 1.5 * peer
    )
    frozen, added = median(entry.frozen_s for entry in made), median(entry.new_bytes for entry in made)
    table.note(f"A command's checkpoint froze the guest for {seconds(frozen)} and added {size(added)}.")


def _grow(node: SimulatedService, count: int) -> str:
    sandbox_id = node.client.create(timeout_s=LIFETIME_S).id
    for number in range(count - 1):
        node.memory(sandbox_id).write_text(f"{sandbox_id} {number}")
        node.client.checkpoint(sandbox_id)
    return sandbox_id


def _time_history(table: Table, node: SimulatedService, long_id: str) -> None:
    """Each round compares with a new short history, so that it stays short."""
    client, rng = node.client, random.Random(1)
    old = [entry.id for entry in client.history(long_id)]
    assert len(old) >= LONG, len(old)
    times: dict[str, tuple[list[float], list[float]]] = {}

    def page(sandbox_id: str, before: int | None) -> None:
        params = {"limit": SHORT} | ({"nextToken": before} if before else {})
        assert (
            len(client.request("GET", f"/sandboxes/{sandbox_id}/history", params=params)["checkpoints"])
            == SHORT
        )

    for _ in range(40):
        short_id = _grow(node, SHORT)
        sides = ((long_id, old), (short_id, [entry.id for entry in client.history(short_id)]))
        for side, (sandbox_id, ids) in enumerate(sides):
            node.memory(sandbox_id).write_bytes(rng.randbytes(64))
            acts = {
                "Checkpoint": (client.checkpoint, sandbox_id),
                "The newest page of history": (page, sandbox_id, None),
                "Any page of history": (page, sandbox_id, rng.randint(SHORT + 1, len(ids) + 1)),
                "Rollback to any checkpoint": (client.rollback, sandbox_id, rng.choice(ids)),
            }
            for name, (act, *arguments) in acts.items():
                times.setdefault(name, ([], []))[side].append(elapsed(lambda: act(*arguments)))  # noqa: B023
        client.kill(short_id)
    for name, (long, short) in times.items():
        ratio, peer = median(long) / median(short), f"{seconds(median(short))} (at {SHORT})"
        table.add(
            f"{name}, at {LONG:,} checkpoints",
            seconds(median(long)),
            peer,
            ratio,
            "at most 1.5",
            ratio <= 1.5,
        )
    means = (f"{sum(long) / sum(short):.2f}" for long, short in times.values())
    table.note(f"Medians of 40. By means, which include the work on the archive: {', '.join(means)}.")


def _store_with_long_history() -> Path:
    """Taking so many checkpoints lasts minutes, so the store is made once, and kept with the images."""

    def build(folder: Path) -> None:
        with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
            store = simulated_store(Path(scratch, "store"))
            with SimulatedService(store, Path(scratch, "node"), *QUIET, *KEEP_ALL) as node:
                node.client.pause(_grow(node, LONG))
            shutil.copytree(store, folder / "store")

    return cached("long-history", LONG, build) / "store"


def long_history(table: Table, folder: Path) -> None:
    store = shutil.copytree(_store_with_long_history(), folder / "store")
    os.sync()
    with SimulatedService(store, folder / "node", *QUIET, *KEEP_ALL) as node:
        (shown,) = node.client.sandboxes()
        _time_history(table, node, node.client.connect(shown["sandboxID"], timeout_s=LIFETIME_S).id)


ROWS = {"commands": commands, "long": long_history}


def main() -> None:
    run_rows("History", ROWS, __doc__)


if __name__ == "__main__":
    main()
