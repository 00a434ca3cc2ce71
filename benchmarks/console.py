"""The console in Chromium: long lists and histories against short ones, and very large diffs and files."""

import asyncio
import contextlib
import hashlib
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from benchmarks.report import Table, run_rows, seconds
from benchmarks.sandbox import QUIET
from lifecycle.database.opening import open_records
from lifecycle.records.models import CheckpointEntry
from lifecycle.records.records import Records
from snapstore.store import Store
from tests.records.samples import sandbox
from tests.support.browser import Tab, chromium
from tests.support.postgres import Postgres, execute
from tests.support.service import Service, seeded_store
from tests.support.simulated import SimulatedService, simulated_store

FEW, MANY = 10, 10_000
FILES = 50_000
REPEATS = 7

# The page notes by its own clock when the first row has been drawn, and how long each long task took.
WATCH = """
new MutationObserver((_, observer) => {
    if (!document.querySelector("tbody tr, .timeline li")) return;
    observer.disconnect();
    requestAnimationFrame(() => setTimeout(() => { window.usableMs = performance.now(); }));
}).observe(document, {childList: true, subtree: true});
window.stalls = [];
new PerformanceObserver((list) => stalls.push(...list.getEntries().map((frame) => frame.duration)))
    .observe({type: "long-animation-frame"});
"""
MAKE_FILES = f"""python3 -IS -c "
import os
for number in range({FILES}):
    if number % 100 == 0:
        os.makedirs(folder := f'tree/{{number}}')
    os.close(os.open(f'{{folder}}/{{number}}.py', os.O_CREAT, 0o644))
with open('text', 'w') as file:
    for _ in range(100):
        file.write('a line of text.\\n' * 65536)
"; cp /bin/bash binary"""


def _fill_history(records: Records, count: int) -> str:
    """Writes a paused sandbox's history as an import does. Its checkpoints have entries, but no pages."""
    ids = [hashlib.md5(b"%d" % number).hexdigest() for number in range(count)]
    entries = [
        CheckpointEntry(
            id=name,
            time=time.time() - count + index,
            kind="command",
            command=f"make test CASE={index}",
            exit_code=0,
            new_bytes=200_000,
            number=index + 1,
            previous=index or None,
        )
        for index, name in enumerate(ids)
    ]
    record = sandbox(count, archived=True)

    async def write() -> None:
        await records.archive.fill(record, entries, ids[-1])
        await records.sandboxes.put(record.id, record, None)

    asyncio.run(write())
    return record.id


def _fill_list(records: Records, count: int) -> None:
    async def write() -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(8))
        made = (sandbox(n, options={"metadata": {"job": f"{n}"}}) for n in range(count))
        await asyncio.gather(*(records.sandboxes.put(record.id, record, None) for record in made))

    asyncio.run(write())


@contextlib.contextmanager
def _records(folder: Path, database: str | None = None) -> Iterator[Records]:
    with (
        Store(simulated_store(folder / "store"), cache=folder / "cache", spool=folder / "spool") as store,
        contextlib.closing(open_records(store, database)) as records,
    ):
        yield records


def _compare(table: Table, measure: str, sides: list[tuple[Service, str]]) -> None:
    """From asking for the address until its rows are drawn. The two sides take turns."""

    def usable_s(tab: Tab, path: str) -> float:
        tab.open(path).page.locator("tbody tr, .timeline li").first.wait_for()
        while (milliseconds := tab.page.evaluate("window.usableMs")) is None:
            time.sleep(0.01)
        tab.page.goto("about:blank")
        return milliseconds / 1000

    with chromium() as browser, contextlib.ExitStack() as stack:
        tabs = [(stack.enter_context(Tab(browser, node.url)).sign_in(node.key), path) for node, path in sides]
        for tab, _ in tabs:
            tab.page.add_init_script(WATCH)
        rounds = [[usable_s(*side) for side in tabs] for _ in range(1 + REPEATS)]
    few, many = map(median, zip(*rounds[1:], strict=True))
    table.add(measure, seconds(many), f"{seconds(few)} (at {FEW})", many / few, "at most 2", many <= 2 * few)


def _lists(table: Table, folder: Path, where: str, server: Postgres | None) -> None:
    with contextlib.ExitStack() as stack:
        sides = []
        for count in (FEW, MANY):
            home, url = folder / str(count), server and server.fresh_url()
            with _records(home, url) as records:
                _fill_list(records, count)
            if url:
                execute(url, "ANALYZE")
            node = SimulatedService(
                home / "store", home / "node", *QUIET, *(("--database", url) if url else ())
            )
            sides.append((stack.enter_context(node), "/sandboxes"))
        _compare(table, f"The list among {MANY:,} sandboxes, {where}", sides)


def list_in_database(table: Table, folder: Path) -> None:
    with Postgres() as server:
        _lists(table, folder, "with PostgreSQL", server)


def list_in_store(table: Table, folder: Path) -> None:
    _lists(table, folder, "with no database", None)


def timeline(table: Table, folder: Path) -> None:
    with _records(folder) as records:
        ids = [_fill_history(records, count) for count in (FEW, MANY)]
    with SimulatedService(folder / "store", folder / "node", *QUIET) as node:
        assert [node.http.get(f"/sandboxes/{one}/history").json()["total"] for one in ids] == [FEW, MANY]
        _compare(table, f"The timeline of {MANY:,} checkpoints", [(node, f"/sandboxes/{one}") for one in ids])


def large(table: Table, folder: Path) -> None:
    with Service(seeded_store(folder / "store"), folder / "node", *QUIET) as node:
        sandbox_id = node.client.create(timeout_s=3600).id
        assert node.client.exec(sandbox_id, MAKE_FILES).exit_code == 0
        cases = {
            f"A diff of {FILES:,} files": (
                "tab=changes&under=/home/user",
                f"of {FILES + FILES // 100 + 3:,} files",
            ),
            "A file of 100 MiB": ("tab=files&path=text", "Only the first 128 KiB of 100 MiB"),
            "A binary file": ("tab=files&path=binary", "A binary file"),
        }
        with chromium() as browser, Tab(browser, node.url) as tab:
            tab.sign_in(node.key).page.add_init_script(WATCH)
            for name, (query, told) in cases.items():
                tab.open(f"/sandboxes/{sandbox_id}?{query}").sees(told)
                tab.page.wait_for_timeout(1500)
                stalls = tab.page.evaluate("stalls")
                table.add(
                    f"{name}: the page's longest stall",
                    seconds(max(stalls) / 1000) if stalls else "under 50 ms",
                )


ROWS = {"database": list_in_database, "store": list_in_store, "timeline": timeline, "large": large}


def main() -> None:
    run_rows("The console", ROWS, __doc__)


if __name__ == "__main__":
    main()
