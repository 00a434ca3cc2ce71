"""Headers as the gateway holds them, and those that concern only one connection."""

Fields = list[tuple[bytes, bytes, bytes]]
"""Each is the name in the form that is compared, the name as it was written, and the value."""

HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-connection proxy-authenticate proxy-authorization te trailer "
    b"transfer-encoding upgrade expect http2-settings".split()
)
