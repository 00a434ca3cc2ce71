"""Reads and writes HTTP/1.1. No I/O.

A request is refused where servers disagree on its framing or its host. A response is read as leniently as
curl reads it. Both are then written anew, so the next reader never sees the odd spelling.
"""

import re

from gateway.headers import Fields
from gateway.http.messages import (
    FRAMING,
    Malformed,
    RequestHead,
    ResponseHead,
    make_request,
    make_response,
    request_key,
    response_key,
    words_of,
)

HEAD_END = re.compile(rb"\n\r?\n")

_REQUEST_LINE = re.compile(rb"([^ ]+) +([^ ]+) +HTTP/(1\.[01]) *")
_STATUS_LINE = re.compile(rb"(?i)HTTP/(1\.[0-9]|2(?:\.0)?) +([1-9][0-9][0-9])(?![0-9])[ \t]*(.*)")
_CHUNK_LINE = re.compile(rb"0*([0-9a-fA-F]{1,15})[ \t]*(?:;[^\r\n]*)?(\r?)\n")
_MAX_CHUNK_LINE = 4096
_MAX_TRAILER_BYTES = 65536
_MAX_LINES = 2000
_CHUNKS_A_TURN = 256
_BLANK = b" \t"


def parse_request(head: bytes) -> RequestHead:
    """`head` includes its empty line."""
    returns = head.count(b"\r")
    lines = head.split(b"\r\n" if returns else b"\n")
    if (returns and not returns == head.count(b"\n") == len(lines) - 1) or b"\0" in head:
        raise Malformed("the lines of the head do not all end alike, or one holds a NUL")
    start = _REQUEST_LINE.fullmatch(lines[0])
    if not start:
        raise Malformed("the first line is not that of an HTTP/1.1 or HTTP/1.0 request")
    fields = _request_fields(lines[1:-2])
    hosts = [value for key, _, value in fields if key == b"host"]
    if len(hosts) > 1:
        raise Malformed("the request has more than one Host")
    request = make_request(start[1], start[2], hosts, [one for one in fields if one[0] != b"host"], start[3])
    if request.length is None and b"transfer-encoding" not in [field[0] for field in fields]:
        request.length = 0
    return request


def _request_fields(lines: list[bytes]) -> Fields:
    fields: Fields = []
    for line in lines:
        name, colon, value = line.partition(b":")
        if line[:1] in _BLANK:
            if not fields or fields[-1][0] in FRAMING or fields[-1][0] == b"host":
                raise Malformed("a line that gives the host or the length of the body is folded")
            if name.strip().lower() in FRAMING:
                raise Malformed("a folded line could be taken for the length of the body")
            _unfold(fields, line)
        elif colon:
            fields.append((request_key(name), name, value.strip(_BLANK)))
        else:
            raise Malformed("a header has no colon")
    return fields


def parse_response(head: bytes, method: bytes) -> ResponseHead:
    """A chunked body shows as a last coding of `chunked`, which `BodyDecoder.of_response` takes off."""
    first, *lines = _lenient_lines(head)
    start = _STATUS_LINE.fullmatch(first)
    if not start:
        raise Malformed("the first line is not that of a response")
    fields = _response_fields(lines)
    response = make_response(int(start[2]), start[3], fields, method)
    options = words_of(fields, b"connection")
    response.closes = b"close" in options or (start[1] == b"1.0" and b"keep-alive" not in options)
    # With two lengths, what follows the body on this connection cannot be trusted.
    if response.codings and words_of(fields, b"content-length"):
        response.closes = True
    return response


def _lenient_lines(head: bytes) -> list[bytes]:
    if head.count(b"\n") > _MAX_LINES:
        raise Malformed(f"a head or its trailers have over {_MAX_LINES} lines")
    return head.replace(b"\r\n", b"\n").replace(b"\r", b" ").replace(b"\0", b" ").split(b"\n")


