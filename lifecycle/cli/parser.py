"""The parser of the whole `snapbox` command."""

import argparse
import functools
import re
from collections.abc import Iterator
from typing import NoReturn

from lifecycle.cli import (
    arguments,
    audit,
    bench,
    compare,
    copy,
    demo,
    doctor,
    egress,
    exec,
    exports,
    maintenance,
    sandboxes,
    serve,
    teams,
    templates,
    timetravel,
)
from lifecycle.cli.output import complain, print_json
from snapstore.cli.context import printable
from snapstore.cli.parsing import PrintVersion

_EPILOG = """examples:
  snapbox serve --store ./store --state-dir ./node
  snapbox exec $(snapbox create) -- uname -a
  snapbox demo

Commands find the service by SNAPBOX_URL and SNAPBOX_API_KEY."""


def _hide(secret: re.Match[str]) -> str:
    return "://...@" if secret[0].startswith("://") else "..."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # It may quote a database's URL that was given to the wrong option.
        super().error(printable(re.sub(r"://\S*@|(?<=[?&]password=)[^\s&]*", _hide, message)))


def make_parser() -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = _Parser(
        prog="snapbox",
        description="Sandboxes for agents, behind E2B's API, with checkpoints, rollback and fork.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.set_defaults(on_notice=complain)
    parser.add_argument("--version", action=PrintVersion, nargs=0, help="print the version")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (
        serve,
        teams,
        doctor,
        maintenance,
        demo,
        bench,
        templates,
        sandboxes,
        exec,
        copy,
        timetravel,
        compare,
        exports,
        audit,
        egress,
    ):
        module.add_commands(commands)
    _add_completion(commands, parser)
    return parser


def all_parsers(parser: argparse.ArgumentParser) -> Iterator[argparse.ArgumentParser]:
    yield parser
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for child in action.choices.values():
                yield from all_parsers(child)


def _add_completion(commands: arguments.Commands, root: argparse.ArgumentParser) -> None:
    run = functools.partial(_print_completion, root)
    parser = arguments.add_command(commands, "completion", run, "print a script that completes commands")
    parser.epilog = "snapbox completion bash > ~/.local/share/bash-completion/completions/snapbox"
    parser.add_argument("shell", choices=("bash", "zsh"))
    arguments.add_json_option(parser)


def _print_completion(root: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    import shtab

    for action in (action for parser in all_parsers(root) for action in parser._actions):
        if action.type in (arguments.path, copy.side):
            vars(action)["complete"] = shtab.FILE
    script = shtab.complete(root, args.shell)
    if args.json:
        print_json({"shell": args.shell, "script": script})
    else:
        print(script)
