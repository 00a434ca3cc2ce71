"""Commands and terminals. A process outlives the request that started it, and the host too."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import struct
import termios

from . import frames, jobs, loop, users
from .frames import Message
from .launch import launch
from .session import Refusal, Stream

# A command's children may hold its output open for ever. After it exits they get this long to finish.
_LINGER_S = 1.0
_MAX_PIPE_BYTES = 1 << 20
_SET_PIPE_SIZE = 1031

_running: dict[int, Process] = {}


class Process:
    def __init__(self, request: Message) -> None:
        self.request = request
        self.followers: list[Stream] = []
        self.changed = loop.Change()
        self.status: int | None = None
        self.timed_out = False
        self._feeding = False
        self.terminal = request.get("pty") is not None
        self.pid, input_fd, output_fds = _start(request)
        self.input = None if input_fd is None else loop.Descriptor(input_fd)
        self._outputs = [loop.Descriptor(fd) for fd in output_fds]
        self.undrained = set(self._outputs)
        self._overdue = False
        self._timer = loop.Timer(request["timeout_s"], self._expire) if request.get("timeout_s") else None
        for index, output in enumerate(self._outputs):
            loop.Task(self._pump(output, frames.STDERR if index else frames.DATA))

    def signal(self, number: int) -> None:
        jobs.signal_job(self.pid, number)

    async def feed(self, target: loop.Descriptor, data: bytes, rest: Stream | None = None) -> None:
        """Write one input whole. Two that wait for room would otherwise be shuffled together."""
        while self._feeding:
            await self.changed
        self._feeding = True
        try:
            while data:
                await target.write(data)
                data = await rest.receive() if rest else b""
        except BrokenPipeError:
            cause = "has ended" if self.status is not None else "has its stdin closed"
            raise Refusal("failed_precondition", f"process {self.pid} {cause}, with input unread") from None
        finally:
            self._feeding = False
            self.changed.wake()

    def exited(self, status: int) -> None:
        self.status = status
        if self._timer is not None:
            self._timer.cancel()
        if self.input is not None:
            self.input.close()
        if self.undrained:
            self._timer = loop.Timer(_LINGER_S, self._stop_lingering)
        self.changed.wake()

    def _expire(self) -> None:
        self.timed_out = True
        self.signal(signal.SIGKILL)

    def _stop_lingering(self) -> None:
        self._overdue = True
        for output in self._outputs:
            output.changed.wake()

    def _drained(self, output: loop.Descriptor) -> None:
        self.undrained.discard(output)
        if self.status is not None and not self.undrained and self._timer is not None:
            self._timer.cancel()
        self.changed.wake()

    async def _pump(self, output: loop.Descriptor, kind: int) -> None:
        """Read to the very end, followed or not, so that no daemon blocks or gets SIGPIPE."""
        late_bytes = reads = 0
        busy = enlarged = False
        try:
            while (data := output.read_now(frames.CHUNK_BYTES)) != b"":
                if self._overdue:
                    late_bytes += len(data or b"")
                    if data is None or late_bytes > _MAX_PIPE_BYTES:
                        self._drained(output)
                if data is None:
                    await (output.gather() if busy else output.changed)
                    busy = False
                    continue
                reads += 1
                busy = reads > 1
                if len(data) == frames.CHUNK_BYTES and not enlarged:
                    enlarged = True  # Or a fast writer would stand still while its output gathers.
                    with contextlib.suppress(OSError):
                        fcntl.fcntl(output.fd, _SET_PIPE_SIZE, _MAX_PIPE_BYTES)
                for stream in self.followers[:]:
                    await stream.send(data, kind)
                await loop.turn
        finally:
            output.close()
            self._drained(output)


def _start(request: Message) -> tuple[int, int | None, list[int]]:
    """Return the pid, and our ends of its input and outputs."""
    user = users.account(request)
    cwd = users.resolve(request.get("cwd"), user)
    if not request.get("cwd") and not os.path.isdir(cwd):
        cwd = "/"  # System accounts have no home.
    ours: list[int] = []
    theirs: list[int] = []
    stdio: tuple[int, int, int] | str
    try:
        if request.get("pty") is not None:
            master, slave = os.openpty()
            ours.append(master)
            theirs.append(slave)
            ours.append(os.dup(master))
            _set_size(master, request["pty"])
            stdio = os.ttyname(slave)
        else:
            for target in (1, 2, 0) if request.get("stdin") else (1, 2):
                reader, writer = os.pipe()
                ours.append(reader if target else writer)
                theirs.append(writer if target else reader)
        for fd in theirs:
            os.fchown(fd, user.pw_uid, -1)  # Or the user could not open /dev/stdout.
        if request.get("pty") is None:
            if len(theirs) == 2:
                theirs.append(os.open(os.devnull, os.O_RDONLY))
            stdio = theirs[2], theirs[0], theirs[1]
        pid = launch(request["argv"], request.get("env") or {}, cwd, user, stdio)
    except BaseException:
        for fd in ours:
            os.close(fd)
        raise
    finally:
        for fd in theirs:
            os.close(fd)
    return pid, ours.pop() if isinstance(stdio, str) or request.get("stdin") else None, ours


def _set_size(terminal_fd: int, size: Message) -> None:
    fcntl.ioctl(terminal_fd, termios.TIOCSWINSZ, struct.pack("4H", size["rows"], size["cols"], 0, 0))


async def reap() -> None:
    """Collect every child that exits, the orphans that PID 1 inherits included."""
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    signals = loop.Descriptor(reader)
    while True:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            pid = 0
        if not pid:
            await signals.read(256)
        elif pid in _running:
            _running.pop(pid).exited(status)
        else:
            await loop.turn


def _select(request: Message) -> Process:
    if "tag" in request:
        for process in _running.values():
            if process.request.get("tag") == request["tag"]:
                return process
    elif request["pid"] in _running:
        return _running[request["pid"]]
    raise Refusal("not_found", f"process {request.get('tag', request.get('pid'))} not found")


async def _follow(stream: Stream, process: Process) -> None:
    process.followers.append(stream)
    try:
        await stream.note({"pid": process.pid, "pty": process.terminal})
        while process.status is None or process.undrained:
            await process.changed
    finally:
        process.followers.remove(stream)
    if process.timed_out:
        raise Refusal("deadline_exceeded", f"killed after its timeout of {process.request['timeout_s']:g} s")
    code = os.waitstatus_to_exitcode(process.status)
    await stream.note({"exit": code, "oom": code == -signal.SIGKILL and _killed_for_memory(process.pid)})


def _killed_for_memory(pid: int) -> bool:
    """Only the kernel's log tells its own SIGKILL from anyone else's."""
    with contextlib.suppress(OSError), open(os.open("/dev/kmsg", os.O_NONBLOCK), "rb", 0) as log:
        while record := log.read(8192):
            if b"ut of memory: Killed process %d " % pid in record:
                return True
    return False


def start_unlisted(argv: list[str]) -> Process:
    process = Process({"argv": argv, "unlisted": True})
    _running[process.pid] = process
    return process


async def start(stream: Stream, request: Message) -> None:
    process = Process(request)
    _running[process.pid] = process
    await _follow(stream, process)


async def attach(stream: Stream, request: Message) -> None:
    await _follow(stream, _select(request))


async def list_running(stream: Stream, request: Message) -> Message:
    return {
        "processes": [
            {
                "pid": pid,
                "tag": process.request.get("tag"),
                "config": {
                    "cmd": process.request["argv"][0],
                    "args": process.request["argv"][1:],
                    "envs": process.request.get("env") or {},
                    "cwd": process.request.get("cwd"),
                },
            }
            for pid, process in _running.items()
            if not process.request.get("unlisted")
        ]
    }


async def feed(stream: Stream, request: Message) -> Message:
    process = _select(request)
    if request["pty"] is not None and request["pty"] != process.terminal:
        kind = "a terminal: send pty input" if process.terminal else "no terminal: send stdin"
        raise Refusal("invalid_argument", f"process {process.pid} has {kind}")
    target = process.input
    if target is None:
        raise Refusal("failed_precondition", f"stdin of process {process.pid} is closed or was not asked for")
    if request["pty"] is None:  # The host has yet to see which kind of input its client sends.
        await stream.note({"pty": process.terminal})
        while data := await stream.receive():
            await process.feed(target, data)
    else:
        await process.feed(target, await stream.receive(), stream)
    return {}


async def close_stdin(stream: Stream, request: Message) -> Message:
    process = _select(request)
    if process.terminal:
        raise Refusal("invalid_argument", "a terminal has no stdin to close; send it Ctrl-D")
    if process.input is not None:
        process.input.close()
        process.input = None
    return {}


async def send_signal(stream: Stream, request: Message) -> Message:
    _select(request).signal(request["signal"])
    return {}


async def resize(stream: Stream, request: Message) -> Message:
    process = _select(request)
    if not process.terminal or process.input is None:
        raise Refusal("invalid_argument", f"process {process.pid} has no terminal")
    _set_size(process.input.fd, request["pty"])
    return {}
