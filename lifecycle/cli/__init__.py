"""The `snapbox` command."""

import argparse
import os
import sys
from collections.abc import Sequence

from lifecycle.cli import bench, demo, doctor, sandboxes, serve, templates, timetravel
from lifecycle.cli.arguments import add_service_options
from lifecycle.client import ApiError
from lifecycle.egress.commands import add_commands as add_egress_commands
from lifecycle.errors import ServiceError
from snapstore.errors import SnapstoreError

_EPILOG = """examples:
  snapbox serve --store ./store --state-dir ./node
  snapbox exec $(snapbox create) -- uname -a
  snapbox demo

Commands find the service by SNAPBOX_URL and SNAPBOX_API_KEY."""


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="snapbox",
        description="Sandboxes for agents, behind E2B's API, with checkpoints, rollback and fork.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (serve, doctor, demo, bench, templates, sandboxes, timetravel):
        module.add_commands(commands)
    ours = set(commands.choices)
    add_egress_commands(commands)
    for name in commands.choices.keys() - ours:
        add_service_options(commands.choices[name])
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    try:
        status = int(args.run(args) or 0)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ApiError, ServiceError, SnapstoreError, OSError) as error:
        print(f"snapbox: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status
