"""A web server that records each request, and repeats credentials in every way that it can."""

import base64
import gzip
import hashlib
import json
import os
import subprocess
from http.server import SimpleHTTPRequestHandler
from typing import NamedTuple
from urllib.parse import quote


class Seen(NamedTuple):
    host: str
    method: str
    path: str
    headers: object
    body: bytes


class Site(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def __init__(self, request, peer, server):
        self.world = server.world
        super().__init__(request, peer, server, directory=self.world.files)

    def log_message(self, *_):
        pass

    def _serve(self):
        self.body = self._read_body()
        self.world.requests.append(
            Seen(self.headers["Host"], self.command, self.path, self.headers, self.body)
        )
        self.token = self.headers.get("Authorization", "none")
        name = self.path.partition("?")[0].split("/")[1]
        if name.endswith(".git"):
            self._git()
        elif name and (self.world.files / name).exists():
            super().do_GET()
        else:
            getattr(self, f"page_{name}", self._plain)()

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = do_TRACE = _serve

    def _read_body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = bytearray()
        while size := int(self.rfile.readline().strip() or b"0", 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return bytes(body)

    def _reply(self, body, status=200, reason=None, **headers):
        self._begin(status, reason, Content_Length=len(body), **headers)
        if self.command != "HEAD":
            self.wfile.write(body)

    def _begin(self, status=200, reason=None, **headers):
        self.send_response(status, reason)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def _chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def _plain(self):
        self._reply(f"hello from {self.headers['Host']}\n".encode())

    def _git(self):
        path, _, query = self.path.partition("?")
        env = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(self.world.files),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REQUEST_METHOD": self.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
        }
        output = subprocess.run(["git", "http-backend"], input=self.body, env=env, capture_output=True).stdout
        head, _, body = output.partition(b"\r\n\r\n")
        self._reply(body, **dict(line.split(": ", 1) for line in head.decode().split("\r\n")))

    def page_digest(self):
        self._reply(hashlib.sha256(self.body).hexdigest().encode())

    def page_echo(self):
        self._reply(f"[{self.token}]".encode(), reason=self.token, X_Echo=self.token)

    def page_earlier(self):
        self._reply(" ".join(str(seen.headers["Authorization"]) for seen in self.world.requests).encode())

    def page_encoded(self):
        raw = self.token.encode()
        forms = [json.dumps(self.token), quote(self.token, safe=""), raw.hex()]
        self._reply("\n".join(forms + [base64.b64encode(b"x" * n + raw).decode() for n in range(3)]).encode())

    def page_gzip(self):
        self._reply(gzip.compress(b"[") + gzip.compress(f"{self.token}]".encode()), Content_Encoding="gzip")

    def page_brotli(self):
        self._reply(self.token.encode()[::-1], Content_Encoding="br")

    def page_wide(self):
        self._reply(self.token.encode("utf-16"), Content_Type="text/plain; charset=UTF-16")

    def page_range(self):
        if self.headers["Range"] or "?always" in self.path:
            self._reply(self.token[7:15].encode(), 206, Content_Range="bytes 7-14/*")
        else:
            self.page_echo()

    def page_drip(self):
        self._begin(Transfer_Encoding="chunked")
        for letter in f"[{self.token}]".encode():
            self._chunk(bytes([letter]))
        self.wfile.write(f"0\r\nX-Trailer: {self.token}\r\n\r\n".encode())

    def page_garbage(self):
        self.wfile.write(f"{self.token}\r\n\r\n".encode())

    def page_events(self):
        self._begin(Transfer_Encoding="chunked", Content_Type="text/event-stream")
        self._chunk(b"data: first\n\n")
        self.world.release.wait(60)
        self._chunk(b"data: second\n\n")
        self._chunk(b"")

    def page_once(self):
        """Hangs up the first time, as a server does that has just given up an idle connection."""
        if [seen.path for seen in self.world.requests].count(self.path) == 1:
            self.close_connection = True
        else:
            self._plain()

    def page_redirect(self):
        self._reply(b"", 307, Location=f"https://{self.path.partition('?')[2]}/landed")

    def page_unframed(self):
        self._begin(Connection="close")
        self.wfile.write(b"until the end")

    def page_short(self):
        self._begin(Transfer_Encoding="chunked", Connection="close")
        self._chunk(b"only a part\n")

    def page_zeros(self):
        mebibytes = int(self.path.partition("?")[2])
        self._begin(Content_Length=mebibytes << 20)
        for _ in range(mebibytes):
            self.wfile.write(bytes(1 << 20))
