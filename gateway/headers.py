"""The headers that concern one connection, which no proxy passes on."""

Fields = list[tuple[bytes, bytes]]

HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-connection proxy-authorization te trailer transfer-encoding upgrade "
    b"expect http2-settings".split()
)
