"""What a sandbox's life asks of the bucket and costs, and how many operations a node carries out."""

import contextlib
import os
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import ageing
from benchmarks.report import Table, size
from benchmarks.sandbox import QUIET
from lifecycle.client import Client
from snapstore.serving.pages.working_set import RECORD_S
from snapstore.store import Store
from tests.support.postgres import Postgres
from tests.support.proxy import Proxy, Request, Traffic
from tests.support.s3 import S3Server
from tests.support.service import Service, seeded_store
from tests.support.simulated import SimulatedService, simulated_store

CHECKPOINTS = 5
LIVES = 3
DOLLARS_A_MILLION = {"PUT": 5, "LIST": 5, "GET": 0.4, "HEAD": 0.4, "DELETE": 0}
CALLERS = 8
LOAD_S = 15
SETTLE_S = 0.3
START_SETTLE_S = RECORD_S + 2
LEASE_S = 20


def _kinds(requests: list[Request]) -> Counter[str]:
    return Counter("LIST" if "list-type=" in one.path else one.method for one in requests)


def _dollars(requests: list[Request]) -> float:
    """For a million times these."""
    return sum(DOLLARS_A_MILLION[kind] * count for kind, count in _kinds(requests).items())


def _is_the_nodes(request: Request) -> bool:
    """Its lease, and its search for the approvals of killed sandboxes. Neither grows with its sandboxes."""
    return re.search("records(/|%2F)(nodes|approvals|grants)", request.path) is not None


def _taken(proxy: Proxy, settle_s: float = SETTLE_S) -> list[Request]:
    time.sleep(settle_s)
    return [one for one in proxy.take().requests if not _is_the_nodes(one)]


def _life(node: Service, proxy: Proxy) -> Iterator[tuple[str, list[Request]]]:
    """Each step, with its requests. A start also gets those of its audit line and its working set."""
    client = node.client
    proxy.take()
    sandbox = client.create(timeout_s=3600)
    client.run(sandbox, "true")
    yield "create", _taken(proxy, START_SETTLE_S)
    for _ in range(CHECKPOINTS):
        client.run(sandbox, "date > edited")
        client.checkpoint(sandbox.id)
        yield "checkpoint", _taken(proxy)
    client.pause(sandbox.id)
    yield "pause", _taken(proxy)
    client.run(client.connect(sandbox.id, timeout_s=3600), "true")
    yield "resume", _taken(proxy, START_SETTLE_S)
    client.kill(sandbox.id)
    yield "kill", _taken(proxy)


def _folders(names: Iterable[str]) -> Counter[str]:
    """How many of these objects lie in each folder that a killed sandbox leaves something in."""
    ours = (
        name for name in names if re.match("(branches|snapshots)/|(live/)?records/(sandboxes|audit)", name)
    )
    return Counter(name.partition("/")[0] for name in ours)


def requests(table: Table, folder: Path) -> None:
    """On a real guest, and on a node that has run its template before."""
    with S3Server() as server, Proxy(server.endpoint) as proxy, Postgres() as postgres:
        os.environ.update(server.environment(), SNAPSTORE_S3_HEDGE="0")
        for where, options in (("PostgreSQL", ["--database", postgres.fresh_url()]), ("no database", [])):
            location, through = seeded_store(server.fresh_url()), server.environment(proxy.endpoint)
            os.environ.update(through)
            with (
                Service(location, folder / where / "node", *QUIET, *options) as node,
                Store(location, cache=folder / where / "cache", spool=folder / where / "spool") as store,
            ):

                def collect() -> list[Request]:
                    proxy.take()
                    store.gc()
                    return _taken(proxy, 0)

                list(_life(node, proxy))
                collect()
                before = _folders(server.objects(location))
                steps = [step for _ in range(LIVES) for step in _life(node, proxy)]
                _report(table, where, steps, collect())
                left = _folders(server.objects(location)) - before
                if not options and left != _folders(name for name, _ in ageing.remains(store, LIVES)):
                    raise AssertionError(f"{LIVES} sandboxes leave {left}, which is not what ageing writes")
                time.sleep(LEASE_S)
                table.add(f"Requests: a lone node in {LEASE_S} s, {where}", proxy.take().by_kind() or "none")
            os.environ.update(server.environment())


