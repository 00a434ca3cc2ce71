"""What `snapbox doctor` says about running guests and building templates here."""

import os
from typing import NamedTuple

from lifecycle.images.errors import MissingTool
from lifecycle.images.programs import find_program
from lifecycle.vmm.choice import choose_driver
from lifecycle.vmm.process import VmmError
from snapstore.serving.host import fuse_problem


class Check(NamedTuple):
    name: str
    ok: bool
    detail: str
    fix: str = ""


def host_checks(firecracker: str | os.PathLike[str] | None = None) -> list[Check]:
    problem = fuse_problem()
    checks = [
        _driver(
            "firecracker",
            firecracker,
            "run as root on a host with KVM, with firecracker and jailer of one release on PATH",
        ),
        _driver("qemu", None, "install the package qemu-system-x86"),
        Check(
            "fuse",
            not problem,
            problem or "memory and disks are served lazily",
            "install fuse3 and snapstore[mount]; until then guests run on whole copies" if problem else "",
        ),
        _program("mmdebstrap", "mmdebstrap", "builds templates from packages"),
        _program("mke2fs", "e2fsprogs", "makes root disks"),
        _program("lz4", "lz4", "unpacks Debian's kernel for Firecracker"),
    ]
    if os.geteuid() != 0:
        checks.append(_program("fakeroot", "fakeroot", "makes root disks without root"))
        checks.append(_program("fakechroot", "fakechroot", "lets mmdebstrap run without root"))
    return checks


def _driver(name: str, path: str | os.PathLike[str] | None, fix: str) -> Check:
    try:
        fingerprint = choose_driver(name, path).fingerprint
    except VmmError as error:
        return Check(name, False, str(error), fix)
    return Check(name, True, f"version {fingerprint['version']}, {fingerprint['processor']}")


def _program(name: str, package: str, purpose: str) -> Check:
    try:
        return Check(name, True, f"{find_program(name, package)} {purpose}")
    except MissingTool:
        return Check(name, False, f"not installed; it {purpose}", f"install the package {package}")
