"""A running VM's agent, as the service sees it."""

import asyncio
import contextlib
import dataclasses
import logging
import os
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable, Mapping, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from lifecycle.agent import frames
from lifecycle.agent.frames import Message
from lifecycle.machine.channel.connection import Connection
from lifecycle.machine.channel.errors import AgentTimeout, ChannelError, GuestError
from lifecycle.machine.channel.session import Session
from lifecycle.machine.channel.settings import GuestSettings
from lifecycle.machine.channel.stream import Stream, integer, parse

log = logging.getLogger(__name__)

ANSWER_TIMEOUT_S = 120.0
_FIRST_GREETING_S = 4.0
_RETRY_S = 0.01
_RETRY_AFTER_FAILURE_S = 1.0
_KEPT_OUTPUT_BYTES = 1 << 20
_SIZES = ("cpuCount", "memUsed", "memTotal", "memCache", "diskUsed", "diskTotal")


class Completed(NamedTuple):
    exit_code: int  # Minus the signal's number, if one ended the command.
    stdout: bytes
    stderr: bytes


@contextlib.asynccontextmanager
async def deadline(timeout_s: float, what: str) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(timeout_s):
            yield
    except TimeoutError:
        raise AgentTimeout(f"the sandbox's agent did not {what} within {timeout_s:g} s") from None


