"""The process behind `Proxy`. It takes calls on its standard input, and ends when that closes."""

import contextlib
import pickle
import random
import re
import socket
import sys
import threading
import time
from dataclasses import dataclass

BLOCK_BYTES = 256 * 1024
ERROR_CODES = {
    403: "AccessDenied",
    404: "NoSuchBucket",
    409: "ConditionalRequestConflict",
    500: "InternalError",
    501: "NotImplemented",
    503: "SlowDown",
}


@dataclass
class Fault:
    kind: str
    method: str | None
    path: str
    skip: int
    times: int | None
    seconds: float
    one_in: int = 1


@dataclass
class Exchange:
    method: str
    path: str
    start: float
    status: int = 0
    sent: int = 0
    received: int = 0
    end: float | None = None


class Peer:
    """One end of an HTTP/1.1 connection."""

    def __init__(self, connection):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self.send = connection.sendall
        self._reader = connection.makefile("rb")

    def close(self):
        self._reader.close()
        self.socket.close()

    def read_head(self):
        first, headers = self._read_line(), {}
        while line := self._read_line():
            name, _, value = line.partition(":")
            headers[name.lower()] = value.strip()
        return first, headers

    def send_head(self, first, headers):
        lines = [first, *(f"{name}: {value}" for name, value in headers.items()), "", ""]
        self.send("\r\n".join(lines).encode("latin-1"))

    def read_body(self, headers):
        """Yield blocks of the body. A chunked one is read whole, and `headers` then give its length."""
        if headers.pop("transfer-encoding", None):
            chunks = []
            while size := int(self._read_line().partition(";")[0], 16):
                chunks.append(self._reader.read(size + 2)[:-2])
            while self._read_line():
                pass
            body = b"".join(chunks)
            headers["content-length"] = str(len(body))
            return iter([body] if body else [])
        return self._read_blocks(int(headers.get("content-length", 0)))

    def _read_blocks(self, left):
        while left:
            block = self._reader.read(min(left, BLOCK_BYTES))
            if not block:
                raise ConnectionResetError
            left -= len(block)
            yield block

    def _read_line(self):
        line = self._reader.readline()
        if not line:
            raise ConnectionResetError
        return line.decode("latin-1").rstrip("\r\n")


