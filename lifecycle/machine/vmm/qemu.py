"""QEMU's microvm under emulation: needs neither KVM nor root, and is no security boundary."""

import os
import re
import shutil
import socket
import subprocess
from functools import partial
from pathlib import Path
from typing import BinaryIO

from gateway import wiring
from gateway.errors import NoNetwork
from gateway.net.namespace import limit_rate
from lifecycle.agent.frames import SERIAL_NAME
from lifecycle.machine.vmm import cgroups, processor
from lifecycle.machine.vmm.interface import AgentAddress, Driver, Saved, Shape, Vm
from lifecycle.machine.vmm.limits import NO_LIMITS, Limits
from lifecycle.machine.vmm.process import TIMEOUT_S, VmmError, VmmProcess
from lifecycle.machine.vmm.qmp import Monitor
from lifecycle.machine.vmm.small_pages import start_with_small_pages

_PROGRAM = "qemu-system-x86_64"
_TRANSLATIONS_MIB = 256
_OVERHEAD_MIB = _TRANSLATIONS_MIB + 256
_OTHER_THREADS = 96
"""Up to 64 of them read and write the disk."""
_CAPABILITIES = [{"capability": name, "state": True} for name in ("x-ignore-shared", "events")]


class Qemu(Driver):
    name = "qemu"
    warning = "Guests run under QEMU's emulation, which is for development and is no security boundary."
    writes_memory = True

    def __init__(self, limits: Limits = NO_LIMITS) -> None:
        self.limits = limits
        program = shutil.which(_PROGRAM)
        if program is None:
            raise VmmError(f"{_PROGRAM} is not installed: install the package qemu-system-x86")
        self.program = program
        banner = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
        version = re.search(r"version (\d+\.\d+)", banner)
        if version is None:
            raise VmmError(f"{program} does not tell its version")
        # An emulated guest reads the host's time-stamp counter, and keeps the rate that it booted with.
        clock = f"emulated at {processor.clock_khz() / 1e6:.1f} GHz"
        # Release 0.1 gave guests a disk without discard, and its QEMU fails on a guest that uses that. It
        # compares only these three keys, so one must differ for its nodes to pass such a guest on.
        self.fingerprint = {"vmm": self.name, "version": version[1], "processor": f"{clock}, with discard"}
        self.fingerprint["earlier_processor"] = clock

    def create(self, folder: Path, shape: Shape, namespace: str | None) -> "QemuVm":
        return QemuVm(self, folder, shape, namespace)


