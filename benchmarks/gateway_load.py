"""The server and the client of the gateway's benchmark, each a process. They do as little as they can."""

import asyncio
import itertools
import json
import ssl
import sys
import time

import uvloop

from benchmarks import gateway_http2 as http2

HOST = "localhost"
CREDENTIAL = "bench-0123456789abcdef0123456789abcdef"
_BODY = b'{"id": 1, "text": "' + b"some words " * 90 + b'"}\n'
_MEBIBYTE = (_BODY * 1100)[: 1 << 20]


def _head(status: str, length: int) -> bytes:
    return f"HTTP/1.1 {status}\r\nContent-Type: application/json\r\nContent-Length: {length}\r\n\r\n".encode()


async def _answer_http2(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    await reader.readexactly(len(http2.PREFACE))
    peer = http2.Peer(reader, writer)
    found = (":status", "200"), ("content-type", "application/json"), ("content-length", str(len(_BODY)))
    async for kind, _, stream, payload in peer.frames():
        if kind != http2.HEADERS:
            continue
        if ("authorization", f"Bearer {CREDENTIAL}") in peer.decoder.decode(payload):
            peer.head(stream, found)
            peer.outbox.append(http2.frame(http2.DATA, http2.END_STREAM, stream, _BODY))
        else:
            peer.head(stream, ((":status", "401"),), http2.END_STREAM)


async def serve(bundle: str) -> None:
    """Answers 200 only to requests that carry the credential, so a proxy cannot skip its work."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(bundle)
    context.set_alpn_protocols(["h2", "http/1.1"])
    small = _head("200 OK", len(_BODY)) + _BODY

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            if writer.get_extra_info("ssl_object").selected_alpn_protocol() == "h2":
                await _answer_http2(reader, writer)
            while head := await reader.readuntil(b"\r\n\r\n"):
                if CREDENTIAL.encode() not in head:
                    writer.write(_head("401 Unauthorized", 0))
                elif mebibytes := int(head.split()[1][1:] or 0):
                    writer.write(_head("200 OK", mebibytes << 20))
                    for _ in range(mebibytes):
                        writer.write(_MEBIBYTE)
                        await writer.drain()
                else:
                    writer.write(small)
        except (asyncio.IncompleteReadError, OSError):
            writer.close()

    server = await asyncio.start_server(answer, "127.0.0.1", 0, ssl=context)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


class _Client:
    def __init__(self, address: str, port: int, proxy_port: int | None, ca_pem: str) -> None:
        self._address, self._port, self._proxy_port = address, port, proxy_port
        self._context = ssl.create_default_context(cadata=ca_pem)

    async def connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        reader, writer = await asyncio.open_connection(self._address, self._proxy_port or self._port)
        if self._proxy_port:
            writer.write(
                f"CONNECT {HOST}:{self._port} HTTP/1.1\r\nHost: {HOST}:{self._port}\r\n\r\n".encode()
            )
            await reader.readuntil(b"\r\n\r\n")
        await writer.start_tls(self._context, server_hostname=HOST)
        return reader, writer

    async def begin(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, path: str = "") -> None:
        fields = f"Host: {HOST}:{self._port}\r\nUser-Agent: bench\r\nAccept: */*\r\n"
        writer.write(f"GET /{path} HTTP/1.1\r\n{fields}\r\n".encode())
        head = await reader.readuntil(b"\r\n\r\n")
        if not head.startswith(b"HTTP/1.1 200"):
            raise RuntimeError(head.decode())

    async def rate(
        self, connections: int, reconnect: bool, group: str | None, seconds: float
    ) -> tuple[int, float]:
        """`group` is the one key exchange to offer. Without it, the host's OpenSSL settings choose."""
        if group:
            self._context.set_ecdh_curve(group)

        async def work() -> int:
            count, streams = 0, None
            while time.perf_counter() < start + seconds:
                streams = streams or await self.connect()
                await self.begin(*streams)
                if await streams[0].readexactly(len(_BODY)) != _BODY:
                    raise RuntimeError("the body changed")
                count += 1
                if reconnect:
                    streams[1].close()
                    streams = None
            return count

        start = time.perf_counter()
        counts = await asyncio.gather(*(work() for _ in range(connections)))
        return sum(counts), time.perf_counter() - start

    async def rate_http2(self, streams: int, seconds: float) -> tuple[int, float]:
        """Keeps so many requests open on one connection. Only an answer of 200 has the body."""
        self._context.set_alpn_protocols(["h2"])
        reader, writer = await self.connect()
        writer.write(http2.PREFACE)
        peer, bodies, numbers = http2.Peer(reader, writer), {}, itertools.count(1, 2)
        pseudo = (
            (":method", "GET"),
            (":scheme", "https"),
            (":authority", f"{HOST}:{self._port}"),
            (":path", "/"),
        )

        def begin() -> None:
            bodies[stream := next(numbers)] = b""
            peer.head(stream, (*pseudo, ("user-agent", "bench"), ("accept", "*/*")), http2.END_STREAM)

        count, start = 0, time.perf_counter()
        for _ in range(streams):
            begin()
        async for kind, flags, stream, payload in peer.frames():
            if kind in (http2.RST_STREAM, http2.GOAWAY):
                break
            if kind == http2.DATA:
                bodies[stream] += payload
            if kind in (http2.DATA, http2.HEADERS) and flags & http2.END_STREAM:
                if bodies.pop(stream) != _BODY:
                    raise RuntimeError("the body changed")
                count += 1
                if time.perf_counter() < start + seconds:
                    begin()
                elif not bodies:
                    return count, time.perf_counter() - start
        raise RuntimeError("the proxy ended a stream or the connection")

    async def download(self, mebibytes: int, stall_s: float) -> float:
        """Stalls first, so that a proxy without back pressure would swell. Returns MiB a second."""
        reader, writer = await self.connect()
        await self.begin(reader, writer, str(mebibytes))
        await asyncio.sleep(stall_s)
        start = time.perf_counter()
        for _ in range(mebibytes):
            if await reader.readexactly(1 << 20) != _MEBIBYTE:
                raise RuntimeError("the body changed")
        return mebibytes / (time.perf_counter() - start)


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        uvloop.run(serve(sys.argv[2]))
    else:
        target, arguments = json.loads(sys.argv[2])
        print(json.dumps(uvloop.run(getattr(_Client(*target), sys.argv[1])(*arguments))))
