"""A small internet of two namespaces with no route out: one for nodes, one for servers that record."""

import re
import selectors
import socket
import socketserver
import ssl
import threading
from contextlib import ExitStack, suppress
from http.server import ThreadingHTTPServer
from ipaddress import ip_address

import dns.message
import dns.rcode
import dns.rrset
from websockets.sync.server import serve as serve_websocket

from gateway.tls.authority import Authority
from tests.gateway import http2
from tests.gateway.netns import Netns
from tests.gateway.site import Site

NODE = "203.0.113.1"
SHARED = "203.0.113.10"
FORBIDDEN = "203.0.113.20"
RESOLVER = "203.0.113.53"
INTERNAL = "198.51.100.7"
BANNER_PORT = 2222
SOCKS_PORT = 1080
WEBSOCKET_PORT = 8443
HTTP2_PORT = 2443
PLAIN_HTTP2_PORT = 2080
SCRIPTED_PORT = 3080

NAMES = {
    "allowed.test": SHARED,
    "api.test": SHARED,
    "neighbour.test": SHARED,
    "a.wild.test": SHARED,
    "xn--bcher-kva.test": SHARED,
    "forbidden.test": FORBIDDEN,
    "internal.test": INTERNAL,
    "rebind.test": SHARED,
    "node.test": NODE,
}


class World:
    def __init__(self, folder):
        self.folder = folder
        self.files = folder / "files"
        self.files.mkdir(parents=True)
        self.authority = Authority.generate()
        self.ca_file = folder / "site-ca.pem"
        self.ca_file.write_text(self.authority.certificate_pem)
        self.release = threading.Event()
        self.reset()
        self._running = ExitStack()
        self.node, self.sites = Netns(), Netns()
        self.node.ip(
            f"link add wan type veth peer name wan netns {self.sites.path}",
            f"address add {NODE}/24 dev wan",
            "link set lo up",
            "link set wan up",
            f"route add {INTERNAL} dev wan",
        )
        addresses = (SHARED, FORBIDDEN, RESOLVER, INTERNAL)
        self.sites.ip(
            *(f"address add {one}/24 dev wan" for one in addresses), "link set wan up", "link set lo up"
        )
        self.sites.call(self._start)

    def reset(self):
        self.names = {**NAMES, "wrong-certificate.test": SHARED}
        self.requests = []
        self.connections = []
        self.queries = []
        self.proxied = []
        self.script, self.heard, self.progress = b"", [], 0
        self.release.clear()

    def policy(self, text="", private=()):
        """A policy file in which the servers' range, but not INTERNAL, counts as the public internet."""
        opened = ", ".join(f'"{one}"' for one in ("203.0.113.0/24", *private))
        upstream = f'[upstream]\nresolvers = ["{RESOLVER}"]\nca_file = "{self.ca_file}"\n'
        return f"version = 1\nallow_private = [{opened}]\n{text}\n{upstream}"

    def hosts_reached(self):
        return {request.host for request in self.requests}

    def wiretap(self):
        """Call the result for every byte that has reached the servers' namespace since."""
        tap = self.sites.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
        tap.setsockopt(socket.SOL_SOCKET, 33, 16 << 20)  # SO_RCVBUFFORCE
        tap.setblocking(False)

        def drain():
            frames = []
            with tap, suppress(BlockingIOError):
                while True:
                    frames.append(tap.recv(65536))
            return b"\n".join(frames)

        return drain

    def _start(self):
        bundle = self.folder / "site.pem"
        bundle.write_bytes(self.authority.issue(*NAMES, *map(ip_address, (SHARED, FORBIDDEN))))
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(bundle)
        context.num_tickets = 0
        http2_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        http2_context.load_cert_chain(bundle)
        http2_context.set_alpn_protocols(["h2"])
        for server in (
            _Server(self, HTTP2_PORT, http2.Site, http2_context),
            _Server(self, PLAIN_HTTP2_PORT, http2.Site),
            _Server(self, SCRIPTED_PORT, _Scripted),
            _Server(self, 80, Site),
            _Server(self, 443, Site, context),
            _Server(self, BANNER_PORT, _Banner),
            _Server(self, SOCKS_PORT, _Socks),
            _Server(self, SOCKS_PORT + 1, _Socks, context),
            _Resolver(self),
        ):
            self._running.enter_context(server)
            threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
            self._running.callback(server.shutdown)
        websocket = serve_websocket(_echo, "0.0.0.0", WEBSOCKET_PORT, ssl=context, max_size=None)
        threading.Thread(target=self._running.enter_context(websocket).serve_forever, daemon=True).start()

    def close(self):
        self.release.set()
        self._running.close()
        self.node.close()
        self.sites.close()


