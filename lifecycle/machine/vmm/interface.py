"""What the rest of the service knows of a VMM."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import NamedTuple

from lifecycle.machine.vmm.process import VmmProcess

Fingerprint = dict[str, str]
"""Tells whether one host can load another's snapshots. `description.difference` compares two."""


class Shape(NamedTuple):
    cpus: int = 1
    memory_mib: int = 1024


class AgentAddress(NamedTuple):
    path: str
    vsock: bool
    """Whether the socket is Firecracker's vsock, and not QEMU's serial port."""


class Driver(ABC):
    name: str
    fingerprint: Fingerprint
    warning: str | None = None
    writes_memory: bool
    """Whether the guest's writes go to the memory file. If not, `Vm.save` gives them."""

    def folder_problem(self, folder: Path) -> str | None:
        """Why VMs cannot have their folders in this one, which need not exist yet."""
        return None

    @abstractmethod
    def create(self, folder: Path, shape: Shape, namespace: str | None) -> "Vm":
        """Prepares a VM in an empty folder. Its card is on the tap in `namespace`, or leads nowhere."""


class Vm(ABC):
    """One VMM process. Calls must not overlap, but for `kill`.

    Before `boot` or `load`, the caller puts the files `disk` and `mem` in the folder `images`.
    """

    images: Path
    agent: AgentAddress
    process: VmmProcess
    uid: int | None = None
    """The user that the VMM runs as, if that is not ours."""

    @abstractmethod
    def link(self, name: str, path: Path) -> None:
        """Makes a file that lies elsewhere appear in `images`."""

    @abstractmethod
    def boot(self, kernel: Path, initrd: Path, kernel_options: str = "") -> None:
        """Starts the guest from its disk. Needs `mem`, all zeros, only if the driver `writes_memory`."""

    @abstractmethod
    def load(self, state: bytes) -> None:
        """Lets the guest go on from `mem`, `disk` and the device state that `save` returned."""

    @abstractmethod
    def pause(self) -> None: ...

    @abstractmethod
    def resume(self) -> None: ...

    @abstractmethod
    def save(self, memory: Path) -> "Saved":
        """Takes the state of a paused VM. Unless the driver `writes_memory`, creates the file `memory`."""

    def kill(self) -> None:
        """Ends the process. The caller then removes the folder."""
        self.process.kill()


class Saved(NamedTuple):
    state: bytes
    diff: bool = False
    """Whether the memory file is a Diff against the last `save` or `load`, and not the whole image."""
