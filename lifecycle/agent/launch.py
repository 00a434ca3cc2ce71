"""Starting a program as a user, in a session of its own."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import pwd
import signal

from .session import Refusal
from .users import defaults

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_TOO_LONG = "; Linux allows 128 KiB for a command or a variable, so write it to a file"
_IGNORED_BY_PYTHON = (int(signal.SIGPIPE), int(signal.SIGXFSZ), int(signal.SIGINT), int(signal.SIGQUIT))


def launch(
    argv: list[str], env: dict[str, str], cwd: str, user: pwd.struct_passwd, stdio: tuple[int, int, int] | str
) -> int:
    """Return the new pid. `stdio` is three descriptors, or a terminal's path.

    A fork would copy the agent's page tables and make it fault on each page again. posix_spawn does not,
    but cannot change user or directory, so the agent's one thread takes them on for the call.
    """
    env = {
        "PATH": _PATH,
        "HOME": user.pw_dir,
        "USER": user.pw_name,
        "LOGNAME": user.pw_name,
        "SHELL": user.pw_shell,
        "PWD": cwd,
        **defaults.env,
        **env,
    }
    actions: list[tuple[object, ...]]
    if isinstance(stdio, str):
        # A session leader that opens a terminal gains it as its controlling terminal.
        actions = [(os.POSIX_SPAWN_OPEN, 0, stdio, os.O_RDWR, 0)]
        actions += [(os.POSIX_SPAWN_DUP2, 0, 1), (os.POSIX_SPAWN_DUP2, 0, 2)]
    else:
        actions = [(os.POSIX_SPAWN_DUP2, fd, target) for target, fd in enumerate(stdio)]
    _log_in(user.pw_uid)
    switch = user.pw_uid != os.geteuid()
    try:
        if switch:
            os.initgroups(user.pw_name, user.pw_gid)
            os.setresgid(user.pw_gid, user.pw_gid, 0)
            os.setresuid(user.pw_uid, user.pw_uid, 0)  # exec overwrites the saved 0.
        try:
            os.chdir(cwd)
        except OSError as error:
            raise Refusal("invalid_argument", f"cannot work in {cwd}: {error.strerror}") from None
        program = _find(argv[0], env["PATH"])
        try:
            return os.posix_spawn(
                program, argv, env, file_actions=actions, setsid=True, setsigdef=_IGNORED_BY_PYTHON
            )
        except BlockingIOError:
            raise Refusal("resource_exhausted", f"{user.pw_name} has too many processes") from None
        except OSError as error:
            if error.errno == errno.ENOMEM:
                raise
            hint = _TOO_LONG if error.errno == errno.E2BIG else ""
            raise Refusal("invalid_argument", f"cannot run {program}: {error.strerror}{hint}") from None
    finally:
        if switch:
            os.setresuid(0, 0, 0)
            os.setresgid(0, 0, 0)
            os.setgroups([])
        os.chdir("/")


@functools.lru_cache(maxsize=1)
def _log_in(uid: int) -> None:
    """Children inherit this, as they do from sshd. Without it `getlogin` and `logname` fail."""
    if os.getpid() == 1:
        with contextlib.suppress(OSError), open("/proc/self/loginuid", "wb", 0) as file:
            file.write(b"%d" % uid)


def _find(program: str, search_path: str) -> str:
    if "/" in program:
        return program
    for folder in search_path.split(":"):
        candidate = os.path.join(folder, program)
        if os.path.isfile(candidate) and os.access(candidate, os.X_OK):
            return candidate
    raise Refusal("invalid_argument", f"cannot run {program}: not on PATH")
