"""`snapbox checkpoint`, `history`, `rollback` and `fork`."""

import argparse
import dataclasses
import json
from datetime import datetime

from lifecycle.cli import arguments
from lifecycle.cli.output import complain, local_time, print_table
from lifecycle.cli.sandboxes import add_timeout_option
from lifecycle.client import ApiError, Checkpoint, Client
from snapstore.units import format_age, format_size

SHORT_ID = 12


def add_commands(commands: arguments.Commands) -> None:
    parser = arguments.add_client_command(commands, "checkpoint", _checkpoint, "save a sandbox as it runs")
    parser.add_argument("sandbox")
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--label", help="keeps it until it is deleted; moves here from an older checkpoint")
    what.add_argument("--delete", metavar="CHECKPOINT", help="delete one instead, by label or id")
    parser.add_argument(
        "--keep",
        type=arguments.whole_seconds,
        metavar="TIME",
        help="keep it for, say, 7d, even past the sandbox",
    )
    parser.add_argument("--no-wait", action="store_true", help="return before it is durable")
    arguments.add_json_option(parser)
    parser.set_defaults(refuse=parser.error)

    parser = arguments.add_client_command(commands, "history", _history, "list a sandbox's checkpoints")
    parser.add_argument("sandbox")
    arguments.add_json_option(parser)

    parser = arguments.add_client_command(
        commands, "rollback", _rollback, "take a sandbox back to a checkpoint"
    )
    parser.add_argument("sandbox")
    parser.add_argument("checkpoint", help="a label, an id or the start of one")
    arguments.add_json_option(parser)

    parser = arguments.add_client_command(
        commands, "fork", _fork, "start copies of a sandbox, and print their ids"
    )
    parser.add_argument("sandbox")
    parser.add_argument("--count", type=arguments.count, default=1, metavar="N", help="up to 20 (default: 1)")
    parser.add_argument("--checkpoint", help="copy this one, not the present state")
    add_timeout_option(parser)


def _print_json(value: object) -> None:
    print(json.dumps(value, default=datetime.isoformat))


def _checkpoint(args: argparse.Namespace) -> None:
    if args.delete is not None and (args.keep is not None or args.no_wait or args.json):
        args.refuse("--delete takes no other option")
    with Client.from_args(args) as client:
        if args.delete is not None:
            client.delete_checkpoint(args.sandbox, args.delete)
            return
        made = client.checkpoint(args.sandbox, args.label, retention_s=args.keep, wait=not args.no_wait)
    if made.expires_at is not None and args.keep is not None and args.keep < 24 * 3600:
        # Some mean months by 6m, and days by 7.
        complain(f"it is kept until {local_time(made.expires_at)}, which is {format_age(args.keep)}")
    if args.json:
        _print_json(dataclasses.asdict(made))
    else:
        print(made.id)


def _notes(entry: Checkpoint) -> str:
    notes = {
        "head": entry.head,
        "not yet durable": not entry.durable,
        "disk only": not entry.memory,
        "agent did not answer": entry.memory and not entry.agent_answered,
        f"until {entry.expires_at and local_time(entry.expires_at)}": entry.expires_at is not None,
    }
    return ", ".join(note for note, holds in notes.items() if holds)


def _history(args: argparse.Namespace) -> None:
    with Client.from_args(args) as client:
        entries = client.history(args.sandbox)
    if args.json:
        _print_json([dataclasses.asdict(entry) for entry in entries])
        return
    print_table(
        ["CHECKPOINT", "TIME", "KIND", "LABEL", "NEW", "NOTES"],
        (
            [
                e.id[:SHORT_ID],
                local_time(e.created_at),
                e.kind,
                e.label or "-",
                format_size(e.new_bytes),
                _notes(e),
            ]
            for e in entries
        ),
    )


def _rollback(args: argparse.Namespace) -> None:
    with Client.from_args(args) as client:
        done = client.rollback(args.sandbox, args.checkpoint)
    if args.json:
        _print_json(dataclasses.asdict(done))
    else:
        undo = f"snapbox rollback {args.sandbox} {done.abandoned.id[:SHORT_ID]}"
        print(f"Running from {done.checkpoint.id[:SHORT_ID]}. To undo: {undo}")


def _fork(args: argparse.Namespace) -> int:
    with Client.from_args(args) as client:
        children = client.fork(args.sandbox, args.count, checkpoint=args.checkpoint, timeout_s=args.timeout)
    for child in children:
        if isinstance(child, ApiError):
            complain(child)
        else:
            print(child.id)
    return int(any(isinstance(child, ApiError) for child in children))
