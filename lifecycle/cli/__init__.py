"""The `snapbox` command. Its imports are inside `main`, so that Ctrl-C during them shows no traceback."""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    import argparse
    from collections.abc import Sequence


def make_parser() -> "argparse.ArgumentParser":
    from lifecycle.cli import parser

    return parser.make_parser()


def main(argv: "Sequence[str] | None" = None) -> int:
    try:
        return _run(argv)
    except KeyboardInterrupt:
        return 130


def _run(argv: "Sequence[str] | None") -> int:
    from lifecycle.cli.output import complain
    from lifecycle.client import ApiError
    from lifecycle.errors import ServiceError
    from snapstore.errors import SnapstoreError

    args = make_parser().parse_args(argv)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = int(args.run(args) or 0)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ApiError, ServiceError, SnapstoreError, OSError) as error:
        complain(error)
        return 1
    return status