class Relay:
    def __init__(self, upstream_port):
        self._upstream = ("127.0.0.1", upstream_port)
        self._lock = threading.Lock()
        self._listener = socket.socket()
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._acceptor = None
        self._clients = set()
        self._faults = []
        self._chance = random.Random(0)
        self._healed = threading.Event()
        self._exchanges = []
        self._delay_s, self._bytes_per_s, self._link_free_at = 0.0, None, 0.0

    def bind(self, port):
        try:
            self._listener.bind(("127.0.0.1", port))
        except OSError:
            return False
        return True

    def shape(self, delay_s, bytes_per_s):
        self._delay_s, self._bytes_per_s = delay_s, bytes_per_s

    def inject(self, *fields):
        with self._lock:
            self._faults.append(Fault(*fields))

    def stall(self, one_in, seconds, seed):
        self._chance.seed(seed)
        self.inject("stall", None, "", 0, None, seconds, one_in)

    def refuse(self):
        if self._acceptor:
            # Unlike closing, this keeps the port ours.
            self._listener.shutdown(socket.SHUT_RDWR)
            self._acceptor.join()
            self._acceptor = None
        for client in list(self._clients):
            with contextlib.suppress(OSError):
                client.socket.shutdown(socket.SHUT_RDWR)

    def heal(self):
        with self._lock:
            self._faults.clear()
            self._healed.set()
            self._healed = threading.Event()
        if not self._acceptor:
            self._listener.listen(512)
            self._acceptor = threading.Thread(target=self._accept, daemon=True)
            self._acceptor.start()

    def take(self):
        with self._lock:
            taken, self._exchanges = self._exchanges, []
        now = time.monotonic()
        return [(e.method, e.path, e.status, e.sent, e.received, e.start, e.end or now) for e in taken]

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = Peer(self._listener.accept()[0])
                self._clients.add(client)
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client):
        with (
            contextlib.suppress(OSError),
            contextlib.closing(client),
            contextlib.closing(Peer(socket.create_connection(self._upstream))) as server,
        ):
            while self._exchange(client, server):
                pass
        self._clients.discard(client)

    def _exchange(self, client, server):
        """Relay one request and its answer. Return whether the connection goes on."""
        first, headers = client.read_head()
        method, path, _ = first.split(" ")
        exchange = Exchange(method, path, time.monotonic())
        with self._lock:
            self._exchanges.append(exchange)
            fault, healed = self._choose_fault(method, path), self._healed
        kind = fault.kind if fault else ""
        try:
            if headers.pop("expect", None):
                time.sleep(self._delay_s)
                client.send(b"HTTP/1.1 100 Continue\r\n\r\n")
            time.sleep(self._delay_s)
            if kind == "reject-chunked" and uses_trailers(headers):
                kind = "501"
            body = client.read_body(headers)
            if kind == "stall":
                # Holding the whole request lets it land after its sender has given up.
                body = list(body)
                healed.wait(fault.seconds)
            if kind == "reset":
                return False
            if kind.isdigit():
                exchange.sent = sum(map(len, body))
                exchange.status, exchange.end = int(kind), time.monotonic()
                send_error(client, method, int(kind))
                return True
            if kind == "ignore-conditions":
                drop_conditions(method, path, headers)
            server.send_head(first, headers)
            for block in body:
                self._pace(len(block))
                exchange.sent += len(block)
                server.send(block)
            return self._answer(client, server, exchange, kind)
        finally:
            exchange.end = exchange.end or time.monotonic()

    def _answer(self, client, server, exchange, kind):
        first, headers = server.read_head()
        if kind == "lost-reply":
            return False
        exchange.status = int(first.split(" ")[1])
        body = iter(()) if exchange.method == "HEAD" else server.read_body(headers)
        if kind == "short-body":
            whole = b"".join(body)
            body = [whole[: len(whole) // 2]]
        # The end is stamped before each send: after the last, the client may already have asked again.
        exchange.end = time.monotonic()
        client.send_head(first, headers)
        for block in body:
            self._pace(len(block))
            exchange.received += len(block)
            exchange.end = time.monotonic()
            client.send(block)
        return kind != "short-body" and headers.get("connection") != "close"

    def _choose_fault(self, method, path):
        for fault in self._faults:
            if fault.times == 0 or fault.method not in (None, method) or not re.search(fault.path, path):
                continue
            if self._chance.randrange(fault.one_in):
                continue
            if fault.skip:
                fault.skip -= 1
                continue
            if fault.times is not None:
                fault.times -= 1
            return fault
        return None

    def _pace(self, size):
        """Wait until the one link that all connections share has carried `size` more bytes."""
        if not self._bytes_per_s:
            return
        now = time.monotonic()
        with self._lock:
            # Two milliseconds of credit make up for sleeps that wake late.
            done_at = max(self._link_free_at, now - 0.002) + size / self._bytes_per_s
            self._link_free_at = done_at
        if done_at > now:
            time.sleep(done_at - now)


def uses_trailers(headers):
    return (
        "aws-chunked" in headers.get("content-encoding", "")
        or "transfer-encoding" in headers
        or any(
            name.startswith(("x-amz-trailer", "x-amz-checksum-", "x-amz-sdk-checksum")) for name in headers
        )
    )


def send_error(client, method, status):
    body = f"<Error><Code>{ERROR_CODES[status]}</Code><Message>Injected</Message></Error>".encode()
    client.send_head(f"HTTP/1.1 {status} Injected", {"content-length": len(body)})
    if method != "HEAD":
        client.send(body)


def drop_conditions(method, path, headers):
    """The conditions are signed, so the request is signed again with the test server's key."""
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    class Signer(S3SigV4Auth):
        def payload(self, request):
            return "UNSIGNED-PAYLOAD"

    for name in ("if-match", "if-none-match", "authorization", "x-amz-date", "x-amz-content-sha256"):
        headers.pop(name, None)
    request = AWSRequest(method, f"http://{headers['host']}{path}", headers)
    Signer(Credentials("test", "testsecret"), "s3", "us-east-1").add_auth(request)
    headers.update({name.lower(): value for name, value in request.headers.items()})


def main():
    relay = Relay(int(sys.argv[1]))
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            name, *arguments = pickle.load(sys.stdin.buffer)
            pickle.dump(getattr(relay, name)(*arguments), sys.stdout.buffer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
