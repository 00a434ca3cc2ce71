"""Finds and runs the host programs that image building needs."""

import os
import shutil
import subprocess
from collections import deque
from collections.abc import Callable, Sequence

from lifecycle.images.errors import ImageError, MissingTool

Progress = Callable[[str], None]


def quiet(message: str) -> None:
    """The progress callback that shows nothing."""


def find_program(name: str, package: str) -> str:
    # An ordinary user's PATH has no sbin, where mke2fs lives.
    found = shutil.which(name, path=os.environ.get("PATH", os.defpath) + ":/usr/sbin:/sbin")
    if found is None:
        raise MissingTool(f"{name} is not installed: install the package {package}")
    return found


def run_program(
    what: str, command: Sequence[str], on_line: Progress = quiet, *, stdout: int | None = None
) -> None:
    """Runs a command to its end, and reports its last words if it fails."""
    tail: deque[str] = deque(maxlen=12)
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL if stdout is None else stdout,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
        cwd="/",
    ) as process:
        for line in process.stderr or ():
            tail.append(line.rstrip())
            on_line(line.rstrip())
    if process.returncode != 0:
        raise ImageError(f"{what} failed:\n" + "\n".join(tail))
