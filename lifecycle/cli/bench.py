"""`snapbox bench`: times the service's operations on this host, or on a node that already runs."""

import argparse
import contextlib
import json
import os
import signal
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from lifecycle.cli import arguments, templates
from lifecycle.cli.demo import vmm_arguments
from lifecycle.cli.local_node import LocalNode, fresh_keys
from lifecycle.cli.output import print_table
from lifecycle.client import ApiError, Client
from snapstore.units import format_size


def add_commands(commands: arguments.Commands) -> None:
    parser = arguments.add_command(
        commands, "bench", run, "time create, checkpoint, rollback, fork and resume"
    )
    parser.epilog = "Starts a node of its own on a temporary store, unless --store or --url says otherwise."
    where = parser.add_mutually_exclusive_group()
    where.add_argument(
        "--store", type=arguments.text, help="a directory, or s3://BUCKET/PREFIX, that no cluster is using"
    )
    where.add_argument("--url", type=arguments.text, help="measure this running node")
    parser.add_argument("--key", help="its API key (default: $SNAPBOX_API_KEY)")
    parser.add_argument("--template", default="base", help="default: base")
    parser.add_argument("--rounds", type=arguments.count, default=5, metavar="N", help="default: 5")
    arguments.add_vmm_options(parser)
    arguments.add_json_option(parser)


def _round(client: Client, template: str, seconds: dict[str, list[float]], added: list[int]) -> None:
    @contextlib.contextmanager
    def timed(name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        seconds[name].append(time.perf_counter() - began)

    with contextlib.ExitStack() as cleanup:
        with timed("create, until a command answers"):
            sandbox = client.create(template)
            cleanup.callback(client.kill, sandbox.id)
            client.run(sandbox, "true")
        client.run(sandbox, "date > edited")
        with timed("checkpoint, until durable"):
            made = client.checkpoint(sandbox.id)
        seconds["checkpoint, guest frozen"].append(made.frozen_s)
        added.append(made.new_bytes or 0)
        with timed("rollback, until a command answers"):
            client.rollback(sandbox.id, made.id)
            client.run(sandbox, "true")
        with timed("fork, until a command answers"):
            (child,) = client.fork(sandbox.id)
            if isinstance(child, ApiError):
                raise child
            cleanup.callback(client.kill, child.id)
            client.run(child, "true")
        with timed("pause, until durable"):
            client.pause(sandbox.id)
        with timed("resume, until a command answers"):
            client.run(client.connect(sandbox.id), "true")


def _cold_resume(client: Client, template: str, empty_node: LocalNode) -> dict[str, float]:
    """Pause a sandbox, and resume it on a node that holds nothing of it."""
    sandbox = client.create(template)
    try:
        client.run(sandbox, "date > edited")
        client.pause(sandbox.id)
        with empty_node:
            before, began = _bucket_traffic(empty_node), time.perf_counter()
            empty_node.client.run(empty_node.client.connect(sandbox.id), "true")
            seconds = time.perf_counter() - began
            counts = {name: int(now - before[name]) for name, now in _bucket_traffic(empty_node).items()}
    finally:
        client.kill(sandbox.id)
    return {"seconds": seconds, **counts}


def _bucket_traffic(node: LocalNode) -> dict[str, float]:
    text = httpx.get(f"{node.url}/metrics", trust_env=False).raise_for_status().text
    samples = {it.name: it.value for family in text_string_to_metric_families(text) for it in family.samples}
    return {
        "requests": samples["snapbox_bucket_requests"],
        "read_bytes": samples["snapbox_bucket_read_bytes"],
    }


def _describe_cold(cold: dict[str, float] | None) -> str:
    if cold is None:
        return "A cold resume needs an empty node, so it is measured only without --url."
    traffic = f"{cold['requests']} requests for {format_size(cold['read_bytes'])}"
    how = traffic if cold["requests"] else "a directory is read in place, with no request"
    return f"A resume on a node with an empty cache took {cold['seconds'] * 1e3:.0f} ms: {how}."


def run(args: argparse.Namespace) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    seconds: dict[str, list[float]] = defaultdict(list)
    added: list[int] = []
    empty_node = None
    if args.url and (args.vmm != "auto" or args.firecracker):
        print("snapbox: --vmm and --firecracker do nothing with --url", file=sys.stderr)
    if args.key and not args.url:
        print("snapbox: --key does nothing without --url", file=sys.stderr)
    with contextlib.ExitStack() as stack:
        if args.url:
            client = stack.enter_context(Client.from_args(args))
        else:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="snapbox-bench-")))
            keys = {name: os.environ.get(name) or value for name, value in fresh_keys().items()}
            keys["SNAPBOX_DATABASE"] = os.environ.get("SNAPBOX_DATABASE", "") if args.store else ""
            node = LocalNode(args.store or folder / "store", folder / "node", *vmm_arguments(args), env=keys)
            client = stack.enter_context(node).client
            empty_node = LocalNode(node.store, folder / "empty", *vmm_arguments(args), env=keys)
        vmm = client.request("GET", "/health")["vmm"]
        if args.template == "base":
            templates.build(client, "base", {}, templates.show_progress)
        for _ in range(args.rounds):
            _round(client, args.template, seconds, added)
        cold = _cold_resume(client, args.template, empty_node) if empty_node else None
    if args.json:
        print(json.dumps({"vmm": vmm, "seconds": seconds, "checkpoint_bytes": added, "cold_resume": cold}))
        return
    emulated = " (emulation: KVM is much faster)" if vmm == "qemu" else ""
    print(f"{args.template} on {vmm}{emulated}, {args.rounds} rounds\n")
    print_table(
        ["OPERATION", "MEDIAN", "FASTEST", "SLOWEST"],
        (
            [name, *(f"{pick(times) * 1e3:.0f} ms" for pick in (statistics.median, min, max))]
            for name, times in seconds.items()
        ),
    )
    print(f"\nA checkpoint after a small edit added {format_size(int(statistics.median(added)))}.")
    print(_describe_cold(cold))
