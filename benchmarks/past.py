"""Looks at the past, bisect and diff, on QEMU with a 1 GiB guest."""

import contextlib
import re
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.report import Table, elapsed, run_rows, seconds
from benchmarks.sandbox import QUIET
from lifecycle.client import Client
from tests.support.service import Service, eventually, seeded_store

REPEATS = 7
LIFETIME_S = 3600
THINKING_S = 2
"""Between a first look and the second."""
CHECKPOINTS = 64
MAKE_TREE = """python3 -c "
import os
for folder in (f'tree/package{a}/module{b}' for a in range(50) for b in range(100)):
    os.makedirs(folder)
    for number in range(20):
        file = os.open(f'{folder}/file{number}.py', os.O_WRONLY | os.O_CREAT, 0o644)
        os.write(file, b'x = 1')
        os.close(file)
"; sync"""
EDITED = "tree/package25/module50/file7.py"


@contextlib.contextmanager
def _node(folder: Path) -> Iterator[Service]:
    with Service(seeded_store(folder / "store"), folder / "node", *QUIET) as node:
        yield node


def _meter(node: Service, name: str) -> int:
    return int(float(re.findall(rf"^snapbox_{name} (.*)", node.http.get("/metrics").text, re.MULTILINE)[0]))


def _run(client: Client, sandbox: str, command: str, checkpoint: str | None = None) -> float:
    began = time.perf_counter()
    done = client.exec(sandbox, command, checkpoint=checkpoint)
    assert done.exit_code == 0, done
    return time.perf_counter() - began


def looks(table: Table, folder: Path) -> None:
    """The look and the resume each get a fresh checkpoint, so that neither finds the other's pages loaded."""
    first, second, at_once, resumes = [], [], [], []
    with _node(folder) as node:
        client = node.client
        sandbox = client.create(timeout_s=LIFETIME_S).id
        for _ in range(REPEATS):
            _run(client, sandbox, "date > edited")
            point = client.checkpoint(sandbox).id
            first.append(_run(client, sandbox, "true", point))
            time.sleep(THINKING_S)
            second.append(_run(client, sandbox, "true", point))
            at_once.append(_run(client, sandbox, "true", point))
            time.sleep(THINKING_S)
            _run(client, sandbox, "date > edited")
            client.pause(sandbox)
            resumes.append(_run(client, sandbox, "true"))
    table.compare("A first look", first, resumes, "resume", 1.2)
    table.compare(f"A second look, {THINKING_S} s later", second, resumes, "resume", 0.3)
    table.compare("Another look, with no pause before it", at_once, resumes, "resume", 0.3)


def _stored(node: Service) -> dict[Path, int]:
    """All but the records, in which the node renews its lease meanwhile."""
    root = Path(node.store)
    files = (path for path in root.rglob("*") if "records" not in path.relative_to(root).parts)
    return {path: path.stat().st_size for path in files if path.is_file()}


def bisect(table: Table, folder: Path) -> None:
    with _node(folder) as node:
        client = node.client
        sandbox = client.create(timeout_s=LIFETIME_S, checkpoint_commands=True).id
        commands = [f"echo {number} > count" for number in range(CHECKPOINTS + 1)]
        for command in commands:
            _run(client, sandbox, command)
            if command is commands[0]:
                client.checkpoint(sandbox, "good")
        client.checkpoint(sandbox, "last")
        client.pause(sandbox)
        before, counts, times = _stored(node), [], []
        # A search that ends beside either end also tries that end.
        for culprit in (1, 37, CHECKPOINTS):
            started, began = _meter(node, "looks_started_total"), time.perf_counter()
            found = client.bisect(sandbox, f"[ $(cat count) -lt {culprit} ]", "good", "last~1")
            times.append(time.perf_counter() - began)
            assert found.checkpoint.command == commands[culprit] and found.steps[0].left == CHECKPOINTS // 2
            counts.append(_meter(node, "looks_started_total") - started)
        eventually(lambda: not node.vmm_pids())
        time.sleep(1)
        added = sum(max(0, size - before.get(path, 0)) for path, size in _stored(node).items())
    most = max(counts)
    table.add(f"Bisect over {CHECKPOINTS} checkpoints: guests", str(most), target="at most 7", met=most <= 7)
    table.add("The same: bytes added to the store", str(added), target="0", met=added == 0)
    table.add("The same: time", seconds(median(times)))


def diff(table: Table, folder: Path) -> None:
    cold, again, finds = [], [], []
    with _node(folder) as node:
        client = node.client
        sandbox = client.create(timeout_s=LIFETIME_S).id
        _run(client, sandbox, MAKE_TREE)

        def compare(before: str, after: str) -> None:
            found = client.diff(sandbox, before, after, "tree")
            assert [file.path for file in found.files] == [f"/home/user/{EDITED}"], found

        for number in range(2, 5):
            finds.append(_run(client, sandbox, "find tree > /dev/null"))
            before = client.checkpoint(sandbox).id
            _run(client, sandbox, f"printf 'x = {number}' > {EDITED}")
            after = client.checkpoint(sandbox).id
            for times in (cold, again):
                times.append(elapsed(lambda: compare(before, after)))  # noqa: B023
    table.compare("Diff of one edit in 100,000 files", cold, finds, "find", 3)
    table.compare("The same diff again", again, finds, "find")


ROWS = {"looks": looks, "bisect": bisect, "diff": diff}


def main() -> None:
    run_rows("Looking at the past", ROWS, __doc__)


if __name__ == "__main__":
    main()
