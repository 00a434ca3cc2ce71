"""Tarballs of Debian packages, made by mmdebstrap."""

import os
import platform
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from lifecycle.images.cache import cached
from lifecycle.images.errors import ImageError
from lifecycle.images.programs import Progress, find_program, quiet, run_program

SUITE = "bookworm"
BASE_PACKAGES = (
    "bzip2",
    "ca-certificates",
    "curl",
    "fuse3",
    "git",
    "iproute2",
    "iputils-ping",
    "kmod",
    "less",
    "netbase",
    "openssh-client",
    "patch",
    "procps",
    "python-is-python3",
    "python3",
    "python3-pip",
    "python3-venv",
    "sudo",
    "unzip",
    "wget",
    "xz-utils",
)
_PACKAGE_NAME = re.compile(r"[a-z0-9][a-z0-9+.-]+(=[A-Za-z0-9.+:~-]+)?")
_OPTIONS = (
    "--variant=minbase",
    "--dpkgopt=path-exclude=/usr/share/man/*",
    "--dpkgopt=path-exclude=/usr/share/locale/*",
    "--dpkgopt=path-exclude=/usr/share/doc/*",
    "--dpkgopt=path-include=/usr/share/doc/*/copyright",
    # This marker makes pip refuse to install outside a virtual environment. A sandbox is one already.
    "--dpkgopt=path-exclude=/usr/lib/python3*/EXTERNALLY-MANAGED",
    # mmdebstrap copies these two from the host.
    '--customize-hook=echo sandbox > "$1/etc/hostname"; : > "$1/etc/resolv.conf"',
)
_UNPACK = (
    '--customize-hook=cd "$1/tmp" && APT_CONFIG=$MMDEBSTRAP_APT_CONFIG apt-get -qq download {}'
    ' && for deb in *.deb; do dpkg-deb --fsys-tarfile "$deb" | tar -C "$1" --keep-directory-symlink -x; done'
    ' && rm ./*.deb && chroot "$1" python3 -m compileall -qq /usr/lib/python3/dist-packages'
)


def debian_tarball(packages: Iterable[str], progress: Progress = quiet, *, bare: Iterable[str] = ()) -> Path:
    """A minimal Debian system with these packages, and the `bare` ones without what they need."""
    names, bare_names = sorted(set(packages)), sorted(set(bare))
    for name in names + bare_names:
        if not _PACKAGE_NAME.fullmatch(name):
            raise ImageError(f"{name!r} is not the name of a Debian package")
    options = [*_OPTIONS, *([_UNPACK.format(" ".join(bare_names))] if bare_names else [])]

    def build(folder: Path) -> None:
        progress(f"Installing Debian {SUITE} with {', '.join(names + bare_names)}")
        bootstrap([*options, "--include=" + ",".join(names)], folder / "root.tar", progress)

    return cached("debian", [SUITE, names, options], build) / "root.tar"


def bootstrap(options: Sequence[str], tarball: Path, progress: Progress) -> None:
    if platform.machine() != "x86_64":
        raise ImageError(f"guests are x86-64 only, and this host is {platform.machine()}")
    mmdebstrap = find_program("mmdebstrap", "mmdebstrap (or build from a tarball, with --kernel)")
    mirror = os.environ.get("SNAPBOX_DEBIAN_MIRROR")

    def report(line: str) -> None:
        if line.startswith("I: ") and line.endswith("..."):
            progress("Debian: " + line[3:-3])

    # Written through a descriptor: in a user namespace mmdebstrap may not open our folders.
    with tarball.open("wb") as output:
        command = [mmdebstrap, "--format=tar", *options, SUITE, "-", *([mirror] if mirror else [])]
        run_program("mmdebstrap", command, report, stdout=output.fileno())
