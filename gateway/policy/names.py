"""Hosts in the one form in which they are compared: lower-case ASCII with no final dot, or an address."""

import re
import socket
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address

import idna

Address = IPv4Address | IPv6Address

_MAX_NAME = 253
_MAX_SPELLING = 1024
_LABEL = re.compile(r"[a-z0-9_-]{1,63}")
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")
_AUTHORITY = re.compile(r"(\[[^\]]*\]|[^:\[\]]*)(?::([0-9]{0,5}))?")


def parse_host(text: str) -> str | Address:
    """Raises ValueError for what is neither a name nor an address."""
    if len(text) > _MAX_SPELLING:
        raise ValueError(f"a host name has at most {_MAX_NAME} characters")
    return _parse_host(text)


@lru_cache(maxsize=4096)
def _parse_host(text: str) -> str | Address:
    if ":" in text:
        if "%" in text:
            raise ValueError(f"{text!r} is not a host name or an address")
        address = IPv6Address(text[1:-1] if text.startswith("[") and text.endswith("]") else text)
        return address.ipv4_mapped or address
    try:
        mapped = text.lower() if text.isascii() else idna.uts46_remap(text, std3_rules=False)
        labels = [
            label if label.isascii() else idna.alabel(label).decode()
            for label in mapped.removesuffix(".").split(".")
        ]
    except UnicodeError as error:
        raise ValueError(f"{text!r} is not a host name: {error}") from None
    name = ".".join(labels)
    if len(name) > _MAX_NAME or not all(map(_LABEL.fullmatch, labels)):
        raise ValueError(f"{text!r} is not a host name")
    if not _NUMBER.fullmatch(labels[-1]):
        return name
    # Resolvers read 0x7f.1 and 2130706433 as addresses, so these must never pass for names.
    try:
        return IPv4Address(socket.inet_aton(name))
    except OSError:
        raise ValueError(f"{text!r} is not an address") from None


def parse_authority(text: str) -> tuple[str | Address, int | None]:
    """The host and the port of a Host header."""
    found = _AUTHORITY.fullmatch(text)
    if not found:
        raise ValueError(f"{text[:100]!r} is not a host with an optional port")
    port = int(found[2]) if found[2] else None
    if port is not None and not 0 < port < 65536:
        raise ValueError(f"{port} is not a port")
    return parse_host(found[1]), port


def parse_pattern(text: str) -> str:
    """A name, `*.name` (any depth, without the name itself), or `*`."""
    if text == "*":
        return text
    wildcard = "*." if text.startswith("*.") else ""
    bare = text.removeprefix(wildcard)
    if "*" in bare:
        raise ValueError(f"{text!r}: a wildcard stands only at the start, as in *.example.com")
    if "/" in bare or bare.count(":") == 1:
        raise ValueError(f"{text!r}: give the host alone, with no scheme, port or path")
    host = parse_host(bare)
    if not isinstance(host, str):
        raise ValueError(f"{text!r} is an address, not a host name")
    return wildcard + host


@lru_cache(maxsize=1024)
def patterns_of(name: str) -> tuple[str, ...]:
    """Every pattern that matches a name, the most specific first."""
    return (name, *("*" + name[at:] for at, letter in enumerate(name) if letter == "."), "*")
