"""The server and the client of the gateway's benchmark, each a process. They do as little as they can."""

import asyncio
import json
import ssl
import sys
import time

import uvloop

HOST = "localhost"
CREDENTIAL = "bench-0123456789abcdef0123456789abcdef"
_BODY = b'{"id": 1, "text": "' + b"some words " * 90 + b'"}\n'
_MEBIBYTE = (_BODY * 1100)[: 1 << 20]


def _head(status: str, length: int) -> bytes:
    return f"HTTP/1.1 {status}\r\nContent-Type: application/json\r\nContent-Length: {length}\r\n\r\n".encode()


async def serve(bundle: str) -> None:
    """Answers 200 only to requests that carry the credential, so a proxy cannot skip its work."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(bundle)
    small = _head("200 OK", len(_BODY)) + _BODY

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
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

    async def rate(self, connections: int, seconds: float, reconnect: bool) -> float:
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
        return sum(counts) / (time.perf_counter() - start)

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
        print(uvloop.run(getattr(_Client(*target), sys.argv[1])(*arguments)))
