"""`snapbox exec`."""

import argparse
import codecs
import contextlib
import fcntl
import os
import select
import shutil
import signal
import sys
import termios
import threading
import tty
from collections.abc import Callable, Iterator

from lifecycle.cli import arguments
from lifecycle.cli.output import print_json
from lifecycle.client import Client, Execution

_EPILOG = """A single word is given to the shell: snapbox exec ID 'ls | wc -l'. The exit status is the
command's. At a checkpoint it runs in a throwaway copy that has no network, and changes nothing.
With --json, each line has stdout or stderr, and the last has exit_code."""


def add_commands(commands: arguments.Commands) -> None:
    parser = arguments.add_client_command(commands, "exec", _exec, "run a command, now or at a checkpoint")
    parser.epilog = _EPILOG
    add_launch_options(parser)
    stdin = parser.add_mutually_exclusive_group()
    stdin.add_argument("-n", "--no-stdin", action="store_true", help="leave standard input unread")
    stdin.add_argument(
        "-i", "--interactive", action="store_true", help="pass standard input on even if it is a terminal"
    )
    parser.add_argument(
        "-t", "--tty", action="store_true", help="give it a terminal; with no command, a shell"
    )
    parser.add_argument(
        "--timeout",
        type=arguments.duration,
        metavar="TIME",
        help="kill it after this long (default: never, but 1h at a checkpoint)",
    )
    parser.add_argument("sandbox", type=arguments.reference, metavar="ID[@CHECKPOINT]")
    # With nargs="*", argparse would allow no option between the sandbox and the command.
    parser.add_argument(
        "command", nargs="+", help="put -- before a command that has options"
    ).required = False
    arguments.add_json_option(parser)


def add_launch_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--user", type=arguments.text, help="default: the template's, which is user")
    parser.add_argument("--cwd", type=arguments.text, metavar="DIR")
    parser.add_argument("--env", type=arguments.pair, action="append", default=[], metavar="K=V")


def command_of(words: list[str]) -> str | list[str]:
    return words[0] if len(words) == 1 else words


def _exec(args: argparse.Namespace) -> int:
    if not args.command and not args.tty:
        args.refuse("give a command, or -it for a shell")
    show = _as_json() if args.json else _as_bytes
    env = {"TERM": os.environ.get("TERM") or "xterm"} if args.tty else {}
    with Client.from_args(args) as client, contextlib.ExitStack() as stack:

        def on_start(execution: Execution) -> None:
            if args.tty:
                stack.enter_context(_terminal(execution, raw=not args.no_stdin))

        done = client.exec(
            args.sandbox.sandbox,
            command_of(args.command) if args.command else None,
            checkpoint=args.sandbox.checkpoint,
            user=args.user,
            cwd=args.cwd,
            env=env | dict(args.env),
            stdin=None if args.no_stdin else _input(args.interactive or args.tty),
            terminal=_size() if args.tty else None,
            timeout_s=args.timeout,
            on_output=show,
            on_start=on_start,
        )
    if args.json:
        for name in ("stdout", "stderr"):
            show(name, b"")
        print_json({"exit_code": done.exit_code, "checkpoint": done.checkpoint})
    return done.exit_code


def _as_bytes(name: str, data: bytes) -> None:
    stream = sys.stderr.buffer if name == "stderr" else sys.stdout.buffer
    stream.write(data)
    stream.flush()


def _as_json() -> Callable[[str, bytes], None]:
    """A character may be split between two pieces. An empty piece is the end."""
    new_decoder = codecs.getincrementaldecoder("utf-8")
    decoders = {name: new_decoder("backslashreplace") for name in ("stdout", "stderr")}

    def show(name: str, data: bytes) -> None:
        if text := decoders[name].decode(data, final=not data):
            print_json({name: text})

    return show


def _size() -> tuple[int, int]:
    size = shutil.get_terminal_size()
    return size.lines, size.columns


@contextlib.contextmanager
def _terminal(execution: Execution, raw: bool) -> Iterator[None]:
    """Every key goes to the guest as it is typed, Ctrl-C included, and so does the window's size."""

    def resize(*_: object) -> None:
        threading.Thread(target=lambda: execution.resize(*_size()), daemon=True).start()

    with contextlib.ExitStack() as restore:
        restore.callback(signal.signal, signal.SIGWINCH, signal.signal(signal.SIGWINCH, resize))
        restore.callback(
            signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler)
        )
        if raw and os.isatty(0):
            restore.callback(termios.tcsetattr, 0, termios.TCSADRAIN, termios.tcgetattr(0))
            tty.setraw(0, termios.TCSADRAIN)
        yield


def _input(from_terminal: bool) -> Iterator[bytes] | None:
    """Standard input. A terminal must be asked for, since a job in the background may not read one."""
    try:
        descriptor = sys.stdin.fileno()
    except (AttributeError, OSError, ValueError):
        return None
    # nohup leaves a descriptor that cannot be read.
    unreadable = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY
    if unreadable or (os.isatty(descriptor) and not from_terminal):
        return None

    def read() -> bytes:
        select.select([descriptor], [], [])  # The descriptor may be one that does not block.
        return os.read(descriptor, 1 << 20)

    return iter(read, b"")
