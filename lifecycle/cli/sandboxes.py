"""`snapbox create`, `list`, `pause`, `resume` and `kill`."""

import argparse
import json
import sys
from collections.abc import Callable
from urllib.parse import quote, urlencode

from lifecycle import names
from lifecycle.cli import arguments
from lifecycle.cli.output import complain, local_time, print_table
from lifecycle.client import Access, ApiError, Client, segment


def add_commands(commands: arguments.Commands) -> None:
    parser = arguments.add_client_command(commands, "create", _create, "start a sandbox, and print its id")
    parser.add_argument("template", nargs="?", help="or a snapshot (default: base)")
    parser.add_argument(
        "--from", dest="source", metavar="ID@CHECKPOINT", help="a past state, also of a killed sandbox"
    )
    parser.add_argument(
        "--checkpoint-commands", action="store_true", help="take a checkpoint after each command"
    )
    pairs = {"--metadata": "to find it by, with `snapbox list`", "--env": "for every command in it"}
    for flag, purpose in pairs.items():
        parser.add_argument(
            flag, type=arguments.pair, action="append", default=[], metavar="K=V", help=purpose
        )
    arguments.add_json_option(parser)
    add_timeout_option(parser)

    parser = arguments.add_client_command(commands, "list", _list, "list the sandboxes of all nodes")
    state = parser.add_mutually_exclusive_group()
    state.add_argument("--state", choices=["running", "paused", "killed"])
    state.add_argument(
        "--killed", dest="state", action="store_const", const="killed", help="those that left checkpoints"
    )
    parser.add_argument("--metadata", type=arguments.pair, action="append", default=[], metavar="K=V")
    arguments.add_json_option(parser)

    parser = arguments.add_client_command(commands, "pause", _pause, "store sandboxes and stop their VMs")
    parser.add_argument("sandboxes", nargs="+", type=arguments.sandbox, metavar="sandbox")
    arguments.add_json_option(parser)

    parser = arguments.add_client_command(commands, "resume", _resume, "start paused sandboxes again")
    parser.add_argument("sandboxes", nargs="+", type=arguments.sandbox, metavar="sandbox")
    arguments.add_json_option(parser)
    parser.add_argument("--reboot", action="store_true", help="boot the disk, losing memory and processes")
    add_timeout_option(parser)

    parser = arguments.add_client_command(commands, "kill", _kill, "end sandboxes")
    parser.add_argument("--purge", action="store_true", help="also delete all history that outlives them")
    parser.add_argument("sandboxes", nargs="+", type=arguments.sandbox, metavar="sandbox")
    arguments.add_json_option(parser)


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
        if args.source is None:
            made = client.create(
                "base" if args.template is None else args.template,
                timeout_s=args.timeout,
                metadata=dict(args.metadata),
                env=dict(args.env),
                checkpoint_commands=args.checkpoint_commands,
            )
        else:
            made = _create_from(client, args)
    print(json.dumps({"id": made.id}) if args.json else made.id)


def _create_from(client: Client, args: argparse.Namespace) -> Access:
    if args.template is not None or args.checkpoint_commands or args.metadata or args.env:
        args.refuse("--from starts a fork, which has its source's template and options")
    sandbox, checkpoint = names.parse_reference(args.source)
    (made,) = client.fork(sandbox, checkpoint=checkpoint, timeout_s=args.timeout)
    if isinstance(made, ApiError):
        raise made
    return made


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


def _each(args: argparse.Namespace, act: Callable[[Client, str], object]) -> int:
    """One failure does not spare the rest."""
    results: list[dict[str, str | None]] = []
    with Client.from_args(args) as client:
        for sandbox_id in args.sandboxes:
            try:
                act(client, sandbox_id)
                results.append({"id": sandbox_id, "error": None})
            except ApiError as error:
                complain(error)
                results.append({"id": sandbox_id, "error": str(error)})
    if args.json:
        print(json.dumps(results))
    return int(any(result["error"] for result in results))


def _pause(args: argparse.Namespace) -> int:
    return _each(args, Client.pause)


def _kill(args: argparse.Namespace) -> int:
    return _each(args, lambda client, sandbox_id: client.kill(sandbox_id, purge=args.purge))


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
