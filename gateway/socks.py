"""E2B's `egressProxy`: a SOCKS5 server through which a sandbox's allowed connections leave."""

import ssl
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from gateway.errors import InvalidPolicy, Unreachable
from gateway.names import Address, parse_authority, parse_host
from gateway.rules import known_fields
from gateway.stream import Stream

_PLACE = "network.egressProxy"
_NO_LOGIN = 0
_PASSWORD = 2


@dataclass(frozen=True)
class Socks:
    host: str | Address
    port: int
    username: bytes = b""
    password: bytes = field(default=b"", repr=False)
    verify_as: str | None = None
    """The name on its certificate, if it speaks TLS."""
    ca_pem: str | None = None

    @cached_property
    def context(self) -> ssl.SSLContext | None:
        return ssl.create_default_context(cadata=self.ca_pem) if self.ca_pem else None


def parse_socks(table: object) -> Socks:
    fields = known_fields(table, ("address", "username", "password", "tls"), _PLACE)
    tls = known_fields(fields.get("tls", {}), ("enabled", "serverName", "caCert"), f"{_PLACE}.tls")
    enabled = tls.pop("enabled", False)
    if not isinstance(enabled, bool) or (tls and not enabled):
        raise InvalidPolicy(f"{_PLACE}.tls: enabled must be true, or false with no other key")
    try:
        host, port = parse_authority(_text(fields, "address", 300))
        if port is None:
            raise ValueError("address must read HOST:PORT")
        username, password = (_text(fields, key, 255).encode() for key in ("username", "password"))
        if password and not username:
            raise ValueError("a password needs a username")
        verify_as = str(parse_host(_text(tls, "serverName", 255) or str(host))) if enabled else None
        socks = Socks(host, port, username, password, verify_as, _text(tls, "caCert", 65536) or None)
        _ = socks.context
    except (ssl.SSLError, TypeError):
        raise InvalidPolicy(f"{_PLACE}: caCert holds no PEM certificate") from None
    except ValueError as error:
        raise InvalidPolicy(f"{_PLACE}: {error}") from None
    return socks


def _text(fields: dict[str, Any], key: str, limit_bytes: int) -> str:
    text = fields.get(key, "")
    if not isinstance(text, str) or len(text.encode()) > limit_bytes:
        raise ValueError(f"{key} must be text of at most {limit_bytes} bytes")
    return text


async def connect(stream: Stream, socks: Socks, address: Address, port: int) -> None:
    """Asks for the address that was checked, never for a name that the proxy could resolve otherwise."""
    method = _PASSWORD if socks.username else _NO_LOGIN
    await stream.write(bytes([5, 1, method]))
    if await stream.read_exactly(2) != bytes([5, method]):
        raise Unreachable("the egress proxy does not speak SOCKS5, or wants another kind of login")
    if method == _PASSWORD:
        await stream.write(
            b"\1" + b"".join(bytes([len(part)]) + part for part in (socks.username, socks.password))
        )
        if (await stream.read_exactly(2))[1]:
            raise Unreachable("the egress proxy refused the username or password")
    await stream.write(bytes([5, 1, 0, 1 if address.version == 4 else 4]) + address.packed + port.to_bytes(2))
    _, status, _, kind, first = await stream.read_exactly(5)
    if status:
        raise Unreachable(f"the egress proxy could not connect to {address}:{port} (SOCKS5 reply {status})")
    # The rest of the address that it bound, and the port.
    await stream.read_exactly({1: 3, 4: 15}.get(kind, first) + 2)
