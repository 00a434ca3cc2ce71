"""HTTP/2 for the benchmark's server and client: bare frames, since h2 would cost more than a proxy does."""

import asyncio
from collections.abc import AsyncIterator

from hpack import Decoder, Encoder

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, RST_STREAM, SETTINGS, GOAWAY, WINDOW_UPDATE = 0, 1, 3, 4, 7, 8
END_STREAM = ACK = 1
END_HEADERS = 4


def frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload


class Peer:
    """Its connection's window outlasts a round, and no small body fills a stream's."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._encoder = Encoder()
        self._blocks: dict[tuple[tuple[str, str], ...], bytes] = {}
        self.decoder = Decoder()
        self.outbox = [frame(SETTINGS, 0, 0), frame(WINDOW_UPDATE, 0, 0, (1 << 30).to_bytes(4))]

    def head(self, stream: int, headers: tuple[tuple[str, str], ...], flags: int = 0) -> None:
        block = self._blocks.get(headers) or self._encoder.encode(headers)
        # Once all its headers are in the table, a head is the same bytes each time.
        if len(block) == len(headers):
            self._blocks[headers] = block
        self.outbox.append(frame(HEADERS, END_HEADERS | flags, stream, block))

    async def frames(self) -> AsyncIterator[tuple[int, int, int, bytes]]:
        pending = b""
        while True:
            if self.outbox:
                self._writer.write(b"".join(self.outbox))
                self.outbox.clear()
            if not (data := await self._reader.read(1 << 20)):
                return
            pending, at = pending + data, 0
            while (end := at + 9 + int.from_bytes(pending[at : at + 3])) <= len(pending):
                kind, flags, stream = (
                    pending[at + 3],
                    pending[at + 4],
                    int.from_bytes(pending[at + 5 : at + 9]),
                )
                if kind == SETTINGS and not flags & ACK:
                    self.outbox.append(frame(SETTINGS, ACK, 0))
                yield kind, flags, stream, pending[at + 9 : end]
                at = end
            pending = pending[at:]
