"""Running one command, and turning its failure into a message and an exit status."""

import os
import signal
import sys

from snapstore.cli.arguments import UsageError
from snapstore.cli.context import Context, printable
from snapstore.cli.parsing import parse
from snapstore.errors import SnapstoreError


class _Terminated(KeyboardInterrupt):
    """SIGTERM unwinds as Ctrl-C does, so that both clean up."""


def run(argv: list[str]) -> int:
    _prepare_process()
    try:
        try:
            _run(argv)
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt as interrupt:
        _complain("interrupted")
        return 128 + (signal.SIGTERM if isinstance(interrupt, _Terminated) else signal.SIGINT)
    except BrokenPipeError:
        _discard_output()
        return 128 + signal.SIGPIPE
    except Exception as error:
        # Python wraps an interrupt that arrives while a module is loading.
        if isinstance(error.__cause__, KeyboardInterrupt):
            _complain("interrupted")
            return 128 + signal.SIGINT
        if os.environ.get("SNAPSTORE_DEBUG", "") not in ("", "0"):
            raise
        _complain(_explain(error))
        _discard_output()
        return 1
    return 0


def _run(argv: list[str]) -> None:
    parser, args, command = parse(argv)
    try:
        with Context(args) as context:
            command(args, context)
    except UsageError as error:
        parser.error(str(error))


def _prepare_process() -> None:
    def terminate(*_: object) -> None:
        raise _Terminated

    signal.signal(signal.SIGTERM, terminate)
    if sys.stdout is None:
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115 - lives as long as the process
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")


def _explain(error: Exception) -> str:
    if isinstance(error, SnapstoreError):
        return str(error)
    if isinstance(error, OSError):
        cause = error.strerror or str(error)
        return f"{error.filename}: {cause}" if error.filename else cause
    if isinstance(error, MemoryError):
        return "out of memory"
    return f"internal error: {error!r}; run again with SNAPSTORE_DEBUG=1 for the traceback"


def _complain(message: str) -> None:
    print("snapstore:", printable(message), file=sys.stderr)


def _discard_output() -> None:
    """What could not be written stays buffered, and would fail again, noisily, at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
