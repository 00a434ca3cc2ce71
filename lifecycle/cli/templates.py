"""`snapbox template build`, `list` and `delete`."""

import argparse
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lifecycle.cli import arguments
from lifecycle.cli.output import local_time, print_table
from lifecycle.client import ApiError, Client, segment
from snapstore.cli.context import printable


def add_commands(commands: arguments.Commands) -> None:
    summary = "build, list and delete templates"
    verbs = commands.add_parser("template", help=summary).add_subparsers(metavar="VERB", required=True)

    parser = arguments.add_client_command(verbs, "build", _build, "build a template on a node")
    parser.epilog = "With no options, base and code-interpreter-v1 are built as they would be on first use."
    add = parser.add_argument
    add("name")
    add("--package", action="append", metavar="NAME", help="a Debian package beyond base's; may be repeated")
    add(
        "--tarball",
        type=arguments.path,
        metavar="FILE",
        help="a root file system, as `docker export` writes it",
    )
    add("--kernel", type=arguments.path, metavar="FILE", help="boot this kernel, not Debian's")
    add("--cpus", type=arguments.count, metavar="N", help="default: 1")
    add("--memory", type=arguments.mebibytes, metavar="SIZE", help="in MiB, or as in 2G (default: 1024)")
    add("--disk", type=arguments.mebibytes, metavar="SIZE", help="likewise (default: 4096)")
    add("--env", type=arguments.pair, action="append", metavar="K=V", help="for every command")
    add("--setup", action="append", metavar="COMMAND", help="run as root in the guest; may be repeated")
    add("--start", metavar="COMMAND", help="left running, so that every sandbox begins with it")
    add("--ready", metavar="COMMAND", help="repeated until it succeeds, before the snapshot")
    arguments.add_json_option(parser)

    arguments.add_json_option(arguments.add_client_command(verbs, "list", _list, "list the built templates"))
    arguments.add_client_command(verbs, "delete", _delete, "delete a template or a snapshot").add_argument(
        "name"
    )


def build(
    client: Client, name: str, recipe: dict[str, Any], progress: Callable[[str], None]
) -> dict[str, Any]:
    with client.stream("PUT", f"/templates/{segment(name)}", json=recipe, timeout=None) as reply:
        for line in map(json.loads, reply.iter_lines()):
            if "error" in line:
                raise ApiError(line["error"]["code"], line["error"]["message"])
            if "template" in line:
                return dict(line["template"])
            progress(line["progress"])
    raise ApiError(0, "the node stopped before the build had ended")


def show_progress(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)


def _upload(client: Client, path: Path | None) -> str | None:
    if path is None:
        return None
    with path.open("rb") as file:
        show_progress(f"Sending {path}")
        with client.stream("POST", "/uploads", content=iter(lambda: file.read(1 << 20), b"")) as reply:
            return str(json.loads(reply.read())["uploadID"])


def _build(args: argparse.Namespace) -> None:
    with Client.from_args(args) as client:
        recipe = {
            "packages": args.package,
            "tarball": _upload(client, args.tarball),
            "kernel": _upload(client, args.kernel),
            "cpuCount": args.cpus,
            "memoryMB": args.memory,
            "diskSizeMB": args.disk,
            "envVars": args.env and dict(args.env),
            "setup": args.setup,
            "start": args.start,
            "ready": args.ready,
        }
        given = {name: value for name, value in recipe.items() if value is not None}
        built = build(client, args.name, given, show_progress)
    print(json.dumps(built) if args.json else built["templateID"])


def _list(args: argparse.Namespace) -> None:
    with Client.from_args(args) as client:
        found = client.request("GET", "/templates")
    if args.json:
        print(json.dumps(found))
        return
    print_table(
        ["NAME", "CPUS", "MEMORY", "DISK", "BUILT"],
        (
            [
                t["templateID"],
                t["cpuCount"],
                f"{t['memoryMB']} MiB",
                f"{t['diskSizeMB']} MiB",
                local_time(t["createdAt"]),
            ]
            for t in found
        ),
    )


def _delete(args: argparse.Namespace) -> None:
    with Client.from_args(args) as client:
        client.request("DELETE", f"/templates/{segment(args.name)}")
