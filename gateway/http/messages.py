"""What the gateway refuses in an HTTP head, and what it leaves out when it passes one on."""

import re

import h11

from gateway.errors import Refused
from gateway.headers import HOP_BY_HOP
from gateway.policy.names import Address, parse_authority

Fields = list[tuple[bytes, bytes]]

MAX_FIELDS = 256
# Some servers route by these in place of the host or path that was checked.
_REROUTING = frozenset(
    b"forwarded x-forwarded-host x-forwarded-server x-host x-http-host-override x-original-host "
    b"x-original-url x-rewrite-url".split()
)
_METHOD_OVERRIDES = frozenset([b"x-http-method-override", b"x-http-method", b"x-method-override"])
# Each lets a guest get a reflected credential back in pieces, or in a form that the scrubber cannot read.
_DISGUISING = frozenset(
    b"accept-encoding accept-charset range if-range request-range sec-websocket-extensions".split()
)
_FRAMING = frozenset([b"content-length", b"transfer-encoding"])
_NOT_SENT = HOP_BY_HOP | _REROUTING | {b"host", b"content-length"}
_NOT_SENT_WITH_CREDENTIALS = _NOT_SENT | _DISGUISING
_HEAD_END = re.compile(rb"\n\r?\n")
_LOOSE_LINE = re.compile(rb"(?<!\r)\n|\r(?!\n)|\n[ \t]")


def check_framing(request: h11.Request, raw: bytes, limit_bytes: int) -> None:
    """h11 settles some ambiguities by itself. The next server may settle them otherwise, so refuse them."""
    end = _HEAD_END.search(raw)
    head = raw[: end.end()] if end else raw
    if len(head) > limit_bytes or len(request.headers) > MAX_FIELDS:
        raise head_too_large(limit_bytes)
    if _LOOSE_LINE.search(head):
        raise malformed("a line is folded, or does not end in CRLF")
    lines = [line.partition(b":") for line in head.lower().split(b"\r\n")[1:]]
    framing = [(name, value) for name, _, value in lines if name.replace(b"_", b"-") in _FRAMING]
    if len(framing) > 1 or any(b"," in value or b"_" in name for name, value in framing):
        raise malformed("the length of the body is given in more than one way")
    if request.http_version not in (b"1.0", b"1.1"):
        raise malformed("only HTTP/1.1 and HTTP/1.0 can be checked")
    if request.http_version == b"1.0" and any(name == b"transfer-encoding" for name, _ in framing):
        raise malformed("HTTP/1.0 has no chunked bodies")
    if request.method.upper() == b"CONNECT" or not request.target.startswith(b"/") or b"#" in request.target:
        raise malformed("the target must be a path; the gateway needs no proxy setting")


def malformed(reason: str) -> Refused:
    return Refused(400, "well-formed HTTP", reason)


def head_too_large(limit_bytes: int) -> Refused:
    return Refused(
        431, "limits.header_bytes", f"a head has at most {limit_bytes} bytes and {MAX_FIELDS} fields"
    )


def authority(request: h11.Request) -> tuple[str | Address, int | None]:
    try:
        return parse_authority(field(request, b"host").decode())
    except ValueError as error:
        raise malformed(f"Host: {error}") from None


def methods(request: h11.Request) -> list[str]:
    """The method, and each that a header asks the server to take in its place."""
    overrides = [value for name, value in request.headers if name.replace(b"_", b"-") in _METHOD_OVERRIDES]
    found = [method.decode("latin-1").upper() for method in (request.method, *overrides)]
    if not all(re.fullmatch(r"[A-Z_-]{1,32}", method) for method in found):
        raise malformed("a method is one word of at most 32 letters")
    return list(dict.fromkeys(found))


def field(message: h11.Request | h11.Response | h11.InformationalResponse, name: bytes) -> bytes:
    return b", ".join(value for key, value in message.headers if key == name)


def body_framing(request: h11.Request) -> Fields:
    return [(name.title(), value) for name, value in request.headers if name in _FRAMING]


def request_fields(request: h11.Request, *, scrubbed: bool) -> Fields:
    """All but Host and the framing, which the gateway writes itself."""
    dropped = (_NOT_SENT_WITH_CREDENTIALS if scrubbed else _NOT_SENT) | _connection_options(request)
    fields = [
        (name, value)
        for name, value in request.headers.raw_items()
        if name.lower().replace(b"_", b"-") not in dropped
    ]
    return [*fields, (b"Accept-Encoding", b"identity")] if scrubbed else fields


def response_fields(response: h11.Response | h11.InformationalResponse, *, decoded: bool = False) -> Fields:
    dropped = HOP_BY_HOP | {b"alt-svc"}
    if decoded:
        dropped |= {b"content-encoding", b"content-length"}
    elif field(response, b"transfer-encoding"):
        dropped |= {b"content-length"}
    return [(name, value) for name, value in response.headers.raw_items() if name.lower() not in dropped]


def _connection_options(request: h11.Request) -> set[bytes]:
    return {option.strip() for option in field(request, b"connection").lower().split(b",")}


def own_response(status: int, message: str, rule: str | None) -> bytes:
    """The message is the reason phrase too, since that is all that pip and urllib show."""
    body = f"{message}\n".encode(errors="replace")
    lines = [
        f"HTTP/1.1 {status} {message[:500]}",
        *([f"X-Egress-Rule: {rule}"] if rule else []),
        "Content-Type: text/plain; charset=utf-8",
        f"Content-Length: {len(body)}",
        "Connection: close",
    ]
    return "".join(re.sub(r"[^ -~]", "?", line) + "\r\n" for line in [*lines, ""]).encode() + body
