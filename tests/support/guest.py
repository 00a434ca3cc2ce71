"""The parts of a real guest, for tests. Each is built once and kept in the image cache."""

from pathlib import Path
from typing import NamedTuple

import pytest

from lifecycle.images.debian import BASE_PACKAGES, debian_tarball
from lifecycle.images.disk import root_disk
from lifecycle.images.errors import MissingTool
from lifecycle.images.kernel import Kernel, debian_kernel, elf_kernel
from lifecycle.machine.vmm import VmmError, choose_driver

DISK_BYTES = 2 << 30


class Parts(NamedTuple):
    kernel: Kernel
    elf: Path
    disk: Path
    """Read-only and shared: run guests on copies (`lifecycle.images.disk.copy_sparse`)."""


def guest_parts(packages=BASE_PACKAGES):
    try:
        kernel = debian_kernel()
        return Parts(kernel, elf_kernel(kernel.image), root_disk(debian_tarball(packages), DISK_BYTES))
    except MissingTool as error:
        pytest.skip(str(error))


def qemu():
    try:
        return choose_driver("qemu")
    except VmmError as error:
        pytest.skip(str(error))
