"""`snapbox diff` and `bisect`. All that they print of a guest's is escaped."""

import argparse
import sys

from lifecycle import names
from lifecycle.cli import arguments
from lifecycle.cli.exec import add_launch_options, command_of
from lifecycle.cli.output import local_time, print_json
from lifecycle.client import ApiError, Bisected, BisectStep, Checkpoint, Client, Diff, FileChange
from snapstore.cli.context import columns, counted, printable, short

_SHOWN_LINES = 5
_DIFF_EPILOG = """ID with no checkpoint is the present. The two sides may be different sandboxes.
Without ID@B, put ./ before a PATH that looks like an id."""


def add_commands(commands: arguments.Commands) -> None:
    summary = "list the files and processes that differ between two states"
    parser = arguments.add_client_command(commands, "diff", _diff, summary)
    parser.usage = "%(prog)s [options] ID@A [ID@B] [PATH]"
    parser.epilog = _DIFF_EPILOG
    add = parser.add_argument
    add("before", type=arguments.reference, metavar="ID@A")
    # With nargs="?", argparse would allow no option between them.
    add("after", type=arguments.text, metavar="ID@B", help="default: the present").required = False
    add("path", metavar="PATH", help="default: the whole disk").required = False
    add("-p", "--patch", action="store_true", help="also show how text files changed")
    add("--limit", type=arguments.count, metavar="N", help="list at most this many files (default: 1000)")
    arguments.add_json_option(parser)

    summary = "find the first checkpoint at which a command fails"
    parser = arguments.add_client_command(commands, "bisect", _bisect, summary)
    parser.epilog = "The command exits with 0 where all is well, and with 125 to skip a checkpoint."
    add = parser.add_argument
    add("sandbox", type=arguments.reference, metavar="ID", help="ID@CHECKPOINT is another way to give --bad")
    add("command", nargs="+", help="a single word is given to the shell")
    add("--good", type=arguments.text, required=True, metavar="CHECKPOINT", help="one at which it succeeds")
    add("--bad", type=arguments.text, metavar="CHECKPOINT", help="default: head")
    add_launch_options(parser)
    add(
        "--timeout",
        type=arguments.duration,
        default=600,
        metavar="TIME",
        help="a run that takes longer has failed (default: 10m)",
    )
    arguments.add_json_option(parser)


def _diff(args: argparse.Namespace) -> None:
    before, second, path = args.before, args.after, args.path
    if path is None and second is not None and not names.could_be_id(second.partition("@")[0].strip()):
        second, path = None, second
    after = names.parse_reference(second or before.sandbox)
    with Client.from_args(args) as client:
        found = client.diff(
            after.sandbox,
            before.checkpoint,
            after.checkpoint,
            "/" if path is None else path,
            before_sandbox=before.sandbox,
            patch=args.patch,
            limit=args.limit,
        )
    if args.json:
        print_json(found)
    else:
        print_diff(found)


def _file_row(file: FileChange) -> list[str]:
    before, after = file.before, file.after
    notes = []
    if before and after:
        changes = {
            "type": f"{before.type} -> {after.type}",
            "mode": f"mode {before.mode:o} -> {after.mode:o}",
            "owner": f"owner {before.uid}:{before.gid} -> {after.uid}:{after.gid}",
        }
        notes = [changes.get(aspect, aspect) for aspect in file.aspects]
    is_folder = all(side.type == "folder" for side in (before, after) if side)
    remark = f"  ({', '.join(notes)})" if notes not in ([], ["content"]) else ""
    return [file.change, file.path.rstrip("/") + "/" * is_folder + remark]


def print_diff(found: Diff) -> None:
    rows = [_file_row(file) for file in found.files]
    rows += [[one.change, f"process {one.pid} of {one.user}: {one.command}"] for one in found.processes]
    if rows:
        print(columns(rows))
    patches = "".join(file.patch or "" for file in found.files)
    if patches:
        print(
            "",
            *("\t".join(map(printable, line.split("\t"))) for line in patches.split("\n")),
            sep="\n",
            end="",
        )
    sys.stdout.flush()
    for what in found.left_out:
        print("Left out:", printable(what), file=sys.stderr)
    if not rows and not found.left_out:
        print("No differences.", file=sys.stderr)


def _bisect(args: argparse.Namespace) -> int:
    sandbox, bad = args.sandbox
    if bad is not None and args.bad is not None:
        args.refuse("name the bad checkpoint once: after the @, or with --bad")
    steps: list[BisectStep] = []

    def on_step(step: BisectStep) -> None:
        steps.append(step)
        if not args.json:
            print_step(step)

    with Client.from_args(args) as client:
        try:
            found = client.bisect(
                sandbox,
                command_of(args.command),
                names.checkpoint_of(sandbox, args.good),
                bad or names.checkpoint_of(sandbox, args.bad or names.HEAD),
                user=args.user,
                cwd=args.cwd,
                env=dict(args.env),
                timeout_s=args.timeout,
                on_step=on_step,
            )
        except ApiError:
            # It most often shows a mistake in the command.
            if steps and steps[-1].verdict == "bad":
                print(*_last_lines(steps[-1]), sep="\n", file=sys.stderr)
            raise
    if args.json:
        print_json(found)
    else:
        print_found(found)
    return int(found.left > 1)


def print_step(step: BisectStep) -> None:
    outcome = printable(step.reason or f"exit {step.exit_code}")
    print(f"{short(step.checkpoint.id)}  {step.verdict:4}  {outcome}, {step.left:,} left", flush=True)


def _last_lines(step: BisectStep) -> list[str]:
    return [f"  | {printable(line.expandtabs())}" for line in step.output.splitlines()[-_SHOWN_LINES:]]


def _cause(checkpoint: Checkpoint) -> str:
    if checkpoint.command is None:
        return f"a checkpoint of the kind {printable(checkpoint.kind)}, with no command recorded"
    return f"after: {printable(checkpoint.command)}"


def print_found(found: Bisected) -> None:
    first = found.checkpoint
    if found.left > 1:
        print(f"{counted(found.left - 1, 'checkpoint')} could not be tried, so the first bad one is among:")
        for suspect in found.suspects:
            print(f"  {short(suspect.id)}  {_cause(suspect)}")
        if hidden := found.left - 1 - len(found.suspects):
            print(f"  and {hidden:,} more")
        print(f"  {short(first.id)}  {_cause(first)}")
        return
    label = f" ({printable(first.label)})" if first.label else ""
    print(f"The first bad checkpoint is {short(first.id)}{label}, taken at {local_time(first.created_at)}")
    print(f"  {_cause(first)}")
    if first.command is None:
        print("  (`snapbox create --checkpoint-commands` records each command)")
    for step in found.steps:
        if step.checkpoint.id == first.id and (lines := _last_lines(step)):
            print(*lines, sep="\n")
