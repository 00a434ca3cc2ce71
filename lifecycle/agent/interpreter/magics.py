"""The notebook syntax that people and models write without thinking: !command, %pip, %cd and a few more."""

from __future__ import annotations

import ast
import os
import re
import shlex
import subprocess
import sys

RUNNER = "__notebook_magic__"

_MAGIC = re.compile(r"(\s*)(!|%+\w+)\s*(.*)")


def parse(code: str, name: str) -> ast.Module:
    """Only a line that Python rejects is read as a magic, so that strings and operators are left alone."""
    first, _, rest = code.lstrip().partition("\n")
    if first.strip() in ("%%bash", "%%sh"):
        return ast.parse(f"{RUNNER}('!', {rest!r})", name)
    lines = re.split(r"\r\n?|\n", code)
    while True:
        try:
            return ast.parse("\n".join(lines), name)
        except SyntaxError as error:
            index = (error.lineno or 0) - 1
            match = _MAGIC.fullmatch(lines[index]) if 0 <= index < len(lines) else None
            if match is None:
                raise
            lines[index] = f"{match[1]}{RUNNER}({match[2]!r}, {match[3]!r})"


def run(magic: str, argument: str) -> None:
    if magic in ("!", "%pip"):
        prefix = f"{shlex.quote(sys.executable)} -m pip " if magic == "%pip" else ""
        sys.stdout.flush()
        subprocess.run(["bash", "-c", prefix + argument], check=False)
    elif magic == "%cd":
        os.chdir(os.path.expanduser(argument.strip().strip("\"'") or "~"))
    elif magic == "%env" and "=" in argument:
        name, _, value = argument.partition("=")
        os.environ[name.strip()] = value.strip()
    elif (magic, argument.strip()) != ("%matplotlib", "inline"):
        raise NotImplementedError(f"{magic} is not supported; use !, %pip, %cd, %env NAME=VALUE or %%bash")
