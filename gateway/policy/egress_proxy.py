"""E2B's `egressProxy` option: a SOCKS5 server through which a sandbox's allowed connections leave."""

import ssl
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from gateway.errors import InvalidPolicy
from gateway.policy.names import Address, parse_authority, parse_host
from gateway.policy.rules import known_fields

_PLACE = "network.egressProxy"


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
