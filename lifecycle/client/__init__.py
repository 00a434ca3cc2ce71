"""A small client for what the E2B SDK lacks: checkpoints, history, rollback and forks of the past.

with Client("http://127.0.0.1:8990", key) as client:
    client.checkpoint(sandbox.sandbox_id, "before")
    client.rollback(sandbox.sandbox_id, "before")
"""

import base64
import contextlib
import json
import os
import struct
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import httpx

from lifecycle.client.audit import AuditCalls
from lifecycle.client.checkpoints import Checkpoint, checkpoint_of
from lifecycle.client.commands import Commands, Executed, Execution
from lifecycle.client.comparing import (
    Bisected,
    BisectStep,
    Comparing,
    Diff,
    FileChange,
    FileVersion,
    ProcessChange,
)
from lifecycle.client.exports import ExportCalls, Imported
from lifecycle.client.files import Copied, FileEntry, Files, Listing, SandboxPath
from lifecycle.client.history import HistoryMethods, HistoryPage, RolledBack
from lifecycle.client.teams import TeamCalls
from lifecycle.client.transport import DEFAULT_URL as DEFAULT_URL
from lifecycle.client.transport import ApiError, sandbox_path
from lifecycle.client.transport import segment as segment

__all__ = [
    "Access",
    "ApiError",
    "BisectStep",
    "Bisected",
    "Checkpoint",
    "Client",
    "Copied",
    "Diff",
    "Executed",
    "Execution",
    "FileChange",
    "FileEntry",
    "FileVersion",
    "HistoryPage",
    "Imported",
    "Listing",
    "ProcessChange",
    "RolledBack",
    "SandboxPath",
]

_FRAME = struct.Struct(">BI")
_LAST_FRAME = 2
_INPUT_BYTES = 1 << 20


@dataclass(frozen=True)
class Access:
    """A running sandbox. `e2b.Sandbox.connect(access.id)` gives the SDK's handle on it."""

    id: str
    token: str = field(repr=False)
    recovered_from: str | None
    """The checkpoint that it last fell back to, if its node or its VM has ever died."""


def _access(shown: Mapping[str, Any]) -> Access:
    return Access(shown["sandboxID"], shown["envdAccessToken"], shown["recoveredFrom"])


