"""Tables for a terminal."""

from collections.abc import Iterable, Sequence
from datetime import datetime

from snapstore.cli.context import columns


def local_time(moment: datetime | str) -> str:
    moment = datetime.fromisoformat(moment) if isinstance(moment, str) else moment
    return moment.astimezone().strftime("%Y-%m-%d %H:%M:%S")


def print_table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(columns([heads, *(list(map(str, row)) for row in rows)]))
