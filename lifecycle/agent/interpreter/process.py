"""A kernel's process, as the server sees it.

A kernel reads NUL-terminated requests on one pipe and writes lines of JSON on another, a `done` line last.
Its stdout and stderr are pipes too, so the output of C code and of child processes is not lost.
"""

from __future__ import annotations

import codecs
import contextlib
import fcntl
import os
import select
import signal
import subprocess
import threading
import time
from collections.abc import Callable

from .. import jobs
from ..frames import dump
from . import languages

_DONE = b'{"type":"done"}'
_MAX_PIPE_BYTES = 1 << 20
_LAST_WORDS = 2000

Emit = Callable[[bytes], None]


class KernelProcess:
    def __init__(self, language: str, cwd: str, env: dict[str, str], *, preload: bool) -> None:
        self.idle = threading.Event()
        self.ended = False
        self.started = False
        self.last_words = ""
        """The end of what it wrote to stderr while it started."""
        self._oom_kills = _oom_kills()
        self.emit: Emit | None = None
        self.sandbox_env = env
        their_requests, requests = _high_pipe()
        self._events, their_events = _high_pipe()
        fds = [str(their_requests), str(their_events)]
        try:
            self._process = subprocess.Popen(
                languages.command(language, fds, preload=preload),
                cwd=cwd,
                env={**os.environ, **env},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=(their_requests, their_events),
                start_new_session=True,
            )
        except OSError:
            os.close(requests)
            os.close(self._events)
            raise
        finally:
            os.close(their_requests)
            os.close(their_events)
        self._requests = open(requests, "wb")  # noqa: SIM115 - closed when the process ends
        threading.Thread(target=self._relay, daemon=True).start()

    def submit(self, request: bytes) -> None:
        self.idle.clear()
        with contextlib.suppress(BrokenPipeError, ValueError):  # It has just ended.
            self._requests.write(request + b"\0")
            self._requests.flush()
        if self.ended:
            self.idle.set()

    def interrupt(self) -> None:
        if self._process.returncode is None:
            jobs.signal_session(self._process.pid, signal.SIGINT)

    def kill(self) -> None:
        if self._process.returncode is None:
            jobs.signal_job(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self.ended = True

    def _output(self, name: str, text: str) -> None:
        if self.started:
            self._send(dump({"type": name, "text": text, "timestamp": time.time_ns()}))
        elif name == "stderr":
            self.last_words = (self.last_words + text)[-_LAST_WORDS:]

    def _send(self, line: bytes) -> None:
        if (emit := self.emit) is not None:
            with contextlib.suppress(OSError):  # The request's own thread notices that its client has left.
                emit(line)

    def _relay(self) -> None:
        """Runs between executions too, dropping output, so that a background thread never blocks."""
        with self._process as process:
            assert process.stdout and process.stderr
            outputs = [_Output("stdout", process.stdout.fileno()), _Output("stderr", process.stderr.fileno())]
            exited = os.pidfd_open(process.pid)  # Its children may hold the pipes open.
            watched, pending = [self._events, exited, *(output.fd for output in outputs)], bytearray()
            while True:
                ready = select.select(watched, [], [])[0]
                data = os.read(self._events, 1 << 16) if self._events in ready else b""
                for output in outputs:
                    if output.fd in watched and not output.drain(self._output):
                        watched.remove(output.fd)
                if not data and (self._events in ready or exited in ready):
                    break
                pending += data
                if b"\n" in data:
                    *lines, pending = pending.split(b"\n")
                    for line in lines:
                        if line == _DONE:
                            self.started = True
                            self.idle.set()
                        else:
                            self._send(bytes(line))
            jobs.signal_session(process.pid, signal.SIGKILL)
        os.close(exited)
        os.close(self._events)
        self.ended = True
        with contextlib.suppress(OSError):
            self._requests.close()
        how = (
            f"signal {-process.returncode}" if process.returncode < 0 else f"exit status {process.returncode}"
        )
        if process.returncode == -signal.SIGKILL and _oom_kills() > self._oom_kills:
            how += " after the sandbox ran out of memory"
        value = f"the context's process ended with {how}, and its state is lost"
        self._send(dump({"type": "error", "name": "ContextEnded", "value": value, "traceback": ""}))
        self.idle.set()


def _oom_kills() -> int:
    with contextlib.suppress(OSError), open("/proc/vmstat") as counters:
        return sum(int(line.split()[1]) for line in counters if line.startswith("oom_kill "))
    return 0


def _high_pipe() -> tuple[int, int]:
    """Shell scripts take descriptors 3 to 9 as their own."""
    low = os.pipe()
    reader, writer = (fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 100) for fd in low)
    for fd in low:
        os.close(fd)
    return reader, writer


class _Output:
    def __init__(self, name: str, fd: int) -> None:
        self._name = name
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.fd = fd
        os.set_blocking(fd, False)

    def drain(self, take: Callable[[str, str], None]) -> bool:
        """Send all that the pipe holds now. False at its end."""
        try:
            data = os.read(self.fd, _MAX_PIPE_BYTES)
        except BlockingIOError:
            return True
        if text := self._decoder.decode(data):
            take(self._name, text)
        return bool(data)
