"""`snapbox history`: a sandbox's checkpoints as a table, or as a graph with its rollbacks and forks."""

import argparse
import dataclasses
import itertools
from typing import NamedTuple

from lifecycle.cli import arguments
from lifecycle.cli.output import complain, local_time, print_json
from lifecycle.client import ApiError, Checkpoint, Client
from lifecycle.names import Reference
from snapstore.cli import graph
from snapstore.cli.context import columns
from snapstore.results import LogEntry
from snapstore.units import format_size

SHORT_ID = 12
SHORT_SANDBOX = 8
SHOWN_COMMAND = 60
MAX_DRAWN_FORKS = 100


class Row(NamedTuple):
    sandbox: str
    entry: Checkpoint
    follows: str | None
    """The `key` of the row below it on its line."""

    @property
    def key(self) -> str:
        return f"{self.sandbox}@{self.entry.id}"


def add_commands(commands: arguments.Commands) -> None:
    parser = arguments.add_client_command(commands, "history", _history, "list a sandbox's checkpoints")
    parser.add_argument(
        "sandbox",
        type=arguments.reference,
        metavar="ID[@CHECKPOINT]",
        help="with a checkpoint, that one and those that are older",
    )
    parser.add_argument("-n", "--limit", type=arguments.count, metavar="N", help="only the newest N")
    parser.add_argument("--ancestors", action="store_true", help="of a fork, also those that led to it")
    parser.add_argument("--graph", action="store_true", help="draw rollbacks, forks and ancestors")
    arguments.add_json_option(parser)


def short_command(entry: Checkpoint) -> str:
    """On one line. `--json` has the rest."""
    text = " ".join((entry.command or "").split())
    return text if len(text) <= SHOWN_COMMAND else text[: SHOWN_COMMAND - 3] + "..."


def _history(args: argparse.Namespace) -> None:
    with Client.from_args(args) as client:
        rows = _rows(client, args.sandbox, args.limit, args.ancestors or args.graph)
        if args.graph:
            rows = _with_forks(client, rows, args.limit)
    if args.json:
        print_json([{**dataclasses.asdict(row.entry), "sandbox": row.sandbox} for row in rows])
    elif args.graph:
        _draw(rows)
    else:
        print(*_table(rows), sep="\n")


def _rows(client: Client, newest: Reference, limit: int | None, ancestors: bool) -> list[Row]:
    rows = (
        Row(page.sandbox_id, entry, entry.previous and f"{page.sandbox_id}@{entry.previous}")
        for page in client.history_pages(
            newest.sandbox, limit or 1000, ancestors=ancestors, start=newest.checkpoint
        )
        for entry in page.checkpoints
    )
    return list(itertools.islice(rows, limit))


def _with_forks(client: Client, rows: list[Row], limit: int | None) -> list[Row]:
    """The list grows as it is read, so the forks of forks are found too."""
    seen = {row.sandbox for row in rows} | {row.entry.source for row in rows if row.entry.kind != "adopted"}
    for row in rows:
        for child in (child for child in row.entry.forks if child not in seen):
            if len(seen) > MAX_DRAWN_FORKS:
                complain(f"only {MAX_DRAWN_FORKS} forks are drawn")
                return rows
            seen.add(child)
            try:
                found = _rows(client, Reference(child, None), limit, ancestors=False)
            except ApiError as error:
                if error.status != 404:
                    raise
                continue
            keys = {one.key for one in found}
            rows += [one if one.follows in keys else one._replace(follows=row.key) for one in found]
    return rows


def _draw(rows: list[Row]) -> None:
    by_key = {row.key: row for row in rows}
    entries = [
        LogEntry(row.key, row.follows, row.entry.created_at.timestamp(), {}, True, False, False)
        for row in rows
    ]
    ordered = graph.merge([entries])
    heads, *lines = _table([by_key[entry.id] for entry in ordered])
    # The lanes are padded to one width, so that the columns beside them stay in line.
    drawn = [line.partition(" \0") for line in graph.draw(ordered, [f"\0{line}" for line in lines])]
    width = max((len(lanes) for lanes, _, _ in drawn), default=0)
    for lanes, _, line in [("", "", heads), *drawn]:
        print(f"{lanes:{width}} {line}".rstrip())


def _table(rows: list[Row]) -> list[str]:
    """The columns for sandboxes and for commands are there only if they have something to say."""
    several = len({row.sandbox for row in rows}) > 1
    with_commands = any(row.entry.command is not None for row in rows)

    def cells(row: Row) -> dict[str, str]:
        entry = row.entry
        shown = {"SANDBOX": row.sandbox[:SHORT_SANDBOX]} if several else {}
        shown |= {
            "CHECKPOINT": entry.id[:SHORT_ID],
            "TIME": local_time(entry.created_at),
            "KIND": entry.kind,
            "LABEL": entry.label or "-",
            "NEW": "-" if entry.new_bytes is None else format_size(entry.new_bytes),
        }
        if with_commands:
            ran = entry.kind != "files" and entry.command_s is not None
            shown |= {
                "EXIT": "-" if entry.exit_code is None else str(entry.exit_code),
                "TOOK": f"{entry.command_s:.2f} s" if ran else "-",
                "COMMAND": short_command(entry) or "-",
            }
        return shown | {"NOTES": _notes(entry)}

    table = [cells(row) for row in rows]
    return columns([list(table[0]), *(list(row.values()) for row in table)]).split("\n") if table else [""]


def _notes(entry: Checkpoint) -> str:
    notes = {
        "head": entry.head,
        "not yet durable": not entry.durable,
        "disk only": not entry.memory,
        "agent did not answer": entry.memory and not entry.agent_answered,
        "end not seen": entry.kind == "command" and entry.exit_code is None,
        f"from {(entry.source or '')[:SHORT_SANDBOX]}": entry.source is not None,
        f"until {entry.expires_at and local_time(entry.expires_at)}": entry.expires_at is not None,
    }
    return ", ".join(note for note, holds in notes.items() if holds)
