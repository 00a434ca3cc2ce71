"""`snapbox template build`, `list`, `builds` and `delete`, and the options that `serve` has for templates."""

import argparse
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lifecycle.cli import arguments
from lifecycle.cli.output import local_time, print_table
from lifecycle.client import ApiError, Client, segment
from lifecycle.images.references import DEFAULT_REGISTRIES, parse_local, parse_registry
from lifecycle.settings import TemplateSettings
from snapstore.cli.context import printable
from snapstore.errors import InvalidInput


def add_commands(commands: arguments.Commands) -> None:
    summary = "build, list and delete templates"
    verbs = commands.add_parser("template", help=summary).add_subparsers(metavar="VERB", required=True)

    parser = arguments.add_client_command(verbs, "build", _build, "build a template on a node")
    parser.epilog = "With no options, base and code-interpreter-v1 are built as they would be on first use."
    parser.add_argument("name", help="NAME, or NAME:TAG")
    add = parser.add_argument_group("what to build from").add_argument
    add(
        "--image",
        type=arguments.text,
        metavar="REF",
        help="an image in a registry, or oci:DIR, oci-archive:FILE or docker-archive:FILE",
    )
    add(
        "--dockerfile",
        type=arguments.path,
        nargs="+",
        metavar=("FILE", "CONTEXT"),
        help="COPY takes files from the folder CONTEXT (default: that of FILE); --image replaces FROM",
    )
    add("--package", action="append", metavar="NAME", help="a Debian package beyond base's; may be repeated")
    add(
        "--tarball",
        type=arguments.path,
        metavar="FILE",
        help="a root file system, as `docker export` writes it",
    )
    add("--kernel", type=arguments.path, metavar="FILE", help="boot this kernel, not Debian's")
    add = parser.add_argument_group("the template").add_argument
    add("--cpus", type=arguments.count, metavar="N", help="default: 1")
    add("--memory", type=arguments.mebibytes, metavar="SIZE", help="in MiB, or as in 2G (default: 1024)")
    add(
        "--disk",
        type=arguments.mebibytes,
        metavar="SIZE",
        help="likewise (default: 4096, beyond an image's size)",
    )
    add("--env", type=arguments.pair, action="append", metavar="K=V", help="for every command")
    add("--start", metavar="COMMAND", help="left running, so that every sandbox begins with it")
    add("--ready", metavar="COMMAND", help="repeated until it succeeds, before the snapshot")
    add("--tag", action="append", help="a tag to point at this build; may be repeated")
    add = parser.add_argument_group("the build").add_argument
    add("--setup", action="append", metavar="COMMAND", help="run as root in the guest; may be repeated")
    add("--build-arg", type=_build_argument, action="append", metavar="K=V", help="a value for an ARG line")
    add("--no-cache", action="store_true", help="run every step, even one whose result is cached")
    add(
        "--network", type=arguments.path, metavar="FILE", help="egress options for the build's guest, as JSON"
    )
    arguments.add_json_option(parser)

    arguments.add_json_option(arguments.add_client_command(verbs, "list", _list, "list the built templates"))
    parser = arguments.add_client_command(
        verbs, "builds", _builds, "list a template's builds, or show one's log"
    )
    parser.add_argument("name")
    parser.add_argument("build", nargs="?", help="a build's id, to print its log")
    arguments.add_json_option(parser)
    parser = arguments.add_client_command(verbs, "delete", _delete, "delete a template, a tag or a snapshot")
    parser.add_argument("name")
    arguments.add_json_option(parser)


def add_serve_options(parser: argparse.ArgumentParser) -> None:
    add, default = parser.add_argument_group("templates").add_argument, TemplateSettings()
    add(
        "--registry",
        type=_registry,
        action="append",
        metavar="HOST[/FOLDER]",
        help="a registry that callers may pull from, with http:// if it has no TLS; may be repeated, or be "
        f"`none` (default: {', '.join(DEFAULT_REGISTRIES)})",
    )
    for flag, kind, value, metavar, meaning in (
        ("--max-sandbox-cpus", arguments.count, default.max_cpus, "N", "of one sandbox or build"),
        (
            "--max-sandbox-memory",
            arguments.mebibytes,
            default.max_memory_mib,
            "SIZE",
            "likewise, in MiB or as in 8G",
        ),
        ("--max-builds", arguments.count, default.max_builds, "N", "running on this node; more wait"),
        (
            "--build-cache-age",
            arguments.duration,
            default.cache_age_s,
            "SECONDS",
            "until an unused step expires",
        ),
    ):
        add(flag, type=kind, default=value, metavar=metavar, help=f"{meaning} (default: %(default)s)")


