"""What the gateway leaves out of a message, or masks in it, before it passes it on. No I/O."""

import re
from collections.abc import Iterable, Iterator
from urllib.parse import quote

from gateway.errors import Unreachable
from gateway.headers import HOP_BY_HOP, Fields
from gateway.http.grpc import MessageScrubber, is_grpc
from gateway.http.messages import RequestHead, ResponseHead, length_field, malformed, value_of, words_of
from gateway.secrets.scrub import Inflater, Scrubber

UPGRADE = [(b"connection", b"Connection", b"Upgrade"), (b"upgrade", b"Upgrade", b"websocket")]
RANGES = frozenset(b"range if-range request-range".split())

# Some servers route by these in place of the host or path that was checked.
_REROUTING = frozenset(
    b"forwarded x-forwarded-host x-forwarded-server x-host x-http-host-override x-original-host "
    b"x-original-url x-rewrite-url".split()
)
_METHOD_OVERRIDES = frozenset([b"x-http-method-override", b"x-http-method", b"x-method-override"])
# Each lets a guest get a reflected credential back in a form that the scrubber cannot read.
_DISGUISING = frozenset(
    b"accept-encoding accept-charset grpc-accept-encoding sec-websocket-extensions".split()
)
# The gateway passes on the interim response and the trailers that these two announce.
_PASSED_ON = frozenset([b"expect", b"trailer"])
_NOT_SENT = (HOP_BY_HOP - _PASSED_ON) | _REROUTING
_NOT_SENT_SCRUBBED = _NOT_SENT | _DISGUISING
_NOT_SENT_WITHOUT_RANGES = _NOT_SENT_SCRUBBED | RANGES
_NOT_IN_TRAILERS = (
    HOP_BY_HOP | _REROUTING | _METHOD_OVERRIDES | _DISGUISING | RANGES | {b"host", b"content-length"}
)
_NOT_RETURNED = (HOP_BY_HOP - _PASSED_ON) | {b"alt-svc"}
_NOT_RETURNED_SCRUBBED = _NOT_RETURNED | {b"trailer"}
_NOT_RETURNED_DECODED = _NOT_RETURNED_SCRUBBED | {b"content-encoding", b"content-length"}
_IDENTITY = b"accept-encoding", b"Accept-Encoding", b"identity"
_WIDE_CHARSET = re.compile(rb"utf-?(16|32|7)|ucs-?[24]", re.IGNORECASE)
_NO_ENCODING = (b"identity", b"none", b"utf-8", b"binary")
_MAX_CODINGS = 2


def methods(head: RequestHead) -> list[str]:
    """The method, and each that a header asks the server to take in its place."""
    found = [head.method.decode().upper()]
    for key, _, value in head.fields:
        if key in _METHOD_OVERRIDES and value:
            if not re.fullmatch(rb"[A-Za-z0-9_-]{1,32}", value):
                raise malformed("a method is one word of at most 32 letters")
            found.append(value.decode().upper())
    return found if len(found) == 1 else list(dict.fromkeys(found))


def request_fields(head: RequestHead, *, scrubbed: bool, ranges: bool) -> Fields:
    dropped = _NOT_SENT if not scrubbed else _NOT_SENT_SCRUBBED if ranges else _NOT_SENT_WITHOUT_RANGES
    fields = [field for field in head.fields if field[0] not in dropped]
    if len(fields) < len(head.fields):
        options = set(words_of(head.fields, b"connection")) - {b"content-length"}
        fields = [field for field in fields if field[0] not in options]
        if wants_trailers(head):
            fields.append((b"te", b"TE", b"trailers"))
        # Any other upgrade would carry requests that no rule has seen.
        if wants_websocket(head):
            fields += UPGRADE
    return [*fields, _IDENTITY] if scrubbed else fields


def wants_trailers(head: RequestHead) -> bool:
    return b"trailers" in words_of(head.fields, b"te")


def wants_websocket(head: RequestHead) -> bool:
    plain = head.method == b"GET" and head.length == 0 and head.version != b"2"
    return plain and b"websocket" in words_of(head.fields, b"upgrade")


def request_trailers(trailers: Fields, sent: Fields) -> Fields:
    """They come after the checks, so they may not repeat a header or do what only a header may."""
    if not trailers:
        return trailers
    dropped = _NOT_IN_TRAILERS.union(field[0] for field in sent)
    return [field for field in trailers if field[0] not in dropped]