def _response_fields(lines: list[bytes]) -> Fields:
    """Leaves out the lines that are no headers, which clients ignore too."""
    fields: Fields = []
    for line in lines:
        name, colon, value = line.partition(b":")
        if line[:1] in _BLANK:
            if line and fields:
                _unfold(fields, line)
        elif colon:
            name = name.rstrip(_BLANK)
            try:
                fields.append((response_key(name), name, value.strip(_BLANK)))
            except Malformed:
                continue
    return fields


def _unfold(fields: Fields, line: bytes) -> None:
    key, name, value = fields[-1]
    fields[-1] = key, name, (value + b" " + line.strip(_BLANK)).strip(_BLANK)


def write_head(first_line: bytes, fields: Fields) -> bytes:
    return b"\r\n".join([first_line, *[name + b": " + value for _, name, value in fields], b"\r\n"])


class BodyDecoder:
    """Takes a body out of its framing. With neither a length nor chunks, the connection's end is its end."""

    def __init__(self, length: int | None, *, chunked: bool, strict: bool) -> None:
        self.finished = length == 0
        self.until_close = length is None and not chunked
        self.starved = True
        """False if `decode` stopped early, so that one-byte chunks cannot keep others from their turn."""
        self.trailers: Fields = []
        self._chunked = chunked
        self._strict = strict
        self._left = length or 0
        self._after_chunk = False
        self._in_trailers = False

    @classmethod
    def of_request(cls, head: RequestHead) -> "BodyDecoder":
        return cls(head.length, chunked=head.length is None, strict=True)

    @classmethod
    def of_response(cls, head: ResponseHead) -> "BodyDecoder":
        chunked = head.codings[-1:] == (b"chunked",)
        if chunked:
            head.codings = tuple(coding for coding in head.codings if coding != b"chunked")
        return cls(head.length, chunked=chunked, strict=False)

    def decode(self, data: bytes) -> tuple[bytes, bytes]:
        """Some of the body, and the bytes that must be given again with those that follow them."""
        if self.finished:
            return b"", data
        if self.until_close:
            return data, b""
        if not self._chunked:
            body, rest = data[: self._left], data[self._left :]
            self._left -= len(body)
            self.finished = not self._left
            return body, rest
        pieces, at = [], 0
        for _ in range(_CHUNKS_A_TURN):
            before = at
            if self._left:
                pieces.append(data[at : at + self._left])
                at += len(pieces[-1])
                self._left -= len(pieces[-1])
            else:
                at = self._trailers(data, at) if self._in_trailers else self._between_chunks(data, at)
            self.starved = at == before
            if self.starved or self.finished:
                break
        return b"".join(pieces), data[at:]

    def _between_chunks(self, data: bytes, at: int) -> int:
        end = data.find(b"\n", at, at + _MAX_CHUNK_LINE) + 1
        if not end:
            if len(data) - at >= _MAX_CHUNK_LINE:
                raise Malformed("the body is not framed as its head says")
            return at
        if self._after_chunk:
            if data[at:end] != b"\r\n" and (self._strict or end != at + 1):
                raise Malformed("the body is not framed as its head says")
            self._after_chunk = False
            return end
        line = _CHUNK_LINE.fullmatch(data, at, end)
        if not line or (self._strict and not line[2]):
            raise Malformed("the body is not framed as its head says")
        self._left = int(line[1], 16)
        self._after_chunk, self._in_trailers = bool(self._left), not self._left
        # The search for the end of the trailers needs this line's break.
        return end - self._in_trailers

    def _trailers(self, data: bytes, at: int) -> int:
        end = HEAD_END.search(data, at, at + _MAX_TRAILER_BYTES)
        if not end:
            if len(data) - at >= _MAX_TRAILER_BYTES:
                raise Malformed(f"the trailers take more than {_MAX_TRAILER_BYTES} bytes")
            return at
        lines = _lenient_lines(data[at + 1 : end.end()])[:-2]
        self.trailers = _request_fields(lines) if self._strict else _response_fields(lines)
        self.finished = True
        return end.end()
