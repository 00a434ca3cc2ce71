"""Options and argument types that several commands share."""

import argparse
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from lifecycle import names
from lifecycle.client import DEFAULT_URL
from lifecycle.errors import BadRequest
from snapstore.cli.arguments import age
from snapstore.cli.arguments import count as count
from snapstore.cli.arguments import size as size

if TYPE_CHECKING:
    Commands: TypeAlias = argparse._SubParsersAction[argparse.ArgumentParser]
else:
    Commands = argparse.Action

Run = Callable[[argparse.Namespace], int | None]


def add_command(commands: Commands, name: str, run: Run, summary: str) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
    parser.set_defaults(run=run, refuse=parser.error)
    return parser


def add_client_command(commands: Commands, name: str, run: Run, summary: str) -> argparse.ArgumentParser:
    parser = add_command(commands, name, run, summary)
    group = parser.add_argument_group("the service")
    group.add_argument("--url", type=text, help=f"any node (default: $SNAPBOX_URL, or {DEFAULT_URL})")
    group.add_argument("--key", type=text, help="the API key (default: $SNAPBOX_API_KEY)")
    group.add_argument("--team", type=text, metavar="NAME", help="to act in (default: the key's own)")
    return parser


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_vmm_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--vmm", choices=["auto", "firecracker", "qemu"], default="auto", help="default: auto"
    )
    parser.add_argument("--firecracker", type=path, metavar="PATH", help="with its jailer beside it")


def text(given: str) -> str:
    """An empty argument is most often a variable that was not set, and must not mean the default."""
    if not given.strip():
        raise argparse.ArgumentTypeError("it cannot be empty")
    return given.strip()


def reference(text: str) -> names.Reference:
    try:
        return names.parse_reference(text)
    except BadRequest as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def sandbox(given: str) -> str:
    """For a command that cannot act on a past state."""
    name, at, _ = given.partition("@")
    if at:
        raise argparse.ArgumentTypeError(f"{given!r} names a checkpoint; this takes a sandbox, as in {name}")
    return text(given)


def path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("a path cannot be empty")
    return Path(os.path.expanduser(text)).absolute()


def duration(text: str) -> float:
    """Seconds, or a time such as 10m."""
    try:
        seconds = float(text)
    except ValueError:
        seconds = age(text)
    if not 0 <= seconds < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a length of time")
    return seconds


def whole_seconds(text: str) -> int:
    return math.ceil(duration(text))


def mebibytes(text: str) -> int:
    """A bare number is in MiB, as in E2B's API."""
    mib = int(text) if text.isascii() and text.isdigit() else size(text) >> 20
    if mib < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is less than 1 MiB")
    return mib


def pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name, value