def _report(table: Table, where: str, steps: list[tuple[str, list[Request]]], gc: list[Request]) -> None:
    def mean(requests: list[Request], times: int) -> str:
        kinds = ", ".join(f"{count / times:.3g} {kind}" for kind, count in sorted(_kinds(requests).items()))
        return f"{kinds or 'none'}; {size(Traffic(requests).sent_bytes / times)} sent"

    for name in dict(steps):
        runs = [requests for step, requests in steps if step == name]
        every, judged = [one for requests in runs for one in requests], ()
        if name == "checkpoint":
            dear = _kinds(every)["PUT"] + _kinds(every)["LIST"]
            judged = ("6, of them 4 PUT or LIST", len(every) <= 6 * len(runs) and dear <= 4 * len(runs))
            table.add(f"Requests: the dearest checkpoint, {where}", mean(max(runs, key=len), 1))
        table.add(f"Requests: {name}, {where}", mean(every, len(runs)), "", None, *judged)
    life = [one for _, requests in steps for one in requests]
    dollars = _dollars(life) / LIVES
    table.add(f"Requests: one sandbox, {where}", mean(life, LIVES))
    table.add(f"A million sandboxes, {where}", f"${dollars:.0f}", "", None, "$150", dollars <= 150)
    table.add(f"Requests: one gc after {LIVES} sandboxes, {where}", mean(gc, 1))
    per_sandbox = [
        one for one in gc if re.match("[^?]*/(snapshots/|packs/|data/|hints/|branches/sand)", one.path)
    ]
    table.add(f"Requests: the part of that gc for each sandbox, {where}", mean(per_sandbox, LIVES))
    table.add(
        f"A million sandboxes with their gc, {where}", f"${dollars + _dollars(per_sandbox) / LIVES:.0f}"
    )


def operations(table: Table, folder: Path) -> None:
    """One node, its bucket, its database and its callers share this machine. Guests are simulated."""
    with S3Server() as server, Postgres() as postgres:
        os.environ.update(server.environment())
        location, database = simulated_store(server.fresh_url()), ["--database", postgres.fresh_url()]
        with SimulatedService(location, folder / "node", *QUIET, *database) as node:
            _live(node, time.monotonic() + 1)
            before, began = _processor_s(), time.monotonic()
            with ThreadPoolExecutor(CALLERS) as pool:
                done = sum(pool.map(lambda _: _live(node, began + LOAD_S), range(CALLERS)))
            rate, spent = done / (time.monotonic() - began), _processor_s() - before
    table.add("Operations a second, with PostgreSQL", f"{rate:.0f}", "104 (a million a day)", rate / 104)
    for name, used_s in spent.most_common():
        table.add(f"Processor time for an operation: {name}", f"{used_s / done * 1e3:.1f} ms")


def _live(node: SimulatedService, until: float) -> int:
    """Takes sandboxes through their lives, and returns the number of operations."""
    done = 0
    with Client(node.url, node.key) as client:
        while time.monotonic() < until:
            name = client.create().id
            for _ in range(CHECKPOINTS):
                node.memory(name).write_bytes(os.urandom(4096))
                client.checkpoint(name)
            client.pause(name)
            client.connect(name)
            client.kill(name)
            done += CHECKPOINTS + 4
    return done


def _processor_s() -> Counter[str]:
    """Of this process and all that it has started, by program."""
    processes = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            program, _, fields = path.read_text().partition("(")[2].rpartition(")")
            processes[int(path.parent.name)] = program, [int(field) for field in fields.split()[1:13]]
    used, family = Counter({"callers": time.process_time()}), [os.getpid()]
    for parent in family:
        for pid, (program, fields) in processes.items():
            if fields[0] == parent:
                family.append(pid)
                name = {"weed": "SeaweedFS", "postgres": "PostgreSQL"}.get(program, "the node")
                used[name] += sum(fields[10:12]) / os.sysconf("SC_CLK_TCK")
    return used