class _Server(ThreadingHTTPServer):
    request_queue_size = 128
    block_on_close = False

    def __init__(self, world, port, handler, context=None):
        self.world, self.context = world, context
        super().__init__(("0.0.0.0", port), handler)

    def server_bind(self):
        socketserver.TCPServer.server_bind(self)

    def finish_request(self, connection, peer):
        self.world.connections.append(connection.getsockname())
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError):
            if self.context:
                connection = self.context.wrap_socket(connection, server_side=True)
            with connection:
                super().finish_request(connection, peer)


class _Banner(socketserver.BaseRequestHandler):
    """Speaks first, echoes, and says goodbye after the client's half-close."""

    def handle(self):
        self.request.sendall(b"hello\n")
        while data := self.request.recv(65536):
            self.request.sendall(data)
        self.request.sendall(b"bye\n")


class _Scripted(socketserver.StreamRequestHandler):
    """Records one request's bytes, sends `world.script`, and closes."""

    def handle(self):
        heard = self._until(b"\r\n\r\n")
        if b"chunked" in heard:
            heard += self._until(b"0\r\n\r\n")
        elif (length := re.search(rb"Content-Length: (\d+)", heard)) and b"100-continue" not in heard:
            heard += self.rfile.read(int(length[1]))
        self.server.world.heard.append(heard)
        self.wfile.write(self.server.world.script)

    def _until(self, end):
        data = b""
        while not data.endswith(end) and (line := self.rfile.readline()):
            data += line
        return data


class _Socks(socketserver.StreamRequestHandler):
    """SOCKS5 for IPv4, with the one login `user` and `open sesame`."""

    def handle(self):
        read, write = self.rfile.read, self.wfile.write
        read(read(2)[1])
        write(b"\5\2")
        login = read(read(2)[1]), read(read(1)[0])
        write(b"\1" + bytes([refused := login != (b"user", b"open sesame")]))
        if refused:
            return
        request = read(10)
        target = socket.inet_ntoa(request[4:8]), int.from_bytes(request[8:])
        self.server.world.proxied.append(target)
        with socket.create_connection(target) as onward:
            write(b"\5\0\0\1" + bytes(6))
            ends = {self.request: onward, onward: self.request}
            with selectors.DefaultSelector() as selector:
                for end in ends:
                    selector.register(end, selectors.EVENT_READ)
                while data := (source := selector.select()[0][0].fileobj).recv(65536):
                    ends[source].sendall(data)


class _Resolver(socketserver.UDPServer):
    def __init__(self, world):
        self.world = world
        super().__init__((RESOLVER, 53), None)

    def finish_request(self, request, peer):
        query = dns.message.from_wire(request[0])
        question = query.question[0]
        name = question.name.to_text(omit_final_dot=True)
        self.world.queries.append(name)
        response = dns.message.make_response(query)
        answers = {"A": self.world.names.get(name), "TXT": '"some text"'}
        if answers["A"] is None:
            response.set_rcode(dns.rcode.NXDOMAIN)
        elif text := answers.get(question.rdtype.name):
            response.answer.append(
                dns.rrset.from_text(question.name, 0, "IN", question.rdtype, *text.split(","))
            )
        request[1].sendto(response.to_wire(), peer)


def _echo(websocket):
    """First repeats the Authorization header, split over two fragments."""
    token = websocket.request.headers.get("Authorization", "none")
    websocket.send([token[:12], token[12:]])
    for message in websocket:
        websocket.send(message)
