"""The sandbox service on QEMU, with a 1 GiB guest. Each start is timed until a command has answered."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import sandbox_peers as peers
from benchmarks.footprint import footprint
from benchmarks.report import Table, elapsed, run_rows, size
from lifecycle.cli.demo import folder_bytes
from lifecycle.cli.templates import build
from lifecycle.client import Access, ApiError, Client
from snapstore.store import Store
from tests.support.proxy import Proxy
from tests.support.s3 import S3Server
from tests.support.service import Service, seeded_store

REPEATS = 7
ROUNDS = 200
LIFETIME_S = 3600
QUIET = ("--checkpoint-interval", "0", "--upkeep-interval", "0", "--log-level", "warning")
EDIT = "date > edited"


@contextlib.contextmanager
def _node(folder: Path) -> Iterator[Service]:
    with Service(folder / "store", folder / "node", *QUIET) as node:
        build(node.client, "base", {}, lambda line: None)
        yield node


def _restored(location: str, rev: str, folder: Path) -> Path:
    with Store(location, cache=folder / "cache", spool=folder / "spool") as store:
        store.restore(rev, into=folder / "files")
    return folder / "files"


def _used(client: Client) -> Access:
    sandbox = client.create(timeout_s=LIFETIME_S)
    client.run(sandbox, EDIT)
    return sandbox


def _resume_s(client: Client, sandbox: Access) -> float:
    return elapsed(lambda: client.run(client.connect(sandbox.id, timeout_s=LIFETIME_S), "true"))


def create(table: Table, folder: Path) -> None:
    with _node(folder) as node:
        client = node.client
        files = _restored(node.store, client.request("GET", "/templates")[0]["snapshot"], folder)
        ours = []
        for _ in range(REPEATS):
            ours.append(elapsed(lambda: client.run(client.create(), "true")))
            client.kill(client.sandboxes()[0]["sandboxID"])
        boots = [peers.cold_boot_s(files) for _ in range(3)]
    table.compare("Create from a template", ours, boots, "cold boot", 1 / 4)


def resume(table: Table, folder: Path) -> None:
    with _node(folder) as node:
        client, template_bytes = node.client, folder_bytes(folder / "store")
        sandbox = _used(client)
        before = folder_bytes(folder / "store")
        client.pause(sandbox.id)
        added = folder_bytes(folder / "store") - before
        files = _restored(node.store, f"sandboxes/{sandbox.id}", folder)
        resumes, loads, rollbacks, frozen = [], [], [], []
        for _ in range(REPEATS):
            loads.append(peers.load_s(files))
            resumes.append(_resume_s(client, sandbox))
            client.run(sandbox, EDIT)
            frozen.append(client.checkpoint(sandbox.id, "mark").frozen_s)
            client.run(sandbox, EDIT)
            rollbacks.append(
                elapsed(lambda: (client.rollback(sandbox.id, "mark"), client.run(sandbox, "true")))
            )
            client.pause(sandbox.id)
        dumps = [peers.full_dump_s(files) for _ in range(3)]
    table.compare("Resume on the same node", resumes, loads, "bare QEMU, plain files", 1.5)
    table.compare("Rollback", rollbacks, resumes, "resume", 1.5)
    table.compare("Frozen for a checkpoint after a small edit", frozen, dumps, "full dump", 1 / 5)
    share = added / template_bytes
    measure, peer = "Bytes added by a pause after one small command", f"{size(template_bytes)} (template)"
    table.add(measure, size(added), peer, share, "under 0.03", share < 0.03)


def fork(table: Table, folder: Path) -> None:
    with _node(folder) as node:
        client, sandbox = node.client, _used(node.client)
        before = folder_bytes(folder / "store")
        for child in client.fork(sandbox.id, 8):
            if isinstance(child, ApiError):
                raise child
        added = folder_bytes(folder / "store") - before
        checkpoint = client.history(sandbox.id)[0].new_bytes
    # Each child has a record, a branch and a reader's pin, which are a few KiB together.
    met = added - checkpoint < 8 * (8 << 10)
    peer = f"{size(checkpoint)} (its checkpoint)"
    table.add("Bytes stored by a fork into 8", size(added), peer, added / checkpoint, "1, plus records", met)


def idle(table: Table, folder: Path) -> None:
    with _node(folder) as node:
        sandbox = _used(node.client)
        added = []
        for _ in range(3):
            added.append(node.client.checkpoint(sandbox.id).new_bytes)
            time.sleep(60 if len(added) < 3 else 0)
    table.add("Bytes added by a checkpoint after an idle minute", size(added[-1]))


def far(table: Table, folder: Path) -> None:
    import boto3

    with S3Server() as server, Proxy.far(server.endpoint) as proxy:
        os.environ.update(server.environment())
        location, ours = seeded_store(server.fresh_url(), templates=()), []
        with Service(location, folder / "near", *QUIET) as near:
            build(near.client, "base", {}, lambda line: None)
            sandbox = _used(near.client)
            near.client.pause(sandbox.id)
            near.stop()
        files = _restored(location, f"sandboxes/{sandbox.id}", folder)
        packed = peers.upload_compressed(files, server.client(), server.bucket)
        for number in range(3):
            with Service(
                location, folder / f"cold{number}", *QUIET, env=server.environment(proxy.endpoint)
            ) as cold:
                proxy.take()
                ours.append(_resume_s(cold.client, sandbox))
                traffic = proxy.take()
                cold.stop()
        s3 = boto3.client("s3", endpoint_url=proxy.endpoint)
        s3.head_bucket(Bucket=server.bucket)
        theirs = [peers.download_and_load_s(folder, s3, server.bucket) for _ in range(3)]
    table.compare("Resume on a cold node from a far bucket", ours, theirs, "zstd -3 images first", 1 / 3)
    table.note(
        f"The last cold resume fetched {size(traffic.received_bytes)} in {traffic.count} requests, "
        f"{traffic.round_trips} of them one after another; the zstd images hold {size(packed)}."
    )


def rounds(table: Table, folder: Path) -> None:
    with _node(folder) as node:
        client, sandbox = node.client, _used(node.client)
        checkpoints, resumes, held = [], [], []
        for number in range(1, ROUNDS + 1):
            client.run(sandbox, EDIT)
            checkpoints.append(elapsed(lambda: client.checkpoint(sandbox.id)))
            client.pause(sandbox.id)
            held.append(footprint(node))
            resumes.append(_resume_s(client, sandbox))
            if number % 10 == 0:
                print(f"round {number}: {held[-1]}", file=sys.stderr, flush=True)
    for name, times in (("Checkpoint", checkpoints), ("Resume", resumes)):
        table.compare(f"{name} in the last 10 of {ROUNDS} rounds", times[-10:], times[:10], "first 10", 1.5)
    for index, (name, show) in enumerate((("Descriptors", str), ("Mounts", str), ("Memory", size))):
        early, middle, late = (
            min(part[index] for part in held[end - 5 : end]) for end in (10, ROUNDS // 2, ROUNDS)
        )
        peer = f"{show(early)} (round 10), {show(middle)} (round {ROUNDS // 2})"
        table.add(
            f"{name} after {ROUNDS} rounds",
            show(late),
            peer,
            late / max(early, 1),
            "no growth",
            late <= 1.1 * early,
        )


def main() -> None:
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    run_rows(
        "Sandboxes (QEMU emulation, 1 GiB guest)",
        {row.__name__: row for row in (create, resume, fork, idle, far, rounds)},
        __doc__,
    )


if __name__ == "__main__":
    main()
