"""`snapbox key`, `quota`, `usage`, `whoami` and `nodes`."""

import argparse
import sys
from collections.abc import Callable
from typing import Any

from lifecycle.cli import arguments
from lifecycle.cli.output import local_time, print_json, print_table
from lifecycle.client import Client
from snapstore.cli.context import counted, printable
from snapstore.units import format_size

_ROLES = ["admin", "user", "approver", "viewer"]


def add_commands(commands: arguments.Commands) -> None:
    def add(
        group: arguments.Commands, name: str, run: arguments.Run, summary: str
    ) -> argparse.ArgumentParser:
        parser = arguments.add_client_command(group, name, run, summary)
        arguments.add_json_option(parser)
        return parser

    key = commands.add_parser("key", help="create, list or revoke teams' keys")
    verbs = key.add_subparsers(title="commands", metavar="COMMAND", required=True)
    option = add(verbs, "create", _create, "make a key for --team, and print it once").add_argument
    option("--role", choices=_ROLES, default="user", help="default: %(default)s")
    option("--name", type=arguments.text, metavar="TEXT", help="for logs and the audit log (default: its id)")
    option("--expires", type=_lifetime, metavar="AGE", help="such as 90d (default: never)")
    option(
        "--share-store",
        action="store_true",
        help="accept that teams in one store can learn of each other's pages by timing; needed once",
    )
    add(verbs, "list", _list, "list the keys of --team, or all that you may see")
    add(verbs, "revoke", _revoke, "end a key, on every node within 5 seconds").add_argument(
        "id", type=arguments.text, help="as `snapbox key list` shows it"
    )

    quota = add(commands, "quota", _quota, "set the quotas of --team; `none` removes one")
    for flag, dest, kind, metavar, meaning in (
        ("--sandboxes", "sandboxes", _whole, "N", "running at once, on all nodes"),
        ("--memory", "memory_mib", arguments.mebibytes, "SIZE", "of its running guests"),
        ("--storage", "stored_bytes", arguments.size, "SIZE", "that it holds in the store"),
        ("--requests", "requests_per_minute", _whole, "N", "a minute, to the API"),
    ):
        quota.add_argument(
            flag, dest=dest, type=_or_none(kind), default=argparse.SUPPRESS, metavar=metavar, help=meaning
        )
    add(commands, "usage", _usage, "show what each team runs and holds, against its quotas")
    add(commands, "whoami", _whoami, "show the team, role and name of the key")
    add(commands, "nodes", _nodes, "list the nodes with what they run, and the store's size")


def _lifetime(text: str) -> int:
    if not (seconds := arguments.whole_seconds(text)):
        raise argparse.ArgumentTypeError("a key must last at least a second")
    return seconds


def _whole(text: str) -> int:
    if not (text.isascii() and text.isdigit()):
        raise argparse.ArgumentTypeError(f"{text!r} is neither a whole number nor `none`")
    return int(text)


def _or_none(kind: Callable[[str], int]) -> Callable[[str], int | None]:
    return lambda text: None if text.strip().lower() == "none" else kind(text.strip())


def _client(args: argparse.Namespace) -> Client:
    """These commands name `--team` in their requests, since it may not exist yet."""
    return Client(args.url, args.key, on_notice=args.on_notice)


def _printed_as_json(args: argparse.Namespace, shown: object) -> bool:
    if args.json:
        print_json(shown)
    return bool(args.json)


def _create(args: argparse.Namespace) -> None:
    with _client(args) as client:
        made = client.create_key(
            args.team, args.role, name=args.name, expires_s=args.expires, share_store=args.share_store
        )
    if not _printed_as_json(args, made):
        told = f"Key {made['keyID']} has the role {made['role']} in the team {made['team']}."
        print(told, "It is not shown again.", file=sys.stderr)
        print(made["key"])


def _list(args: argparse.Namespace) -> None:
    with _client(args) as client:
        keys = client.keys(args.team)
    if not _printed_as_json(args, keys):
        print_table(
            ("ID", "TEAM", "ROLE", "NAME", "CREATED", "EXPIRES"),
            (
                (
                    *(key[field] for field in ("keyID", "team", "role", "name")),
                    local_time(key["createdAt"]),
                    local_time(key["expiresAt"]) if key["expiresAt"] else "never",
                )
                for key in keys
            ),
        )


def _revoke(args: argparse.Namespace) -> None:
    with Client.from_args(args) as client:
        client.revoke_key(args.id)
    _printed_as_json(args, {"keyID": args.id, "revoked": True})


def _quota(args: argparse.Namespace) -> None:
    names = ("sandboxes", "memory_mib", "stored_bytes", "requests_per_minute")
    limits = {name: getattr(args, name) for name in names if name in args}
    if args.team is None or not limits:
        args.refuse("give --team and at least one quota; `snapbox usage` shows the present ones")
    with _client(args) as client:
        quota = client.set_quota(args.team, **limits)
    if not _printed_as_json(args, quota):
        row = ["none" if quota[field] is None else show(quota[field]) for field, show in _COUNTED.values()]
        print_table(("TEAM", *_COUNTED), [(args.team, *row)])


def _mebibytes(mib: int) -> str:
    return format_size(mib << 20)


_COUNTED: dict[str, tuple[str, Callable[[int], str]]] = {
    "SANDBOXES": ("sandboxes", str),
    "MEMORY": ("memoryMB", _mebibytes),
    "REQUESTS/MIN": ("requestsPerMinute", str),
    "STORED": ("storedBytes", format_size),
}


def _of(used: int | None, limit: int | None, show: Callable[[int], str] = str) -> str:
    return "-" if used is None else show(used) if limit is None else f"{show(used)} of {show(limit)}"


def _usage(args: argparse.Namespace) -> None:
    def row(team: dict[str, Any]) -> list[str]:
        shares = [_of(team[field], team["quota"][field], show) for field, show in _COUNTED.values()]
        return [team["team"], *shares, _of(team["ownBytes"], None, format_size)]

    with _client(args) as client:
        teams = client.usage(args.team)
    if not _printed_as_json(args, teams):
        print_table(("TEAM", *_COUNTED, "ITS OWN"), map(row, teams))


def _whoami(args: argparse.Namespace) -> None:
    with Client.from_args(args) as client:
        me = client.me()
    if not _printed_as_json(args, me):
        print(printable(f"{me['keyName']}: {me['role']} in the team {me['team']}"))


def _nodes(args: argparse.Namespace) -> None:
    with Client.from_args(args) as client:
        shown = client.nodes()
    if _printed_as_json(args, shown):
        return
    print_table(
        ("URL", "STATUS", "VMM", "SANDBOXES", "MEMORY"),
        (
            (
                *(node[field] for field in ("url", "status", "vmm")),
                _of(node["sandboxes"], node["maxSandboxes"]),
                _of(node["memoryMB"], node["maxMemoryMB"], _mebibytes),
            )
            for node in shown["nodes"]
        ),
    )
    store = shown["store"]
    stored, whole, nonzero = (format_size(store[f"{one}Bytes"]) for one in ("stored", "whole", "nonzero"))
    print(f"\nThe store keeps {counted(store['snapshots'], 'snapshot')} in {stored}.")
    print(f"As whole files they would take {whole}, or {nonzero} without their zero pages.")