class QemuVm(Vm):
    def __init__(self, driver: Qemu, folder: Path, shape: Shape, namespace: str | None) -> None:
        self._program = driver.program
        self._limits = driver.limits
        self._folder = folder
        self._shape = shape
        self._namespace = namespace
        self._monitor: Monitor | None = None
        self._state: bytes | None = None
        self.images = folder / "images"
        self.images.mkdir()
        self.process = VmmProcess(folder, folder)
        self.agent = AgentAddress(str(folder / "agent.sock"), vsock=False)

    def link(self, name: str, path: Path) -> None:
        (self.images / name).symlink_to(path)

    def boot(self, kernel: Path, initrd: Path, kernel_options: str = "") -> None:
        # Left to calibrate its clock under emulation, the kernel often hangs.
        clock = f"tsc_early_khz={processor.clock_khz()} tsc=reliable no_timer_check"
        line = f"console=ttyS0 quiet reboot=t panic=-1 mitigations=off {clock} {kernel_options}"
        self._start(["-kernel", str(kernel.absolute()), "-initrd", str(initrd.absolute()), "-append", line])

    def load(self, state: bytes) -> None:
        monitor = self._start(["-incoming", "defer"])
        with _memory_file() as file:
            file.write(state)
            file.seek(0)
            monitor.migrate("migrate-incoming", file.fileno())
        self.resume()

    def pause(self) -> None:
        self._connected().call("stop")

    def resume(self) -> None:
        self._state = None
        self._connected().call("cont")

    def save(self, memory: Path) -> Saved:
        # QEMU gives its state only once for each pause.
        if self._state is None:
            with _memory_file() as file:
                self._connected().migrate("migrate", file.fileno())
                file.seek(0)
                self._state = file.read()
        return Saved(self._state)

    def kill(self) -> None:
        super().kill()
        cgroups.remove(self._folder)
        if self._monitor is not None:
            self._monitor.close()

    def _connected(self) -> Monitor:
        if self._monitor is None:
            raise VmmError("QEMU has not been started")
        return self._monitor

    def _start(self, options: list[str]) -> Monitor:
        cgroup = self._confine()
        ours, theirs = socket.socketpair()
        ours.settimeout(TIMEOUT_S)
        self._monitor = Monitor(self.process, ours)
        with theirs:
            command = [*self._command(theirs.fileno()), *options]
            start = partial(self.process.start, command, [theirs.fileno()], cgroup)
            start_with_small_pages(self.images / "mem", start)
        self._monitor.call("qmp_capabilities")
        self._monitor.call("migrate-set-capabilities", {"capabilities": _CAPABILITIES})
        return self._monitor

    def _confine(self) -> Path | None:
        own, rate = self._limits.cgroup, self._limits.network_bytes_s
        # QEMU's network card has no limiter of its own.
        if rate and self._namespace is not None:
            try:
                limit_rate(self._namespace, rate)
            except NoNetwork as error:
                raise VmmError(f"cannot limit the guest's network: {error}") from None
        cpus, memory_mib = self._shape
        budget = cgroups.Budget(cpus, memory_mib + _OVERHEAD_MIB, cpus + _OTHER_THREADS)
        return own.add(self._folder, budget) if own else None

    def _command(self, monitor: int) -> list[str]:
        memory = f"{self._shape.memory_mib}M"
        enter, network = [], "hubport,id=net,hubid=0"
        if self._namespace is not None:
            enter = ["nsenter", f"--net={self._namespace}"]
            # Without offloads the card is the same with and without a tap, so snapshots load on both.
            network = f"tap,id=net,ifname={wiring.TAP},script=no,downscript=no,vnet_hdr=off"
        # A guest's flush need not reach the host's disk: only a checkpoint outlives the process.
        disk = "id=disk,file=images/disk,format=raw,if=none,cache=unsafe,discard=unmap,file.locking=off"
        rates = {"bps": self._limits.disk_bytes_s, "iops": self._limits.disk_operations_s}
        disk += "".join(f",throttling.{unit}-total={rate}" for unit, rate in rates.items() if rate)
        options = [
            ("-machine", "microvm,memory-backend=mem,rtc=on,pit=on,pic=on"),
            ("-accel", f"tcg,tb-size={_TRANSLATIONS_MIB}"),
            ("-smp", str(self._shape.cpus)),
            ("-m", memory),
            ("-object", f"memory-backend-file,id=mem,size={memory},share=on,mem-path=images/mem"),
            ("-drive", disk),
            ("-device", "virtio-blk-device,drive=disk,werror=report,discard=on,write-zeroes=off"),
            ("-netdev", network),
            ("-device", f"virtio-net-device,netdev=net,mac={wiring.GUEST_MAC}"),
            ("-chardev", "socket,id=agent,path=agent.sock,server=on,wait=off"),
            ("-device", "virtio-serial-device,max_ports=2"),
            ("-device", f"virtserialport,chardev=agent,name={SERIAL_NAME}"),
            ("-chardev", f"socket,id=monitor,fd={monitor}"),
            ("-mon", "monitor,mode=control"),
            ("-serial", "stdio"),
            ("-display", "none"),
        ]
        flags = ["-nodefaults", "-no-user-config", "-no-reboot"]
        return [*enter, self._program, *flags, *(word for option in options for word in option)]


def _memory_file() -> BinaryIO:
    return open(os.memfd_create("state"), "w+b", buffering=0)
