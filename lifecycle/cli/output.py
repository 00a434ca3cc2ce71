"""Tables and messages for a terminal."""

import sys
from collections.abc import Iterable, Sequence
from datetime import datetime

from snapstore.cli.context import columns, printable


def complain(message: object) -> None:
    """It may quote a guest or an argument, so it is escaped."""
    # Only a node's own failures, such as that of a build, come with lines of output.
    lines = str(message).split("\n") if getattr(message, "status", None) == 500 else [str(message)]
    print("snapbox:", "\n  ".join(map(printable, lines)), file=sys.stderr)


def local_time(moment: datetime | str) -> str:
    moment = datetime.fromisoformat(moment) if isinstance(moment, str) else moment
    return moment.astimezone().strftime("%Y-%m-%d %H:%M:%S")


def print_table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(columns([heads, *(list(map(str, row)) for row in rows)]))
