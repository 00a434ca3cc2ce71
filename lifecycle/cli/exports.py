"""`snapbox export` and `snapbox import`."""

import argparse
import json
import sys
from pathlib import Path

from lifecycle.cli import arguments
from lifecycle.client import Client
from lifecycle.names import parse_reference
from snapstore.units import format_size


def add_commands(commands: arguments.Commands) -> None:
    parser = arguments.add_client_command(
        commands, "export", _export, "write a sandbox and its history to a file"
    )
    parser.add_argument("sandbox", metavar="ID[@CHECKPOINT]", help="with a checkpoint, only what led to it")
    parser.add_argument("file", type=_file, metavar="FILE", help="- for standard output")
    parser.add_argument("--with-env", action="store_true", help="include the values of its own variables")
    arguments.add_json_option(parser)

    parser = arguments.add_client_command(
        commands, "import", _import, "make a paused sandbox of an exported file"
    )
    parser.epilog = "It needs the operator's key. Resuming it runs what the file holds: see docs/export.md."
    parser.add_argument("file", type=_file, metavar="FILE", help="- for standard input")
    parser.add_argument(
        "--with-network", action="store_true", help="use the file's network options (default: no network)"
    )
    parser.add_argument(
        "--env",
        type=arguments.pair,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="may be repeated",
    )
    arguments.add_json_option(parser)


def _file(text: str) -> Path | None:
    return None if text == "-" else arguments.path(text)


def _export(args: argparse.Namespace) -> None:
    if args.file is None and (args.json or sys.stdout.isatty()):
        args.refuse("standard output takes the file: send it to a pipe or a file, and leave out --json")
    sandbox, checkpoint = parse_reference(args.sandbox)
    with Client.from_args(args) as client:
        size = client.export(
            sandbox, args.file or sys.stdout.buffer, checkpoint=checkpoint, with_env=args.with_env
        )
    if args.json:
        print(json.dumps({"file": str(args.file), "bytes": size}))
    elif args.file:
        print(f"Wrote {format_size(size)} to {args.file}")


def _import(args: argparse.Namespace) -> None:
    with Client.from_args(args) as client:
        made = client.import_(
            args.file or sys.stdin.buffer, with_network=args.with_network, env=dict(args.env)
        )
    shown = {"sandboxID": made.id, "exportedID": made.exported_id, "checkpoints": made.checkpoints}
    print(json.dumps(shown) if args.json else made.id)
