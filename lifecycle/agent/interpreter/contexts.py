"""A context is a kernel process that keeps its state, running one piece of code at a time.

A kernel reads NUL-terminated requests on one pipe and writes lines of JSON on another, a `done` line last.
Its stdout and stderr are pipes too, so the output of C code and of child processes is not lost.
"""

from __future__ import annotations

import codecs
import contextlib
import fcntl
import json
import os
import re
import select
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable

from ..frames import Message, dump

LANGUAGES = ("python", "bash")

_DONE = b'{"type":"done"}'
_CHECK_CLIENT_S = 0.5
_INTERRUPT_AGAIN_S = 5.0  # The code may not have begun, or may have caught the last one.
_MAX_PIPE_BYTES = 1 << 20
_BASH_KERNEL = r"""
__requests=$1 __events=$2; set --
trap 'return 130 2>/dev/null' INT
while echo '{"type":"done"}' >&$__events; IFS= read -r -d '' -u $__requests __request; do
    eval "$__request" ||
        printf '{"type":"error","name":"ExitStatus","value":"%d","traceback":""}\n' $? >&$__events
done
"""

Emit = Callable[[bytes], None]


def _bash_request(code: str, env: dict[str, str], sandbox_env: dict[str, str]) -> bytes:
    if "\0" in code:
        raise ValueError("bash code cannot hold a NUL character")
    if bad := [name for name in env if not _is_shell_name(name)]:
        raise ValueError(f"env_vars: bash has no variables like {bad[0]!r}")
    exports = [
        f"export {name}={shlex.quote(value)};" for name, value in sandbox_env.items() if _is_shell_name(name)
    ]
    passing = [f"{name}={shlex.quote(value)}" for name, value in env.items()]
    # Sourced, so that an interrupt can return from the middle of a loop.
    return os.fsencode(" ".join([*exports, *passing, f". /dev/fd/63 63<<<{shlex.quote(code)}"]))


def _is_shell_name(name: str) -> bool:
    return re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) is not None


class Kernel:
    def __init__(self, language: str, cwd: str, env: dict[str, str], *, preload: bool) -> None:
        self.idle = threading.Event()
        self.ended = False
        self.emit: Emit | None = None
        self.sandbox_env = env
        their_requests, requests = _high_pipe()
        self._events, their_events = _high_pipe()
        fds = [str(their_requests), str(their_events)]
        if language == "bash":
            argv = ["bash", "-c", _BASH_KERNEL, "bash", *fds]
        else:
            entry = os.path.join(os.path.dirname(os.path.abspath(__file__)), "__main__.py")
            argv = [sys.executable, entry, "--kernel", *fds, *(["preload"] if preload else [])]
        try:
            self._process = subprocess.Popen(
                argv,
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

    def signal(self, number: int) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)

    def kill(self) -> None:
        self.signal(signal.SIGKILL)
        self._process.wait()
        self.ended = True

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
                    if output.fd in watched and not output.drain(self._send):
                        watched.remove(output.fd)
                if not data and (self._events in ready or exited in ready):
                    break
                pending += data
                if b"\n" in data:
                    *lines, pending = pending.split(b"\n")
                    for line in lines:
                        if line == _DONE:
                            self.idle.set()
                        else:
                            self._send(bytes(line))
            self.signal(signal.SIGKILL)
        os.close(exited)
        os.close(self._events)
        self.ended = True
        with contextlib.suppress(OSError):
            self._requests.close()
        how = (
            f"signal {-process.returncode}" if process.returncode < 0 else f"exit status {process.returncode}"
        )
        value = f"the context's process ended with {how}, and its state is lost"
        self._send(dump({"type": "error", "name": "ContextEnded", "value": value, "traceback": ""}))
        self.idle.set()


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

    def drain(self, emit: Emit) -> bool:
        """Send all that the pipe holds now. False at its end."""
        try:
            data = os.read(self.fd, _MAX_PIPE_BYTES)
        except BlockingIOError:
            return True
        if text := self._decoder.decode(data):
            emit(dump({"type": self._name, "text": text, "timestamp": time.time_ns()}))
        return bool(data)


class Context:
    def __init__(self, language: str, cwd: str, *, preload: bool) -> None:
        self.id = os.urandom(16).hex()
        self._language = language
        self._cwd = cwd
        self._turn = threading.Lock()
        self._kernel = Kernel(language, cwd, {}, preload=True) if preload else None
        self._executions = 0
        self._removed = False

    def describe(self) -> Message:
        return {"id": self.id, "language": self._language, "cwd": self._cwd}

    def wait_until_ready(self) -> None:
        if self._kernel is not None:
            self._kernel.idle.wait()

    def stop(self, *, for_good: bool = False) -> None:
        """End the kernel, even in the middle of an execution. The next one starts another."""
        self._removed = for_good
        if self._kernel is not None:
            self._kernel.kill()

    def execute(
        self,
        code: str,
        env: dict[str, str],
        sandbox_env: dict[str, str],
        emit: Emit,
        left: Callable[[], bool],
    ) -> None:
        """Run code, and interrupt it if its client leaves, as at the SDK's timeout."""
        while not self._turn.acquire(timeout=_CHECK_CLIENT_S):
            if left():
                return
        try:
            if self._removed:
                raise ValueError(f"context {self.id} has been removed")
            if self._kernel is None or self._kernel.ended:
                self._kernel = Kernel(self._language, self._cwd, sandbox_env, preload=False)
                self._executions = 0
            self._run(self._kernel, code, env, sandbox_env, emit, left)
        finally:
            self._turn.release()

    def _run(
        self,
        kernel: Kernel,
        code: str,
        env: dict[str, str],
        sandbox_env: dict[str, str],
        emit: Emit,
        left: Callable[[], bool],
    ) -> None:
        # Only what has changed, or the code's own changes to its environment would be undone.
        news = dict(sandbox_env.items() - kernel.sandbox_env.items())
        if self._language == "bash":
            request = _bash_request(code, env, news)
        else:
            request = json.dumps({"code": code, "env": env, "sandbox_env": news}).encode()
        kernel.idle.wait()
        if left():
            return
        self._executions += 1
        emit(dump({"type": "number_of_executions", "execution_count": self._executions}))
        kernel.sandbox_env, kernel.emit = sandbox_env, emit
        kernel.submit(request)
        while not kernel.idle.wait(_INTERRUPT_AGAIN_S if kernel.emit is None else _CHECK_CLIENT_S):
            if left():
                kernel.emit = None
                kernel.signal(signal.SIGINT)
        kernel.emit = None
