"""Start-up: find the transport, and serve the host on it for ever."""

from __future__ import annotations

import gc
import os
import signal
import socket
import sys
import time

from . import files, frames, loop, metrics, ports, processes, system, uploads, watch
from .frames import Message
from .session import Operation, Session, Stream

_USAGE = "usage: agent --guest | --socket PATH"
_SERIAL_PORTS = "/sys/class/virtio-ports"
_VIRTIO_DEVICES = "/sys/bus/virtio/devices"
_VIRTIO_CONSOLE = "0x0003"


async def _ping(stream: Stream, request: Message) -> None:
    return None


def _operations(state: system.System) -> dict[str, Operation]:
    return {
        "configure": state.configure,
        "clock": state.advance_clock,
        "sync": state.sync,
        "ping": _ping,
        "metrics": metrics.sample,
        "dial": ports.dial,
        "process.start": processes.start,
        "process.attach": processes.attach,
        "process.list": processes.list_running,
        "process.feed": processes.feed,
        "process.close_stdin": processes.close_stdin,
        "process.signal": processes.send_signal,
        "process.resize": processes.resize,
        "file.read": files.read,
        "file.write": uploads.write,
        "file.stat": files.describe,
        "file.list": files.list_folder,
        "file.make_folder": files.make_folder,
        "file.move": files.move,
        "file.remove": files.remove,
        "watch.follow": watch.follow,
        "watch.create": watch.create,
        "watch.poll": watch.poll,
        "watch.remove": watch.remove,
    }


def _read_attributes(folder: str, attribute: str) -> dict[str, str]:
    """Map the value of a sysfs attribute to the device that has it."""
    found = {}
    for device in os.listdir(folder) if os.path.isdir(folder) else ():
        try:
            with open(f"{folder}/{device}/{attribute}") as file:
                found[file.read().strip()] = device
        except FileNotFoundError:
            continue
    return found


def _open_serial() -> int | None:
    if _VIRTIO_CONSOLE not in _read_attributes(_VIRTIO_DEVICES, "device"):
        return None
    # The VMM announces a port, and then its name, some time after the driver has loaded.
    while frames.SERIAL_NAME not in (names := _read_attributes(_SERIAL_PORTS, "name")):
        time.sleep(0.01)
    return os.open(f"/dev/{names[frames.SERIAL_NAME]}", os.O_RDWR)


async def _accept(session: Session, family: int, address: str | tuple[int, int]) -> None:
    listener = socket.socket(family, socket.SOCK_STREAM)
    listener.bind(address)
    listener.listen()
    arrivals = loop.Descriptor(listener.fileno())
    while True:
        try:
            connection, peer = listener.accept()
        except OSError:
            await arrivals.changed
            continue
        # The guest's own programs can dial vsock too, and the agent would make them root.
        if family == socket.AF_VSOCK and peer[0] != socket.VMADDR_CID_HOST:
            connection.close()
        else:
            loop.Task(session.serve(loop.Descriptor(connection.detach()), serial=False))


def main(arguments: list[str]) -> None:
    guest = arguments == ["--guest"]
    if not guest and (len(arguments) != 2 or arguments[0] != "--socket"):
        print(_USAGE, file=sys.stderr)
        sys.exit(2)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # PID 1 gets no signal that it does not handle.
    session = Session(_operations(system.System(guest=guest)))
    loop.Task(processes.reap())
    if not guest:
        loop.Task(_accept(session, socket.AF_UNIX, arguments[1]))
    else:
        system.prepare_guest()
        if (fd := _open_serial()) is not None:
            loop.Task(session.serve(loop.Descriptor(fd), serial=True))
        else:
            loop.Task(_accept(session, socket.AF_VSOCK, (socket.VMADDR_CID_ANY, frames.VSOCK_PORT)))
    gc.freeze()  # A collection writes to every object that it visits.
    loop.run()
