"""The state of the whole guest: its clock, entropy and settings, and the agent's own safety."""

from __future__ import annotations

import contextlib
import fcntl
import os
import resource
import struct
import time
from collections.abc import Callable
from typing import Any

from . import frames, libc, network, trust
from .frames import Message
from .metrics import memory_bytes
from .session import Stream
from .users import defaults

_ADD_ENTROPY, _RESEED = 0x40085203, 0x5207
_LOCK_PAGES_IN_USE = 1 | 4  # MCL_CURRENT | MCL_ONFAULT


def prepare_guest() -> None:
    """Keep the agent answering through a fork bomb or a shortage of memory."""
    os.umask(0o022)
    network.bring_up("lo")
    # Users' programs can be starved of processes before the kernel is of memory. Root has no limit.
    processes = max(256, memory_bytes()["MemTotal"] >> 20)
    hard = resource.getrlimit(resource.RLIMIT_NPROC)[1]
    resource.setrlimit(resource.RLIMIT_NPROC, (min(processes, hard) if hard > 0 else processes, hard))
    resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 524288))
    os.sched_setscheduler(0, os.SCHED_OTHER | os.SCHED_RESET_ON_FORK, os.sched_param(0))
    os.setpriority(os.PRIO_PROCESS, 0, -20)
    # With autogroups a command shares the processor with a bomb as a whole, not with each of its processes.
    for path, value in (
        ("/proc/sys/kernel/sched_autogroup_enabled", "1"),
        ("/proc/self/comm", "snapbox-agent"),
    ):
        with contextlib.suppress(OSError), open(path, "w") as file:
            file.write(value)
    with contextlib.suppress(OSError):
        libc.call("mlockall", _LOCK_PAGES_IN_USE)


def _reseed(random_fd: int, entropy: bytes) -> None:
    """Every sandbox made from one snapshot would otherwise draw the same random numbers."""
    fcntl.ioctl(random_fd, _ADD_ENTROPY, struct.pack("ii", 8 * len(entropy), len(entropy)) + entropy)
    fcntl.ioctl(random_fd, _RESEED)


class System:
    """Outside a guest, where tests run the agent, it changes nothing but the defaults of commands."""

    def __init__(self, *, guest: bool) -> None:
        self._guest = guest
        self._applied: dict[str, object] = {}
        self._trusting = False
        # Held open, so that a sandbox whose user has emptied /dev still resumes.
        self._random_fd = os.open("/dev/urandom", os.O_RDONLY)

    async def advance_clock(self, stream: Stream, request: Message) -> None:
        """After a short freeze, the request's own delay could otherwise step running programs back."""
        if self._guest and request["time_ns"] > time.time_ns():
            time.clock_settime_ns(time.CLOCK_REALTIME, request["time_ns"])

    async def sync(self, stream: Stream, request: Message) -> None:
        if self._guest:
            os.sync()

    async def configure(self, stream: Stream, request: Message) -> Message:
        """A full or damaged disk yields warnings: the sandbox must still resume, to be mended."""
        defaults.user, defaults.workdir = request["user"], request["workdir"]
        self._trusting |= bool(request["ca_pem"])
        defaults.env = {**trust.ENVIRONMENT, **request["env"]} if self._trusting else request["env"]
        warnings: list[str] = []
        if not self._guest:
            return {"warnings": warnings}
        time.clock_settime_ns(time.CLOCK_REALTIME, request["time_ns"])
        _reseed(self._random_fd, bytes.fromhex(request["entropy"]))
        steps: tuple[tuple[str, Any, Callable[[Any], None]], ...] = (
            ("environment", defaults.env, _publish_environment),
            ("host name", request["hostname"], network.name_host),
            ("network", request["network"], network.configure),
            ("certificate", request["ca_pem"], trust.install),
        )
        self._applied.pop("certificate", None)  # It checks for itself, since users rebuild the bundle.
        for name, value, apply in steps:
            if value is not None and value != self._applied.get(name):
                try:
                    apply(value)
                    self._applied[name] = value
                except OSError as error:
                    warnings.append(f"cannot set the {name}: {error}")
        return {"warnings": warnings}


def _publish_environment(env: dict[str, str]) -> None:
    network.replace_file(frames.ENVIRONMENT_FILE, frames.dump(env))
