"""Replay a page trace against a mount or a userfaultfd handler."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from snapstore.results import StrPath


class Replayer:
    """Replays one trace from C, and checks that it reads what the raw files hold."""

    def __init__(self, folder: Path, memory: Path, disk: StrPath, trace: Path) -> None:
        self._program = folder / "replay"
        if not self._program.exists():
            subprocess.run(
                ["cc", "-O2", "-o", self._program, Path(__file__).with_name("serving_replay.c")], check=True
            )
        self._memory, self._disk, self._trace = memory, disk, trace
        self._expected: bytes | None = None
        self.by_file(memory)

    def by_file(self, memory: Path, disk: Path | None = None) -> float:
        with self.holding("file", memory, disk=disk) as (_, taken_s):
            return taken_s

    def by_userfaultfd(self, socket: Path) -> float:
        with self.holding("uffd", socket, self._memory.stat().st_size) as (_, taken_s):
            return taken_s

    @contextlib.contextmanager
    def holding(self, *words: object, disk: Path | None = None) -> Iterator[tuple[int, float]]:
        """The pid of a replay that has finished and still holds its memory, and its seconds."""
        command = list(map(str, [self._program, *words, disk or self._disk, self._trace]))
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            taken_s, total = process.stdout.readline().split()
            self._expected = self._expected or total
            if total != self._expected:
                raise RuntimeError("the replay read other bytes than the raw files hold")
            yield process.pid, float(taken_s)

    def minimal_handler(self, socket: Path) -> contextlib.AbstractContextManager[int]:
        return _running([self._program, "handler", socket, self._memory])


def serve_memory(location: str, rev: str, socket: Path) -> contextlib.AbstractContextManager[int]:
    return _running(
        [sys.executable, "-m", "snapstore", "--store", location, "serve-memory", rev, "--socket", socket]
    )


@contextlib.contextmanager
def _running(command: list[StrPath]) -> Iterator[int]:
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            if not process.stdout.readline():
                raise RuntimeError(f"{command} did not start")
            yield process.pid
        finally:
            process.terminate()
