"""What a template is made from."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from lifecycle.agent.frames import SERVERS_FOLDER
from lifecycle.images.debian import BASE_PACKAGES, SUITE
from lifecycle.images.initrd import GUEST_AGENT, agent_digest
from snapstore.errors import InvalidInput

MAX_TEXT_BYTES = 100_000
"""For each command, and for the environment as a whole. Linux refuses an argument above 128 KiB."""
PROFILE = """\
# Every command runs in a login shell, so this file starts no program and leaves PATH as it was given.
if [ "${PS1-}" ] && [ "${BASH-}" ] && [ "$BASH" != /bin/sh ] && [ -f /etc/bash.bashrc ]; then
  . /etc/bash.bashrc
fi
for script in /etc/profile.d/*.sh; do
  if [ -r "$script" ]; then . "$script"; fi
done
unset script
"""
"""Takes the place of Debian's /etc/profile."""
POWER_COMMAND = '#!/bin/sh\nexec /run/snapbox/busybox {} -f "$@"\n'
"""`reboot` and its kin. There is no init system to ask, so they sync and then tell the kernel."""
KERNEL_OPTIONS = "init_on_free=1"
_INTERPRETER = f"python3 {GUEST_AGENT}/interpreter/__main__.py"
_RANGES = {
    "cpus": ("the number of processors", 1, 32),
    "memory_mib": ("memory in MiB", 128, 256 << 10),
    "disk_mib": ("the disk in MiB", 64, 1 << 20),
}


class TemplateError(Exception):
    """A build failed inside its guest. The message says how."""


@dataclass(frozen=True)
class Recipe:
    packages: Sequence[str] = ()
    """Debian packages, on top of those in `base`."""
    tarball: str | os.PathLike[str] | None = None
    kernel: str | os.PathLike[str] | None = None
    cpus: int = 1
    memory_mib: int = 1024
    disk_mib: int = 4096
    env: Mapping[str, str] = field(default_factory=dict)
    setup: Sequence[str] = ()
    """Shell commands, run one by one as root."""
    start: str | None = None
    """Left running as `user`, so that every sandbox begins with it."""
    ready: str | None = None
    """Repeated as `user` until it succeeds, before the snapshot is taken."""
    bare_packages: Sequence[str] = ()
    """Debian packages that are only unpacked, without what they depend on."""
    rehearsal: str | None = None
    """Bash code for a throwaway sandbox. The pages that it touches are fetched first on a cold node."""

    def check(self) -> None:
        for name, (words, least, most) in _RANGES.items():
            if not least <= getattr(self, name) <= most:
                raise InvalidInput(f"{words} must be from {least} to {most}, not {getattr(self, name)}")
        if self.tarball is not None and (self.packages or self.bare_packages):
            raise InvalidInput("give packages or a tarball, not both: set-up commands can add to a tarball")
        for name in self.env:
            if not name or "=" in name:
                raise InvalidInput(f"{name!r} is not the name of an environment variable")
        texts = [("the environment", "".join(f"{name}={value} " for name, value in self.env.items()))]
        texts += [("a command", command or "") for command in (*self.setup, self.start, self.ready)]
        for what, text in texts:
            if "\0" in text:
                raise InvalidInput(f"{what} holds a NUL character")
            if len(text.encode(errors="replace")) > MAX_TEXT_BYTES:
                raise InvalidInput(f"{what} is longer than {MAX_TEXT_BYTES} bytes")


BUILT_IN = {
    "base": Recipe(),
    "code-interpreter-v1": Recipe(
        packages=(
            "fonts-dejavu-core",
            "libfreetype6",
            "libqhull-r8.0",
            "nodejs",
            "python-matplotlib-data",
            "python3-backcall",
            "python3-cycler",
            "python3-dateutil",
            "python3-decorator",
            "python3-jupyter-client",
            "python3-kiwisolver",
            "python3-matplotlib-inline",
            "python3-numpy",
            "python3-packaging",
            "python3-pandas",
            "python3-pexpect",
            "python3-pickleshare",
            "python3-pil",
            "python3-prompt-toolkit",
            "python3-psutil",
            "python3-pygments",
            "python3-pyparsing",
            "python3-stack-data",
        ),
        # These would bring SciPy, SymPy, a C++ compiler, a debugger and a completer: a gigabyte that
        # cells do not use, and seconds at the start of each context.
        bare_packages=(
            "python3-contourpy",
            "python3-fonttools",
            "python3-ipykernel",
            "python3-ipython",
            "python3-matplotlib",
        ),
        setup=(
            f"printf '#!/bin/sh\\nexec {_INTERPRETER}\\n' | install -D /dev/stdin {SERVERS_FOLDER}/49999",
        ),
        start=f"exec {_INTERPRETER} --preload",
        ready="curl -fsS http://127.0.0.1:49999/health",
        rehearsal=(
            "exec 3<>/dev/tcp/127.0.0.1/49999;"
            r""" printf 'POST /execute HTTP/1.1\r\nContent-Length: 16\r\n\r\n{"code":"1 + 1"}' >&3; cat <&3"""
        ),
    ),
}


def built_in_digest(name: str) -> str:
    """Changes with the recipe and with the agent, so that an upgraded node builds the template again."""
    return hashlib.sha256(
        repr(
            (BUILT_IN[name], SUITE, BASE_PACKAGES, PROFILE, POWER_COMMAND, KERNEL_OPTIONS, agent_digest())
        ).encode()
    ).hexdigest()[:16]
