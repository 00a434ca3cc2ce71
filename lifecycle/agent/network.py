"""The guest's network card, resolver and host name. By ioctl, since a root file system may lack `ip`."""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import struct

from .frames import Message

_ADD_ROUTE, _DELETE_ROUTE = 0x890B, 0x890C
_GET_FLAGS, _SET_FLAGS, _SET_ADDRESS, _SET_MASK = 0x8913, 0x8914, 0x8916, 0x891C
_UP, _VIA_GATEWAY = 0x1, 0x2


def _socket_address(packed: bytes) -> bytes:
    return struct.pack("H2x4s8x", socket.AF_INET, packed)


def _control(interface: str, command: int, value: bytes = b"") -> bytes:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        return fcntl.ioctl(handle, command, struct.pack("16s24s", interface.encode(), value))[16:]


def _default_route(command: int, gateway: bytes, flags: int) -> None:
    anywhere = _socket_address(bytes(4))
    route = struct.pack("L16s16s16sH", 0, anywhere, _socket_address(gateway), anywhere, flags)
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(handle, command, route.ljust(128, b"\0"))


def bring_up(interface: str) -> None:
    (flags,) = struct.unpack_from("H", _control(interface, _GET_FLAGS))
    _control(interface, _SET_FLAGS, struct.pack("H", flags | _UP))


def configure(network: Message) -> None:
    interface = network["interface"]
    address, _, prefix = network["address"].partition("/")
    mask = (0xFFFFFFFF << 32 - int(prefix) & 0xFFFFFFFF).to_bytes(4, "big")
    _control(interface, _SET_ADDRESS, _socket_address(socket.inet_aton(address)))
    _control(interface, _SET_MASK, _socket_address(mask))
    bring_up(interface)
    with contextlib.suppress(ProcessLookupError):  # ESRCH: there was no such route.
        _default_route(_DELETE_ROUTE, bytes(4), _UP)
    _default_route(_ADD_ROUTE, socket.inet_aton(network["gateway"]), _UP | _VIA_GATEWAY)
    replace_file("/etc/resolv.conf", "".join(f"nameserver {server}\n" for server in network["dns"]).encode())


def name_host(name: str) -> None:
    """The name must resolve here, or sudo asks the gateway about it at every call."""
    socket.sethostname(name)
    lines = [line for line in read_file("/etc/hosts").splitlines() if not line.startswith(b"127.0.1.1")]
    if not any(line.startswith(b"127.0.0.1") for line in lines):
        lines.insert(0, b"127.0.0.1 localhost")
    replace_file("/etc/hosts", b"\n".join([*lines, b"127.0.1.1 " + name.encode(), b""]))


def read_file(path: str) -> bytes:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            return file.read(16 << 20) or b""
    except FileNotFoundError:
        return b""


def replace_file(path: str, content: bytes) -> None:
    """Leaves the old file whole on a full disk, and writes nothing if it is right already."""
    if not os.path.islink(path) and read_file(path) == content:
        return
    os.makedirs(os.path.dirname(path), exist_ok=True)
    draft = path + ".snapbox"
    try:
        with open(draft, "wb") as file:
            file.write(content)
        os.rename(draft, path)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise
