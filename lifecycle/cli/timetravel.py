"""`snapbox checkpoint`, `rollback`, `undo`, `fork` and `adopt`."""

import argparse

from lifecycle import names
from lifecycle.cli import arguments, history
from lifecycle.cli.history import SHORT_ID, short_command
from lifecycle.cli.output import complain, local_time, print_json
from lifecycle.cli.sandboxes import add_timeout_option
from lifecycle.client import ApiError, Client, RolledBack
from snapstore.cli.context import printable
from snapstore.units import format_age

_NAME = "a label, an id, head or a time, with or without ~N"


def add_commands(commands: arguments.Commands) -> None:
    def add(name: str, run: arguments.Run, summary: str) -> argparse.ArgumentParser:
        parser = arguments.add_client_command(commands, name, run, summary)
        arguments.add_json_option(parser)
        return parser

    parser = add("checkpoint", _checkpoint, "save a sandbox as it runs, or label an older checkpoint")
    parser.add_argument("sandbox", help="ID, or ID@CHECKPOINT for an older one")
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--label", help="keeps it until it is deleted; moves here from another checkpoint")
    what.add_argument("--delete", metavar="CHECKPOINT", help="delete this one instead")
    parser.add_argument(
        "--keep",
        type=arguments.whole_seconds,
        metavar="TIME",
        help="keep it for, say, 7d, even past the sandbox",
    )
    parser.add_argument("--no-wait", action="store_true", help="return before it is durable")

    history.add_commands(commands)

    parser = add("rollback", _rollback, "take a sandbox back to a checkpoint")
    parser.add_argument("sandbox", help="ID, or ID@CHECKPOINT")
    parser.add_argument("checkpoint", nargs="?", help=_NAME)

    parser = add("undo", _undo, "take a sandbox back to before its last command")
    parser.add_argument("sandbox", type=arguments.sandbox)

    parser = add("fork", _fork, "start copies of a sandbox, and print their ids")
    parser.add_argument("sandbox", help="ID, or ID@CHECKPOINT")
    parser.add_argument("--count", type=arguments.count, default=1, metavar="N", help="up to 20 (default: 1)")
    parser.add_argument("--checkpoint", help=f"copy this one, not the present state: {_NAME}")
    add_timeout_option(parser)

    parser = add("adopt", _adopt, "make a fork's state its parent's")
    parser.add_argument("parent", type=arguments.sandbox)
    parser.add_argument("child", help="ID, or ID@CHECKPOINT")


def _reference(args: argparse.Namespace, checkpoint: str | None) -> names.Reference:
    """The checkpoint comes after an `@`, or as an argument of its own."""
    found = names.parse_reference(args.sandbox)
    if checkpoint is None:
        return found
    if found.checkpoint is not None:
        args.refuse("name the checkpoint once: after the @, or by itself")
    return found._replace(checkpoint=names.checkpoint_of(found.sandbox, checkpoint))


def _checkpoint(args: argparse.Namespace) -> None:
    sandbox, older = _reference(args, args.delete)
    if args.delete is not None and (args.keep is not None or args.no_wait):
        args.refuse("--delete takes no other option")
    if args.delete is None and older and (args.no_wait or (args.label is None and args.keep is None)):
        args.refuse("an older checkpoint takes --label, --keep or both")
    with Client.from_args(args) as client:
        if older is None:
            made = client.checkpoint(sandbox, args.label, retention_s=args.keep, wait=not args.no_wait)
        elif args.delete is None:
            made = client.label(sandbox, older, args.label, retention_s=args.keep)
        else:
            made = client.find_checkpoint(sandbox, older)
            client.delete_checkpoint(sandbox, made.id)
    if made.expires_at is not None and args.keep is not None and args.keep < 24 * 3600:
        # Some mean months by 6m, and days by 7.
        complain(f"it is kept until {local_time(made.expires_at)}, which is {format_age(args.keep)}")
    if args.json:
        print_json(made)
    elif args.delete is None:
        print(made.id)


def _report(args: argparse.Namespace, sandbox: str, done: RolledBack, way_back: str) -> None:
    if args.json:
        print_json(done)
        return
    if done.undone is not None:
        print("Undid:", printable(short_command(done.undone) or f"the adoption of {done.undone.source}"))
    back = f"snapbox rollback {sandbox} {done.abandoned.id[:SHORT_ID]}"
    print(f"Running from {done.checkpoint.id[:SHORT_ID]}. {way_back}: {back}")


def _rollback(args: argparse.Namespace) -> None:
    sandbox, checkpoint = _reference(args, args.checkpoint)
    if checkpoint is None:
        args.refuse("name the checkpoint: snapbox rollback ID CHECKPOINT")
    with Client.from_args(args) as client:
        _report(args, sandbox, client.rollback(sandbox, str(checkpoint)), "To undo")


def _undo(args: argparse.Namespace) -> None:
    with Client.from_args(args) as client:
        _report(args, args.sandbox, client.undo(args.sandbox), "To redo")


def _adopt(args: argparse.Namespace) -> None:
    child, checkpoint = names.parse_reference(args.child)
    with Client.from_args(args) as client:
        _report(args, args.parent, client.adopt(args.parent, child, checkpoint=checkpoint), "To undo")


def _fork(args: argparse.Namespace) -> int:
    sandbox, checkpoint = _reference(args, args.checkpoint)
    with Client.from_args(args) as client:
        children = client.fork(sandbox, args.count, checkpoint=checkpoint, timeout_s=args.timeout)
    started = [child.id for child in children if not isinstance(child, ApiError)]
    for child in children:
        if isinstance(child, ApiError):
            complain(child)
    if args.json:
        print_json([{"id": child_id} for child_id in started])
    else:
        print(*(f"{child_id}\n" for child_id in started), sep="", end="")
    return int(len(started) < len(children))
