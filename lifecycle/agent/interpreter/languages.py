"""How the kernel of each language is started, and how it is handed a cell."""

from __future__ import annotations

import json
import os
import re
import shlex
import sys

NAMES = {"python": "python", "bash": "bash", "javascript": "javascript", "js": "javascript"}
"""What a client may call each language."""

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_PROFILES = ("/etc/profile", "/etc/profile.d", "~/.bash_profile", "~/.bash_login", "~/.profile")
_READ_AT_START = re.compile(
    r"PYTHON(?!UNBUFFERED|DONTWRITEBYTECODE).*|(LD|LC|MPL|XDG).*|.*_NUM_THREADS|LANG|PATH|HOME|TZ|TMPDIR"
)


def command(language: str, fds: list[str], *, preload: bool) -> list[str]:
    """Each kernel starts in a login shell, as commands do, and so has the same environment."""
    if language == "bash":
        with open(os.path.join(_FOLDER, "kernel.sh")) as script:
            return ["/bin/bash", "-l", "-c", script.read(), "bash", *fds]
    if language == "javascript":
        program = ["node", os.path.join(_FOLDER, "kernel.js"), *fds]
    else:
        program = [sys.executable, os.path.join(_FOLDER, "__main__.py"), "--kernel", *fds]
    return ["/bin/bash", "-l", "-c", 'exec "$@"', "bash", *program, *(["preload"] if preload else [])]


def start_conditions(sandbox_env: dict[str, str]) -> object:
    """What shapes a kernel only as it starts. One started in the template serves only if these still hold."""
    changed = []
    for path in map(os.path.expanduser, _PROFILES):
        try:
            changed.append(os.stat(path).st_mtime_ns)
        except OSError:
            changed.append(0)
    env = {**os.environ, **sandbox_env}
    return changed, {name: env[name] for name in env if _READ_AT_START.fullmatch(name)}


def request(language: str, code: str, env: dict[str, str], sandbox_env: dict[str, str]) -> bytes:
    """`env` holds for this cell alone, and `sandbox_env` from now on."""
    if language != "bash":
        return json.dumps({"code": code, "env": env, "sandbox_env": sandbox_env}).encode()
    if "\0" in code:
        raise ValueError("bash code cannot hold a NUL character")
    if bad := [name for name in env if not _is_shell_name(name)]:
        raise ValueError(f"env_vars: bash has no variables like {bad[0]!r}")
    exports = [
        f"export {name}={shlex.quote(value)};" for name, value in sandbox_env.items() if _is_shell_name(name)
    ]
    passing = [f"{name}={shlex.quote(value)}" for name, value in env.items()]
    # Sourced, so that an interrupt can return from the middle of a loop.
    return os.fsencode(" ".join([*exports, *passing, f'. /dev/fd/63 63<<<"$__prelude"{shlex.quote(code)}']))


def _is_shell_name(name: str) -> bool:
    return re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) is not None