class Channel:
    """Lives as long as one VMM process. Whatever an earlier host left open in the guest is dropped."""

    def __init__(self, socket_path: str | os.PathLike[str], *, vsock: bool = False) -> None:
        self.requests = 0
        """How many requests users have begun. The service's own pings and samples do not count."""
        self._path = os.fspath(socket_path)
        self._vsock = vsock
        self._settings = GuestSettings()
        self._session = Session()
        self._connection: Connection | None = None
        self._ready = asyncio.Event()  # The session is configured, or has failed.
        self._keeper: asyncio.Task[None] | None = None
        self._clock_setter: asyncio.Task[None] | None = None

    @property
    def open_streams(self) -> int:
        return self._session.open_streams

    async def start(self, settings: GuestSettings, timeout_s: float = 60) -> None:
        """Reach the agent and apply the settings. The channel is closed if that fails."""
        self._settings = settings
        self._keeper = asyncio.create_task(self._keep())
        try:
            async with deadline(timeout_s, "answer"):
                await self._current()
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        self._session.fail(ChannelError("the connection to the sandbox ended: it was paused or stopped"))
        self._ready.set()
        tasks = [task for task in (self._keeper, self._clock_setter) if task is not None]
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks)

    def after_checkpoint(self) -> None:
        """Call once the VM runs again. Its clock stood still, and Firecracker has reset its vsock."""
        if self._vsock and self._connection is not None:
            self._connection.close()
        if self._clock_setter is not None:
            self._clock_setter.cancel()
        if self._keeper is not None and self._session.error is None:
            self._clock_setter = asyncio.create_task(self._set_clock())

    async def open(self, op: str, **request: object) -> Stream:
        """Begin a user's request."""
        stream = await (await self._current()).open({"op": op, **request})
        self.requests += 1
        return stream

    async def configure(self, settings: GuestSettings) -> None:
        self._settings = settings
        async with deadline(ANSWER_TIMEOUT_S, "take its settings"):
            await self._configure(await self._current())

    async def ping(self, timeout_s: float = 5) -> None:
        await self._call("ping", timeout_s)

    async def sync(self, timeout_s: float = 60) -> None:
        await self._call("sync", timeout_s)

    async def metrics(self, timeout_s: float = 30) -> dict[str, str | int | float]:
        """One sample, with the keys of E2B's Metric."""
        sample = parse(await self._call("metrics", timeout_s))
        busy = sample.get("cpuUsedPct")
        if not isinstance(busy, int | float) or not 0 <= busy <= 100:
            raise ChannelError("the agent's answer has no valid cpuUsedPct")
        now = datetime.now(UTC)
        return {
            "timestamp": now.isoformat().replace("+00:00", "Z"),
            "timestampUnix": int(now.timestamp()),
            "cpuUsedPct": float(busy),
            **{key: integer(sample, key, 0, 1 << 53) for key in _SIZES},
        }

    async def run(
        self,
        command: str | Sequence[str],
        *,
        user: str | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        timeout_s: float = 600,
        on_output: Callable[[bytes], object] | None = None,
    ) -> Completed:
        """Run shell text or an argument list to its end, keeping the last MiB of each output."""
        outputs = {frames.DATA: bytearray(), frames.STDERR: bytearray()}
        async with deadline(timeout_s, "finish a command"):
            with await self._start(command, user, env, cwd, timeout_s=timeout_s) as stream:
                await stream.note()
                try:
                    while (frame := await stream.receive()) and frame[0] != frames.NOTE:
                        outputs[frame[0]] += frame[1]
                        del outputs[frame[0]][:-_KEPT_OUTPUT_BYTES]
                        if on_output is not None:
                            on_output(frame[1])
                except GuestError as error:
                    if error.code == "deadline_exceeded":
                        raise TimeoutError from None
                    raise
                exit_code = integer(parse(frame[1]) if frame else {}, "exit", -255, 255)
                await stream.read_all(0)
        return Completed(exit_code, bytes(outputs[frames.DATA]), bytes(outputs[frames.STDERR]))

    async def spawn(
        self,
        command: str | Sequence[str],
        *,
        user: str | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
    ) -> int:
        """Start a command that is not listed among the user's, and whose output is dropped."""
        async with deadline(ANSWER_TIMEOUT_S, "start a command"):
            with await self._start(command, user, env, cwd, unlisted=True) as stream:
                return integer(await stream.note(), "pid", 1, 1 << 31)

    async def write_file(
        self,
        path: str,
        content: bytes | AsyncIterable[bytes],
        *,
        user: str | None = None,
        mode: int | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> str:
        """Return the file's absolute path."""

        async def send(data: bytes) -> bool:
            for start in range(0, len(data), frames.WINDOW_BYTES):
                async with deadline(ANSWER_TIMEOUT_S, "take a file's content"):
                    if not await stream.send(data[start : start + frames.WINDOW_BYTES]):
                        return False
            return True

        async with deadline(ANSWER_TIMEOUT_S, "take a request"):
            stream = await self.open("file.write", path=path, user=user, mode=mode, metadata=metadata)
        with stream:
            if isinstance(content, bytes):
                await send(content)
            else:
                async for data in content:
                    if not await send(data):
                        break
            stream.end()
            async with deadline(ANSWER_TIMEOUT_S, "finish writing a file"):
                written = parse(await stream.read_all(frames.CHUNK_BYTES)).get("path")
        if not isinstance(written, str) or len(written) > 4096:
            raise ChannelError("the agent's answer has no valid path")
        return written

    async def read_file(self, path: str, *, user: str | None = None, limit_bytes: int = 16 << 20) -> bytes:
        async with deadline(ANSWER_TIMEOUT_S, "send a file"):
            with await self.open("file.read", path=path, user=user) as stream:
                await stream.note()
                return await stream.read_all(limit_bytes)

    async def warm(self, rounds: int = 10) -> None:
        """Take the common paths once, so that a template holds their pages and its sandboxes share them."""
        # Python rewrites a function's code in place once it has run a few times.
        for _ in range(rounds):
            await self.configure(self._settings)
            with contextlib.suppress(GuestError):  # A root file system may have no bash.
                await self.run(["/bin/bash", "-l", "-c", "echo"])
        with contextlib.suppress(GuestError):
            await self.run(["/bin/bash", "-l", "-c", "ls / | cat"])
        await self.metrics()

    async def _start(
        self,
        command: str | Sequence[str],
        user: str | None,
        env: Mapping[str, str] | None,
        cwd: str | None,
        **options: object,
    ) -> Stream:
        argv = ["/bin/sh", "-c", command] if isinstance(command, str) else list(command)
        return await self.open("process.start", argv=argv, user=user, env=dict(env or {}), cwd=cwd, **options)

    async def _call(self, op: str, timeout_s: float, **request: object) -> bytes:
        async with deadline(timeout_s, "answer"):
            session = await self._current()
            with await session.open({"op": op, **request}, limited=False) as stream:
                return await stream.read_all(frames.CHUNK_BYTES)

    async def _current(self) -> Session:
        if self._keeper is None:
            raise ChannelError("the channel to the sandbox's agent has not been started")
        await self._ready.wait()
        if self._session.error is not None:
            raise self._session.error
        return self._session

    async def _set_clock(self) -> None:
        # A time that waited for a reconnection would be late, so first see the agent answer.
        with contextlib.suppress(ChannelError):
            if self._vsock:
                await self.ping(ANSWER_TIMEOUT_S)
            await self._call("clock", ANSWER_TIMEOUT_S, time_ns=time.time_ns())

    async def _configure(self, session: Session) -> None:
        settings = self._settings
        request: Message = {
            **vars(settings),
            "op": "configure",
            "env": {"LANG": "C.UTF-8", **settings.env},
            "network": settings.network and dataclasses.asdict(settings.network),
            "time_ns": time.time_ns(),
            "entropy": os.urandom(64).hex(),
        }
        with await session.open(request, limited=False) as stream:
            warnings = parse(await stream.read_all(frames.CHUNK_BYTES)).get("warnings")
        if warnings:
            log.warning("the agent at %s warns: %.500r", self._path, warnings)

    async def _keep(self) -> None:
        """Keep a session going. One that the agent has spoilt is replaced, at a slow pace."""
        while True:
            await self._carry(self._session)
            self._ready.set()
            log.warning("the session at %s ended: %.500r", self._path, str(self._session.error))
            await asyncio.sleep(_RETRY_AFTER_FAILURE_S)
            self._ready.clear()
            self._session = Session()

    async def _carry(self, session: Session) -> None:
        """Connect, and connect again, until the session fails."""
        greeting_s, retry_s = _FIRST_GREETING_S, _RETRY_S
        setup: asyncio.Task[None] | None = None
        try:
            while session.error is None:
                connection = self._connection = Connection(session, vsock=self._vsock)
                began = time.monotonic()
                try:
                    async with asyncio.timeout(greeting_s):
                        await connection.open(self._path)
                        await connection.settled.wait()
                    if session.welcomed:
                        setup = setup or asyncio.create_task(self._set_up(session))
                        greeting_s = _FIRST_GREETING_S
                    await connection.ended.wait()
                except TimeoutError:
                    greeting_s *= 2  # A busy guest must get time to answer at least one greeting.
                except OSError:
                    pass  # The VMM is not listening yet, or no longer.
                finally:
                    connection.close()
                if time.monotonic() - began > _RETRY_AFTER_FAILURE_S:
                    retry_s = _RETRY_S
                elif session.error is None:
                    await asyncio.sleep(retry_s)
                    retry_s = min(retry_s * 1.2, 0.25)
        finally:
            if setup is not None:
                setup.cancel()

    async def _set_up(self, session: Session) -> None:
        try:
            await self._configure(session)
        except ChannelError as error:
            session.fail(ChannelError(f"the sandbox's agent could not be set up: {error}"))
            if self._connection is not None:
                self._connection.close()
        self._ready.set()
