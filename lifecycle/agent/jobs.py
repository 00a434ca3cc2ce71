"""Signalling all that a command has started.

A command leads a session. Its process group is not enough, because `timeout` and shells with job control
put their children in other groups.
"""

from __future__ import annotations

import contextlib
import os
import signal

_KILL_ROUNDS = 8


def signal_session(leader: int, number: int) -> None:
    """Reach the leader's session only, and so spare a child that has made a session of its own."""
    _signal_groups({leader} | {group for _, group, session in _table().values() if session == leader}, number)


def signal_job(leader: int, number: int) -> None:
    """Reach the session and its descendants. A daemon that has left both, such as tmux, lives on."""
    sessions, reached = {leader}, set[int]()
    # A process may make a new group between the listing and the signal.
    for _ in range(_KILL_ROUNDS if number == signal.SIGKILL else 1):
        table = _table()
        while offspring := {
            session
            for parent, _, session in table.values()
            if session not in sessions and parent in table and table[parent][2] in sessions
        }:
            sessions |= offspring
        groups = {leader} | {group for _, group, session in table.values() if session in sessions}
        if groups <= reached:
            return
        _signal_groups(groups - reached, number)
        reached |= groups


def _signal_groups(groups: set[int], number: int) -> None:
    for group in groups:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group, number)


def _table() -> dict[int, tuple[int, int, int]]:
    """The parent, group and session of each process."""
    table = {}
    with contextlib.suppress(FileNotFoundError):  # With /proc unmounted, the leader's group is still reached.
        for name in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError, ValueError), open(f"/proc/{name}/stat", "rb", 0) as file:
                parent, group, session = file.read(512).rpartition(b")")[2].split()[1:4]
                table[int(name)] = int(parent), int(group), int(session)
    return table
