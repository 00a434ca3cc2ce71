"""The headers that concern one connection, which no proxy passes on."""

Fields = list[tuple[bytes, bytes]]

HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-connection proxy-authenticate proxy-authorization te trailer "
    b"transfer-encoding upgrade expect http2-settings".split()
)