class ResponseScreen:
    """For one response. Raises Unreachable for one in which a credential could pass unseen."""

    def __init__(self, request: RequestHead, scrubber: Scrubber | None, *, ranges: bool) -> None:
        self.scrubber = scrubber
        self._request = request
        self._ranges = ranges
        self._inflaters: list[Inflater] = []
        self._messages: MessageScrubber | None = None

    def head(self, head: ResponseHead) -> ResponseHead:
        dropped = _NOT_RETURNED_SCRUBBED if self.scrubber else _NOT_RETURNED
        length, codings = head.length, head.codings
        if self.scrubber and head.status >= 200 and (encodings := self._encodings(head)):
            dropped, length, codings = _NOT_RETURNED_DECODED, None, (*encodings, *codings)
        if codings:
            if len(codings) > _MAX_CODINGS:
                raise Unreachable(f"the response is compressed more than {_MAX_CODINGS} times")
            self._inflaters = [Inflater(coding) for coding in reversed(codings)]
        fields = self._masked([field for field in head.fields if field[0] not in dropped])
        reason = self.scrubber.whole(head.reason) if self.scrubber and head.reason else head.reason
        return ResponseHead(head.status, reason, fields, length)

    def _encodings(self, head: ResponseHead) -> list[bytes]:
        assert self.scrubber
        if head.length == 0:
            return []
        kind = value_of(head.fields, b"content-type")
        encodings = [one for one in words_of(head.fields, b"content-encoding") if one not in _NO_ENCODING]
        if head.status == 206 and (encodings or not self._ranges):
            raise Unreachable("the response is a range, which could hold part of a credential")
        if _WIDE_CHARSET.search(kind):
            raise Unreachable("the response has a charset that the gateway cannot search for credentials")
        if is_grpc(kind) and head.length is None and self._request.version == b"2":
            self._messages = MessageScrubber(self.scrubber, value_of(head.fields, b"grpc-encoding"))
        return encodings

    @property
    def expands(self) -> bool:
        """Whether `pieces` must be used in place of `piece`."""
        return bool(self._inflaters or self._messages)

    def piece(self, data: bytes) -> bytes:
        return self.scrubber.feed(data) if self.scrubber else data

    def pieces(self, data: bytes) -> Iterator[bytes]:
        """Each is bounded, however well the body was compressed."""
        pieces: Iterable[bytes] = [data]
        for inflater in self._inflaters:
            pieces = _through(inflater, pieces)
        return _through(self._messages, pieces) if self._messages else map(self.piece, pieces)

    def finish(self) -> bytes:
        for inflater in self._inflaters:
            inflater.finish()
        if self._messages:
            self._messages.finish()
        return self.scrubber.finish() if self.scrubber else b""

    def trailers(self, trailers: Fields) -> Fields:
        if not trailers or (self.scrubber and not wants_trailers(self._request)):
            return []
        return self._masked([field for field in trailers if field[0] not in _NOT_RETURNED_DECODED])

    def _masked(self, fields: Fields) -> Fields:
        if self.scrubber is None:
            return fields
        whole = self.scrubber.whole
        # One search over the whole head, since nearly every head is clean.
        joined = b"\n".join([name + b"\n" + value for _, name, value in fields])
        if whole(joined) == joined:
            return fields
        return [
            (key, name, value) if key == b"content-length" else (key, whole(name), whole(value))
            for key, name, value in fields
        ]


def _through(stage: Inflater | MessageScrubber, pieces: Iterable[bytes]) -> Iterator[bytes]:
    for piece in pieces:
        yield from stage.feed(piece)


def own_response(
    request: RequestHead | None, status: int, message: str, rule: str | None
) -> tuple[ResponseHead, bytes]:
    """The message is the reason phrase too, since that is all that pip and urllib show."""

    def field(name: bytes, text: str) -> tuple[bytes, bytes, bytes]:
        return name.lower(), name, re.sub(r"[^ -~]", "?", text[:500]).strip().encode()

    fields = [field(b"X-Egress-Rule", rule)] if rule else []
    if request and request.version == b"2" and is_grpc(value_of(request.fields, b"content-type")):
        # PERMISSION_DENIED, RESOURCE_EXHAUSTED, UNAVAILABLE, or else INTERNAL.
        code = {403: 7, 405: 7, 421: 7, 429: 8, 431: 8, 502: 14, 503: 14}.get(status, 13)
        text = quote(message[:500], safe=' ":/,*', errors="replace").encode()
        fields += [field(b"content-type", "application/grpc"), field(b"grpc-status", str(code))]
        return ResponseHead(200, b"", [*fields, (b"grpc-message", b"grpc-message", text)], 0), b""
    body = f"{message}\n".encode(errors="replace")
    fields += [field(b"Content-Type", "text/plain; charset=utf-8"), length_field(len(body))]
    if request and request.method == b"HEAD":
        body = b""
    return ResponseHead(status, field(b"", message)[2], fields, len(body), closes=True), body
