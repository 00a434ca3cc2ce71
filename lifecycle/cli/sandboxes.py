"""`snapbox create`, `list`, `exec`, `pause`, `resume` and `kill`."""

import argparse
import fcntl
import json
import os
import select
import sys
from collections.abc import Callable, Iterator
from urllib.parse import quote, urlencode

from lifecycle.cli import arguments
from lifecycle.cli.output import complain, local_time, print_table
from lifecycle.client import ApiError, Client, segment


def add_commands(commands: arguments.Commands) -> None:
    parser = arguments.add_client_command(commands, "create", _create, "start a sandbox, and print its id")
    parser.add_argument("template", nargs="?", default="base", help="or a snapshot (default: base)")
    add_timeout_option(parser)

    parser = arguments.add_client_command(commands, "list", _list, "list the sandboxes of all nodes")
    parser.add_argument(
        "--state", choices=["running", "paused", "killed"], help="killed: those that left checkpoints"
    )
    parser.add_argument("--metadata", type=arguments.pair, action="append", default=[], metavar="K=V")
    arguments.add_json_option(parser)

    parser = arguments.add_client_command(commands, "exec", _exec, "run a command in a sandbox")
    parser.epilog = (
        "A single word is given to the shell: snapbox exec ID 'ls | wc -l'. The exit status is its."
    )
    parser.add_argument("--user", type=arguments.text, help="default: user")
    parser.add_argument("--cwd", type=arguments.text, metavar="DIR")
    parser.add_argument("-n", "--no-stdin", action="store_true", help="leave standard input unread")
    parser.add_argument("--env", type=arguments.pair, action="append", default=[], metavar="K=V")
    parser.add_argument("sandbox")
    parser.add_argument("command", nargs="+", help="put -- before a command that has options")

    parser = arguments.add_client_command(commands, "pause", _pause, "store sandboxes and stop their VMs")
    parser.add_argument("sandboxes", nargs="+", metavar="sandbox")

    parser = arguments.add_client_command(commands, "resume", _resume, "start paused sandboxes again")
    parser.add_argument("sandboxes", nargs="+", metavar="sandbox")
    parser.add_argument("--reboot", action="store_true", help="boot the disk, losing memory and processes")
    add_timeout_option(parser)

    parser = arguments.add_client_command(
        commands, "kill", _kill, "delete sandboxes, and checkpoints without --keep"
    )
    parser.add_argument("sandboxes", nargs="+", metavar="sandbox")


def add_timeout_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--timeout",
        type=arguments.whole_seconds,
        default=300,
        metavar="TIME",
        help="how long it may run, in seconds or as in 2h (default: 300)",
    )


def _create(args: argparse.Namespace) -> None:
    with Client.from_args(args) as client:
        print(client.create(args.template, timeout_s=args.timeout).id)


def _list(args: argparse.Namespace) -> None:
    pairs = [(quote(key, errors="replace"), quote(value, errors="replace")) for key, value in args.metadata]
    with Client.from_args(args) as client:
        found = client.sandboxes({"metadata": urlencode(pairs), "state": args.state or "running,paused"})
    if args.json:
        print(json.dumps(found))
        return
    print_table(
        ["ID", "STATE", "TEMPLATE", "STARTED", "NODE", "METADATA"],
        (
            [
                *(shown[name] for name in ("sandboxID", "state", "templateID")),
                local_time(shown["startedAt"]),
                shown["node"] or "-",
                " ".join(f"{key}={value}" for key, value in shown["metadata"].items()),
            ]
            for shown in found
        ),
    )


def _exec(args: argparse.Namespace) -> int:
    def show(name: str, data: bytes) -> None:
        stream = sys.stderr.buffer if name == "stderr" else sys.stdout.buffer
        stream.write(data)
        stream.flush()

    words = args.command if len(args.command) == 1 else ['exec "$@"', "snapbox", *args.command]
    with Client.from_args(args) as client:
        sandbox = client.connect(args.sandbox)
        argv = ["/bin/bash", "-l", "-c", *words]
        options = {"user": args.user, "cwd": args.cwd, "env": dict(args.env)}
        return (
            client.execute(sandbox, argv, show, stdin=None if args.no_stdin else _input(), **options) & 0xFF
        )


def _input() -> Iterator[bytes] | None:
    """Standard input, unless it is a terminal, which a job in the background may not read."""
    try:
        descriptor = sys.stdin.fileno()
    except (AttributeError, OSError, ValueError):
        return None
    # nohup leaves a descriptor that cannot be read.
    if os.isatty(descriptor) or fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY:
        return None

    def read() -> bytes:
        select.select([descriptor], [], [])  # The descriptor may be one that does not block.
        return os.read(descriptor, 1 << 20)

    return iter(read, b"")


def _each(args: argparse.Namespace, act: Callable[[Client, str], object]) -> int:
    """One failure does not spare the rest."""
    status = 0
    with Client.from_args(args) as client:
        for sandbox_id in args.sandboxes:
            try:
                act(client, sandbox_id)
            except ApiError as error:
                complain(error)
                status = 1
    return status


def _pause(args: argparse.Namespace) -> int:
    return _each(args, Client.pause)


def _kill(args: argparse.Namespace) -> int:
    return _each(args, Client.kill)


def _resume(args: argparse.Namespace) -> int:
    def resume(client: Client, sandbox_id: str) -> None:
        if args.reboot:
            shown = client.request("GET", f"/sandboxes/{segment(sandbox_id)}")
            if shown["state"] == "running" and "snapbox.unresponsive" not in shown["metadata"]:
                raise ApiError(409, f"sandbox {sandbox_id} is running; pause it first, to reboot it")
        sandbox = client.connect(sandbox_id, timeout_s=args.timeout, memory=not args.reboot)
        if sandbox.recovered_from:
            print(
                f"{sandbox.id} was last recovered from checkpoint {sandbox.recovered_from}", file=sys.stderr
            )

    return _each(args, resume)
