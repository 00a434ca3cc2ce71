"""Three nodes on one SeaweedFS, with real guests that checkpoint, fork, roll back and move, while gc runs
and nodes and the S3 server are killed. Fails if an acknowledged checkpoint does not restore exactly."""

import argparse
import contextlib
import os
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from benchmarks.footprint import Footprint, footprint
from benchmarks.report import Table, size
from lifecycle.cli.arguments import duration
from lifecycle.client import Access, ApiError, Client
from snapstore.store import Store
from tests.support.s3 import S3Server
from tests.support.service import Service, seeded_store

T = TypeVar("T")

LEASE_S = 10
NODE_OPTIONS = ("--lease", str(LEASE_S), "--checkpoint-interval", "15", "--upkeep-interval", "20")
LIFETIME_S = 24 * 3600
MAX_LABELS = 5
PATIENCE_S = 300
"""How long one operation may keep failing before the soak calls the cluster stuck."""

WRITE = "head -c 262144 /dev/urandom > /dev/shm/memory; head -c 262144 /dev/urandom > disk; sync disk; "
# Direct I/O, or the guest's memory would answer for its disk.
DIGEST = "set -o pipefail; { cat /dev/shm/memory && dd if=disk iflag=direct bs=64k status=none; } | md5sum"


class Lost(Exception):
    """Something acknowledged did not come back."""


class Worker:
    """Drives one line of sandboxes, and remembers what each of its labelled checkpoints must hold."""

    def __init__(self, clients: list[Client], seed: int) -> None:
        self.counts: Counter[str] = Counter()
        self._clients = clients
        self._random = random.Random(seed)
        self._expected: dict[str, str] = {}
        self._sandbox = self._insist(lambda client: client.create(timeout_s=LIFETIME_S))
        self.checkpoint()

    def _insist(self, act: Callable[[Client], T]) -> T:
        deadline = time.monotonic() + PATIENCE_S
        while True:
            try:
                return act(self._random.choice(self._clients))
            except ApiError as error:
                if error.status in (400, 401, 404) or time.monotonic() > deadline:
                    raise Lost(f"{error.status}: {error}") from error
                self.counts["retried requests"] += 1
                time.sleep(0.5)

    def _connect(self, client: Client) -> Access:
        return client.connect(self._sandbox.id, timeout_s=LIFETIME_S)

    def _digest(self) -> str:
        return self._insist(lambda client: client.run(self._connect(client), DIGEST))

    def _verify(self, expected: str, after: str) -> None:
        if (found := self._digest()) != expected:
            raise Lost(f"after {after}, sandbox {self._sandbox.id} holds {found!r} and not {expected!r}")
        self.counts["states verified"] += 1

    def checkpoint(self) -> None:
        def attempt(client: Client) -> tuple[str, str]:
            before = self._connect(client)
            digest = client.run(before, WRITE + DIGEST)
            made = client.checkpoint(before.id, f"label-{self._random.getrandbits(64):x}")
            # A failover between the write and the checkpoint rightly loses the write, and says so.
            if self._connect(client).recovered_from not in (before.recovered_from, made.id):
                raise ApiError(503, "failed over meanwhile")
            return made.id, digest

        made, self._expected[made] = self._insist(attempt)
        self._verify(self._expected[made], "a checkpoint")
        if len(self._expected) > MAX_LABELS:
            oldest = next(iter(self._expected))
            del self._expected[oldest]
            self._insist(
                lambda client: _unless(404, lambda: client.delete_checkpoint(self._sandbox.id, oldest))
            )

    def rollback(self, target: str | None = None) -> None:
        target = target or self._random.choice(list(self._expected))
        self._insist(lambda client: client.rollback(self._sandbox.id, target))
        self._verify(self._expected[target], f"a rollback to {target}")

    def move(self) -> None:
        digest = self._digest()
        self._insist(lambda client: _unless(409, lambda: client.pause(self._sandbox.id)))
        self._verify(digest, "a pause")

    def fork(self) -> None:
        """Carries on in the child, and leaves the parent to be collected."""
        parent, source = self._sandbox, self._random.choice(list(self._expected))

        def attempt(client: Client) -> Access:
            (child,) = client.fork(parent.id, checkpoint=source, timeout_s=120)
            if isinstance(child, ApiError):
                raise child
            return child

        self._sandbox = self._insist(attempt)
        self._verify(self._expected[source], f"a fork of {source}")
        self._insist(lambda client: _unless(404, lambda: client.kill(parent.id)))
        self._expected = {}
        self.checkpoint()

    def work(self, ending: threading.Event) -> None:
        try:
            while not ending.is_set():
                steps = [self.checkpoint, self.rollback, self.move, self.fork]
                (step,) = self._random.choices(steps, weights=[4, 3, 3, 1])
                step()
                self.counts[f"{step.__name__}s"] += 1
            for target in list(self._expected):
                self.rollback(target)
        finally:
            ending.set()


