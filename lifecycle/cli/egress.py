"""`snapbox secret` and `snapbox approve`."""

import argparse
import getpass
import json
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from lifecycle.cli import arguments
from lifecycle.cli.output import local_time, print_table
from lifecycle.client import ApiError, Client, segment
from snapstore.cli.context import printable

_MAX_INPUT_BYTES = 1 << 16


def add_commands(commands: arguments.Commands) -> None:
    summary = "set, list or delete the secrets that the gateway adds to requests"
    secret = arguments.add_client_command(commands, "secret", _secret, summary)
    secret.epilog = "`set` reads the value from standard input, so that it stays out of the shell's history."
    secret.add_argument("verb", choices=["set", "list", "delete"])
    secret.add_argument("name", nargs="?")
    secret.add_argument(
        "--randomized", action="store_true", help="give a new secret a randomized placeholder"
    )
    arguments.add_json_option(secret)

    summary = "list the requests that wait for a person, or answer one"
    approve = arguments.add_client_command(commands, "approve", _approve, summary)
    approve.epilog = "With no id, lists what is waiting. With an id, allows that request once."
    approve.add_argument("id", nargs="?", help="a question's id, or a unique start of one")
    answers = approve.add_mutually_exclusive_group()
    answers.add_argument(
        "--always",
        dest="decision",
        action="store_const",
        const="sandbox",
        help="allow this sandbox all that the rule asks about this host",
    )
    answers.add_argument("--deny", dest="decision", action="store_const", const="deny", help="refuse it")
    arguments.add_json_option(approve)


def _secret(args: argparse.Namespace) -> int:
    if (args.verb == "list") == bool(args.name):
        args.refuse("list takes no name" if args.name else f"{args.verb} needs the secret's name")
    if args.randomized and args.verb != "set":
        args.refuse("--randomized goes with set")
    client = Client.from_args(args)
    if args.verb == "list":
        secrets = sorted(_all_secrets(client), key=lambda secret: secret["name"])
        rows = [
            (one["name"], one["currentVersion"], local_time(one["updatedAt"]), one["placeholder"])
            for one in secrets
        ]
        _show(args, secrets, ("NAME", "VERSION", "UPDATED", "PLACEHOLDER"), rows, "No secrets.")
    elif args.verb == "delete":
        client.request("DELETE", f"/secrets/{segment(args.name)}")
        if args.json:
            print(json.dumps({"deleted": args.name}))
    else:
        secret = _set(client, args, _read_value(args))
        print(json.dumps(secret) if args.json else secret["placeholder"])
    return 0


def _all_secrets(client: Client) -> Iterator[Any]:
    params: dict[str, str] = {}
    while True:
        with client.stream("GET", "/secrets", params=params) as reply:
            yield from json.loads(reply.read())
        if "X-Next-Token" not in reply.headers:
            return
        params["nextToken"] = reply.headers["X-Next-Token"]


def _read_value(args: argparse.Namespace) -> str:
    if sys.stdin.isatty():
        try:
            return getpass.getpass(f"Value of {args.name}: ")
        except EOFError:
            raise SystemExit("snapbox: no value was typed") from None
    try:
        return sys.stdin.buffer.read(_MAX_INPUT_BYTES).decode("utf-8-sig").rstrip("\r\n")
    except UnicodeDecodeError:
        raise SystemExit(
            "snapbox: the value on standard input is not UTF-8; save it as UTF-8, not UTF-16"
        ) from None


def _set(client: Client, args: argparse.Namespace, value: str) -> Any:
    try:
        body = {"name": args.name, "value": value, "randomizedPlaceholder": args.randomized}
        return client.request("POST", "/secrets", json=body)
    except ApiError as error:
        if error.status != 409:
            raise
    path = f"/secrets/{segment(args.name)}"
    existing = client.request("GET", path)
    if args.randomized and not existing["randomizedPlaceholder"]:
        raise SystemExit(f"snapbox: {args.name} exists with a plain placeholder; delete it first")
    return {**existing, **client.request("POST", path, json={"value": value})}


def _approve(args: argparse.Namespace) -> int:
    if args.decision and not args.id:
        args.refuse("--always and --deny need a question's id")
    client = Client.from_args(args)
    if not args.id:
        waiting = client.request("GET", "/approvals")
        rows = [(one["approvalID"], one["sandboxID"], one["rule"], _request(one)) for one in waiting]
        _show(args, waiting, ("ID", "SANDBOX", "RULE", "REQUEST"), rows, "Nothing is waiting.")
        return 0
    decision = args.decision or "once"
    answered = client.request("POST", f"/approvals/{segment(args.id)}", json={"decision": decision})
    done = {"once": "Allowed once", "sandbox": "Allowed for this sandbox", "deny": "Denied"}[decision]
    print(json.dumps(answered) if args.json else printable(f"{done}: {_request(answered)}"))
    return 0


def _request(approval: dict[str, Any]) -> str:
    return f"{approval['method'] or 'TCP'} {approval['host']}:{approval['port']}{approval['target'] or ''}"


def _show(
    args: argparse.Namespace,
    items: object,
    titles: Sequence[str],
    rows: Sequence[Sequence[object]],
    empty: str,
) -> None:
    if args.json:
        print(json.dumps(items))
    elif not rows:
        print(empty)
    else:
        print_table(titles, rows)