def serve_settings(args: argparse.Namespace) -> TemplateSettings:
    registries = args.registry and tuple(entry for entry in args.registry if entry != "none")
    return TemplateSettings(
        registries, args.max_sandbox_cpus, args.max_sandbox_memory, args.max_builds, args.build_cache_age
    )


def _registry(text: str) -> str:
    try:
        parse_registry(text)
    except InvalidInput as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text.strip()


def _build_argument(text: str) -> tuple[str, str]:
    """As in Docker, a name alone takes its value from the environment."""
    return (text, os.environ[text]) if text in os.environ else arguments.pair(text)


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


def _sources(client: Client, args: argparse.Namespace) -> dict[str, Any]:
    """Sends the files that the options name, and returns the request's fields for them."""
    from lifecycle.cli.build_inputs import Sender, login_for

    if (args.image or args.dockerfile) and (args.package or args.tarball):
        raise InvalidInput("--image and --dockerfile cannot go with --package or --tarball")
    sender, fields = Sender(client, args.name, show_progress), dict[str, Any]()
    image = args.image
    if args.dockerfile:
        file, *context = args.dockerfile
        if len(context) > 1:
            raise InvalidInput("--dockerfile takes a file and at most one folder")
        folder = context[0] if context else file.parent
        base, fields = sender.dockerfile(file, folder, dict(args.build_arg or ()))
        if not image and parse_local(base):
            raise InvalidInput(f"FROM takes an image in a registry; give a file or folder as --image {base}")
        fields |= {} if image else login_for(base)
    fields |= sender.image(image) if image else {}
    fields["tarball"] = args.tarball and sender.upload(args.tarball)
    fields["kernel"] = args.kernel and sender.share(args.kernel)
    return fields


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{path} is not JSON: {error}") from None


def _build(args: argparse.Namespace) -> None:
    with Client.from_args(args) as client:
        recipe = {
            "packages": args.package,
            "cpuCount": args.cpus,
            "memoryMB": args.memory,
            "diskSizeMB": args.disk,
            "envVars": args.env and dict(args.env),
            "setup": args.setup,
            "start": args.start,
            "ready": args.ready,
            "tags": args.tag,
            "buildArgs": args.build_arg and dict(args.build_arg),
            "noCache": args.no_cache or None,
            "network": args.network and _read_json(args.network),
            **_sources(client, args),
        }
        given = {name: value for name, value in recipe.items() if value is not None}
        built = build(client, args.name, given, show_progress)
    tag = args.name.partition(":")[2].lower() or (args.tag or [""])[0].lower()
    print(json.dumps(built) if args.json else f"{built['templateID']}:{tag}".removesuffix(":"))


def _list(args: argparse.Namespace) -> None:
    with Client.from_args(args) as client:
        found = client.request("GET", "/templates")
    if args.json:
        print(json.dumps(found))
        return
    print_table(
        ["NAME", "CPUS", "MEMORY", "DISK", "BUILT", "TAGS"],
        (
            [
                t["templateID"],
                t["cpuCount"],
                f"{t['memoryMB']} MiB",
                f"{t['diskSizeMB']} MiB",
                local_time(t["createdAt"]),
                ",".join(t.get("tags", ())),
            ]
            for t in found
        ),
    )


def _builds(args: argparse.Namespace) -> None:
    path = f"/templates/{segment(args.name)}/builds"
    with Client.from_args(args) as client:
        if args.build is None:
            found = client.pages(path)
        else:
            found, status = [], f"{path}/{segment(args.build)}/status"
            while page := client.request("GET", status, params={"logsOffset": len(found), "limit": 1000})[
                "logEntries"
            ]:
                found += page
    if args.json:
        print(json.dumps(found))
    elif args.build is not None:
        for line in (line for entry in found for line in entry["message"].split("\n")):
            print(printable(line))
    else:
        rows = ([b["buildID"], b["status"], local_time(b["createdAt"]), ",".join(b["tags"])] for b in found)
        print_table(["BUILD", "STATUS", "ASKED FOR", "TAGS"], rows)


def _delete(args: argparse.Namespace) -> None:
    with Client.from_args(args) as client:
        client.request("DELETE", f"/templates/{segment(args.name)}")
    if args.json:
        print(json.dumps({"deleted": args.name}))