def _unless(status: int, act: Callable[[], None]) -> None:
    """For a repeated request whose first try took effect."""
    try:
        act()
    except ApiError as error:
        if error.status != status:
            raise


def _inject_faults(
    nodes: list[Service], server: S3Server, ending: threading.Event, args: argparse.Namespace
) -> Counter[str]:
    """The first node is spared, so that its growth over the whole run can be seen."""
    counts: Counter[str] = Counter()
    chance, deadline = random.Random(args.seed), time.monotonic() + args.duration
    faults: list[str] = []
    while (
        not ending.wait(max(0, min(args.calm, deadline - time.monotonic()))) and time.monotonic() < deadline
    ):
        faults = faults or chance.sample(["nodes killed", "S3 servers killed", "nodes drained"], 3)
        fault, node = faults.pop(), chance.choice(nodes[1:])
        victim = server if fault == "S3 servers killed" else node
        node.stop() if fault == "nodes drained" else victim.kill()
        time.sleep(chance.uniform(0, 1.5 * LEASE_S))
        victim.start()
        counts[fault] += 1
        print(f"{fault}: {counts[fault]}", file=sys.stderr, flush=True)
    return counts


def _at_rest(node: Service) -> Footprint:
    for shown in node.client.sandboxes():
        _unless(404, lambda: node.client.kill(shown["sandboxID"]))  # noqa: B023
    time.sleep(2)
    return footprint(node)


def _soak(args: argparse.Namespace, folder: Path) -> bool:
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(S3Server())
        os.environ.update(server.environment())
        location = seeded_store(server.fresh_url())
        nodes = [stack.enter_context(Service(location, folder / name, *NODE_OPTIONS)) for name in "abc"]
        clients = [stack.enter_context(Client(node.url, node.key, 120)) for node in nodes]
        warm_up = Worker(clients[:1], args.seed)
        for step in (warm_up.rollback, warm_up.move, warm_up.fork):
            step()
        before = _at_rest(nodes[0])

        workers, ending = [Worker(clients, args.seed + 1 + n) for n in range(args.guests)], threading.Event()
        with ThreadPoolExecutor(args.guests) as pool:
            working = [pool.submit(worker.work, ending) for worker in workers]
            try:
                counts = _inject_faults(nodes, server, ending, args)
            finally:
                ending.set()
        losses = [error for future in working if (error := future.exception())]
        with Store(location, cache=folder / "cache", spool=folder / "spool") as store:
            verified = store.verify()
        after = _at_rest(nodes[0])
        events = [event for node in nodes for event in node.events()]

    counts += sum((worker.counts for worker in workers), Counter())
    counts["gc runs"] = sum(event["message"] == "upkeep is done" for event in events)
    counts["failovers"] = sum(event["message"].startswith("its owner died") for event in events)
    table = Table(f"Soak of {args.duration:g} s (QEMU emulation, seed {args.seed})")
    for name, count in sorted(counts.items()):
        table.add(name, str(count))
    checks = [
        ("acknowledged states lost", len(losses)),
        ("damaged objects", len(verified.damaged_objects)),
        ("tracebacks in the logs", sum("traceback" in event for event in events)),
    ]
    for name, count in checks:
        table.add(name, str(count), target="0", met=not count)
    flat = True
    # Connection pools and allocators fill up under load, so a margin is no leak.
    for index, (name, show, margin) in enumerate(
        (("descriptors", str, 64), ("mounts", str, 0), ("memory", size, 192 << 20))
    ):
        flat &= (met := after[index] <= before[index] + margin)
        peer, target = f"{show(before[index])} (at the start)", f"grows by at most {show(margin)}"
        table.add(f"{name} of the node never killed", show(after[index]), peer, None, target, met)
    for loss in losses:
        table.note(f"LOST: {loss!r}")
    table.print()
    return flat and not any(count for _, count in checks)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "duration", nargs="?", type=duration, default=1800, help="as in 90 or 30m (the default)"
    )
    parser.add_argument("--guests", type=int, default=3)
    parser.add_argument("--calm", type=duration, default=30, help="the time between faults (default: 30)")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the nodes' logs and folders here")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        return 0 if _soak(args, args.keep or Path(folder)) else 1


if __name__ == "__main__":
    raise SystemExit(main())
