"""The `snapstore` command. Start-up is part of every figure, so a command loads only what it uses."""

# Only modules that Python has loaded already: until `command` runs, Ctrl-C prints a traceback.
import _signal  # type: ignore[import-not-found]
import gc
import os
import sys


def command() -> None:
    """The whole of a process, which can take liberties that `main` cannot."""
    on_interrupt = _signal.getsignal(_signal.SIGINT)

    def leave_at_once_on_interrupt() -> None:
        if on_interrupt is _signal.default_int_handler:  # A shell ignores it for a job in the background.
            _signal.signal(_signal.SIGINT, _leave)

    leave_at_once_on_interrupt()
    gc.set_threshold(50_000)  # Imports make many objects and no garbage.
    import argparse

    from snapstore.cli.running import run

    vars(argparse)["_"] = str  # Looking for translations would import `locale`.
    try:
        _signal.signal(_signal.SIGINT, on_interrupt)
        status = run(sys.argv[1:])
        leave_at_once_on_interrupt()
    except KeyboardInterrupt:
        _leave()
    if sys.stderr:
        sys.stderr.flush()
    os._exit(status)  # All is closed, and taking the modules apart is a tenth of a short command.


def main(argv: list[str] | None = None) -> int:
    """Run one command and return its exit status."""
    from snapstore.cli.running import run

    return run(sys.argv[1:] if argv is None else argv)


def _leave(*_: object) -> None:
    try:
        os.write(2, b"snapstore: interrupted\n")
    finally:
        os._exit(128 + _signal.SIGINT)