class Client(AuditCalls, ExportCalls, Comparing, Commands, Files, HistoryMethods, TeamCalls):
    def checkpoint(
        self, sandbox_id: str, label: str | None = None, *, retention_s: int | None = None, wait: bool = True
    ) -> Checkpoint:
        """With `wait=False` it returns before the checkpoint is durable; `history` tells when it is."""
        body = {"label": label, "retentionSeconds": retention_s, "wait": wait}
        return checkpoint_of(self.request("POST", sandbox_path(sandbox_id, "/checkpoints"), body))

    def history(self, sandbox_id: str) -> list[Checkpoint]:
        """Newest first."""
        return [
            checkpoint_of(shown) for shown in self.request("GET", sandbox_path(sandbox_id, "/checkpoints"))
        ]

    def delete_checkpoint(self, sandbox_id: str, checkpoint: str) -> None:
        self.request("DELETE", sandbox_path(sandbox_id, f"/checkpoints/{segment(checkpoint)}"))

    def rollback(self, sandbox_id: str, checkpoint: str) -> RolledBack:
        """`checkpoint` is a label, an id or its start, `head` or a time, each with or without `~N`."""
        return self._move(sandbox_id, "/rollback", {"checkpoint": checkpoint})

    def fork(
        self, sandbox_id: str, count: int = 1, *, checkpoint: str | None = None, timeout_s: int = 300
    ) -> list[Access | ApiError]:
        """Each child starts or fails by itself."""
        body = {"count": count, "checkpoint": checkpoint, "timeout": timeout_s}
        return [
            _access(child["sandbox"])
            if "sandbox" in child
            else ApiError(child["error"]["code"], child["error"]["message"])
            for child in self.request("POST", sandbox_path(sandbox_id, "/fork"), body)
        ]

    def create(
        self,
        template: str = "base",
        *,
        timeout_s: int = 300,
        metadata: Mapping[str, str] | None = None,
        env: Mapping[str, str] | None = None,
        checkpoint_commands: bool = False,
    ) -> Access:
        """With `checkpoint_commands`, each command is followed by a checkpoint."""
        if checkpoint_commands:
            metadata = {**(metadata or {}), "snapbox.checkpointCommands": "true"}
        body = {"templateID": template, "timeout": timeout_s}
        body |= {name: dict(pairs) for name, pairs in (("metadata", metadata), ("envVars", env)) if pairs}
        return _access(self.request("POST", "/v2/sandboxes", body))

    def connect(self, sandbox_id: str, *, timeout_s: int = 300, memory: bool = True) -> Access:
        """Resumes it if it is paused; with `memory=False`, by booting its disk."""
        body = {"timeout": timeout_s, "memory": memory}
        return _access(self.request("POST", "/v2" + sandbox_path(sandbox_id, "/connect"), body))

    def pause(self, sandbox_id: str) -> None:
        self.request("POST", sandbox_path(sandbox_id, "/pause"), {})

    def kill(self, sandbox_id: str, *, purge: bool = False) -> None:
        """`purge` also deletes the checkpoints that would outlive it, or that have."""
        self.request("DELETE", sandbox_path(sandbox_id), params={"purge": True} if purge else None)

    def sandboxes(self, params: Mapping[str, str] | None = None) -> list[dict[str, Any]]:
        """Every page of E2B's list, as its JSON."""
        return self.pages("/v2/sandboxes", params)

    def pages(self, path: str, params: Mapping[str, str] | None = None) -> list[dict[str, Any]]:
        """The items of every page of a list."""
        found: list[dict[str, Any]] = []
        params = dict(params or {})
        while True:
            with self.stream("GET", path, params=params) as reply:
                found += self._parse(reply)
            if "X-Next-Token" not in reply.headers:
                return found
            params["nextToken"] = reply.headers["X-Next-Token"]

    def execute(
        self,
        sandbox: Access,
        argv: list[str],
        on_output: Callable[[str, bytes], object],
        *,
        user: str | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        stdin: Iterable[bytes] | None = None,
    ) -> int:
        """Run a program, passing on its "stdout" and "stderr" as they come. Returns its exit code.

        `stdin` is read on another thread. If it cannot be passed on whole, the program is killed.
        """
        process = {"cmd": argv[0], "args": argv[1:], "envs": dict(env or {}), **({"cwd": cwd} if cwd else {})}
        message = json.dumps({"process": process, "stdin": stdin is not None}).encode()
        headers = {
            "Content-Type": "application/connect+json",
            "E2b-Sandbox-Id": sandbox.id,
            "X-Access-Token": sandbox.token,
        }
        if user is not None:
            headers["Authorization"] = "Basic " + base64.b64encode(os.fsencode(f"{user}:")).decode()
        body = _FRAME.pack(0, len(message)) + message
        failures: list[Exception] = []
        with self.stream(
            "POST", "/process.Process/Start", content=body, headers=headers, timeout=None
        ) as reply:
            for flags, frame in _frames(reply):
                if flags & _LAST_FRAME and "error" in frame:
                    raise ApiError(502, frame["error"]["message"])
                event = frame.get("event", {})
                if "start" in event and stdin is not None:
                    feeding = (sandbox, event["start"]["pid"], stdin, failures)
                    threading.Thread(target=self._feed, args=feeding, daemon=True).start()
                for name, data in event.get("data", {}).items():
                    on_output(name, base64.b64decode(data))
                if "end" in event and failures:
                    raise ApiError(0, f"the command did not get all of its input: {failures[0]}")
                if "end" in event:
                    return int(event["end"].get("exitCode", 0))
        raise ApiError(502, "the command's output ended before the command did")

    def _feed(self, sandbox: Access, pid: int, stdin: Iterable[bytes], failures: list[Exception]) -> None:
        def call(verb: str, **fields: object) -> bool:
            """False if the process has ended, or has closed its input."""
            headers = {"E2b-Sandbox-Id": sandbox.id, "X-Access-Token": sandbox.token}
            message = {"process": {"pid": pid}, **fields}
            reply = self._http.post(f"/process.Process/{verb}", json=message, headers=headers, timeout=None)
            if not reply.is_success and reply.json().get("code") not in ("not_found", "failed_precondition"):
                raise ApiError(reply.status_code, reply.json()["message"])
            return reply.is_success

        try:
            for chunk in stdin:
                for start in range(0, len(chunk), _INPUT_BYTES):
                    data = base64.b64encode(chunk[start : start + _INPUT_BYTES]).decode()
                    if not call("SendInput", input={"stdin": data}):
                        return
            call("CloseStdin")
        except Exception as error:
            failures.append(error)
            with contextlib.suppress(Exception):
                call("SendSignal", signal="SIGNAL_SIGKILL")

    def run(self, sandbox: Access, command: str) -> str:
        """The output of a shell command that must succeed."""
        output = {"stdout": bytearray(), "stderr": bytearray()}
        code = self.execute(
            sandbox, ["/bin/bash", "-l", "-c", command], lambda n, data: output[n].extend(data)
        )
        if code:
            raise ApiError(0, f"{command!r} exited with {code}: {output['stderr'].decode(errors='replace')}")
        return output["stdout"].decode(errors="replace")


def _frames(reply: httpx.Response) -> Iterator[tuple[int, dict[str, Any]]]:
    waiting = bytearray()
    for chunk in reply.iter_bytes():
        waiting += chunk
        while len(waiting) >= _FRAME.size:
            flags, length = _FRAME.unpack_from(waiting)
            if len(waiting) < _FRAME.size + length:
                break
            yield flags, json.loads(waiting[_FRAME.size : _FRAME.size + length])
            del waiting[: _FRAME.size + length]
