"""A loopback HTTP server whose answers a test writes, for what a real S3 server will not do on request."""

import contextlib
import datetime
import ipaddress
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def reply(body=b"", status=200, **headers):
    fields = {"content-length": len(body), "etag": '"1"'} | {
        k.replace("_", "-"): v for k, v in headers.items()
    }
    lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    return f"HTTP/1.1 {status} Scripted\r\n{lines}\r\n".encode() + body


class Scripted(ThreadingHTTPServer):
    """`answer(request)` returns the bytes to send. `request.number` counts from 0."""

    request_queue_size = 128

    def __init__(self, answer, certificate=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer = answer
        self.requests = []
        self.connections = []
        self.ended = threading.Event()
        self.lock = threading.Lock()
        self.url = f"http{'s' if certificate else ''}://127.0.0.1:{self.server_port}"
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.ended.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass


class _Request:
    def __init__(self, handler, number):
        self.method, self.path, self.headers, self.number = (
            handler.command,
            handler.path,
            handler.headers,
            number,
        )
        self.handler = handler

    def body(self):
        return self.handler.rfile.read(int(self.headers.get("content-length", 0)))

    def then_close(self):
        self.handler.close_connection = True


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def handle(self):
        closed = threading.Event()
        self.server.connections.append(closed)
        with contextlib.suppress(OSError):
            super().handle()
        closed.set()

    def answer(self):
        with self.server.lock:
            self.server.requests.append(request := _Request(self, len(self.server.requests)))
        self.wfile.write(self.server.answer(request))

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = do_CONNECT = answer


def make_certificate(path):
    """A key and a certificate for 127.0.0.1 that is its own authority, in one file."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(address, critical=False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(secret + certificate.public_bytes(pem))
    return path
