"""HTTP and WebSocket through the agent, to servers that the tests run on loopback."""

import contextlib
import socket
import ssl
import subprocess
import threading

import httpx
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect
from websockets.sync.server import serve

from tests.support.proxy import free_ports
from tests.support.service import eventually

SECRETS = {
    "X-Access-Token": "secret",
    "E2B-Traffic-Access-Token": "secret",
    "X-API-Key": "secret",
    "E2b-Sandbox-Id": "secret",
    "X-Snapbox-Peer": "secret",
}


@contextlib.contextmanager
def raw_server(behave, tls=None):
    """Serves one connection. Yields the header that routes to it."""

    def accept():
        with contextlib.suppress(OSError):
            connection = listener.accept()[0]
            if tls:
                connection = tls.wrap_socket(connection, server_side=True)
            with connection, connection.makefile("rb") as reader:
                behave(b"".join(iter(reader.readline, b"\r\n")), reader, connection.sendall)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=accept, daemon=True)
        thread.start()
        yield {"E2b-Sandbox-Port": str(listener.getsockname()[1])}
        thread.join(60)
        assert not thread.is_alive()


def echo_head(head, reader, send):
    send(b"HTTP/1.0 200 OK\r\nSet-Cookie: a=1\r\nSet-Cookie: b=2\r\nX-Snapbox-Peer: forged\r\n\r\n" + head)


def test_a_request_arrives_as_sent_but_for_tokens(front):
    with raw_server(echo_head) as route:
        response = front.http.get("/a%2Fb?q=%20", headers=SECRETS | route | {"Authorization": "Bearer app"})
    assert response.text.startswith("GET /a%2Fb?q=%20 HTTP/1.1\r\n")
    assert "\nAuthorization: Bearer app" in response.text and "\nUser-Agent: " in response.text
    assert "secret" not in response.text
    assert response.headers.get_list("set-cookie") == ["a=1", "b=2"]
    assert "x-snapbox-peer" not in response.headers


def test_the_host_can_be_masked(front):
    front.port_options["mask_host"] = "app.test:${PORT}"
    with raw_server(echo_head) as route:
        head = front.http.get("/", headers=route | {"Host": "public.test"}).text
    assert f"\nHost: app.test:{route['E2b-Sandbox-Port']}\r" in head
    assert "X-Forwarded-Host: public.test" in head


def test_a_port_may_speak_tls(front, tmp_path):
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=guest -keyout key -out cert"
    subprocess.run(request.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    front.port_options["https"] = True
    with raw_server(echo_head, tls) as route:
        assert front.http.get("/safe", headers=route).text.startswith("GET /safe ")


def test_both_bodies_stream(front):
    body = bytes(range(256)) * 20000
    first_seen = threading.Event()

    def behave(head, reader, send):
        whole = reader.read(len(body))
        send(b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 201 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n>\r\n")
        first_seen.wait(60)
        send(b"%x\r\n%s\r\n0\r\n\r\n" % (len(whole), whole))

    with raw_server(behave) as route, front.http.stream("PUT", "/", headers=route, content=body) as response:
        pieces = response.iter_bytes()
        assert (response.status_code, next(pieces)) == (201, b">")
        first_seen.set()
        assert b"".join(pieces) == body


def test_a_closed_port_is_named_as_the_sdk_expects(front):
    response = front.http.get("/", headers={"E2b-Sandbox-Port": str(free_ports(1)[0])})
    assert response.status_code == 502
    assert "port is not open" in response.json()["message"]


@pytest.mark.parametrize(
    ("opening", "repeated"),
    [
        (b"", b""),
        (b"not HTTP\r\n\r\n", b""),
        (b"HTTP/1.1 999 Odd\r\n\r\n", b""),
        (b"HTTP/1.1 200 OK\r\nOdd: a\x01b\r\n\r\n", b""),
        (b"HTTP/1.1 101 Unasked\r\n\r\n", b""),
        (b"HTTP/1.1 200 OK\r\n", b"Header: for ever\r\n"),
        (b"", b"HTTP/1.1 102 Processing\r\n\r\n"),
    ],
)
def test_a_server_that_misbehaves_gives_502(front, opening, repeated):
    def behave(head, reader, send):
        send(opening)
        while repeated:
            send(repeated * 100)

    with raw_server(behave) as route:
        assert front.http.get("/", headers=route).json()["code"] == 502


def test_a_body_cut_short_does_not_pass_for_whole(front):
    def behave(head, reader, send):
        send(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n")

    with raw_server(behave) as route, pytest.raises(httpx.RemoteProtocolError):
        front.http.get("/", headers=route)


def test_a_client_that_leaves_closes_the_guests_connection(front):
    def behave(head, reader, send):
        send(b"HTTP/1.1 200 OK\r\n\r\n")
        reader.read()

    with raw_server(behave) as route, front.http.stream("GET", "/", headers=route):
        pass
    eventually(lambda: not front.channel.open_streams)


@contextlib.contextmanager
def websocket_to(front, handler, **options):
    with serve(handler, "127.0.0.1", 0, max_size=None, **options) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        headers = SECRETS | {"E2b-Sandbox-Port": str(server.socket.getsockname()[1]), "Cookie": "a=1"}
        url = front.url.replace("http", "ws") + "/chat?room=1"
        with connect(url, additional_headers=headers, subprotocols=["one", "two"], max_size=None) as client:
            yield client


def test_websocket_messages_subprotocols_and_close_codes_cross(front):
    def handler(peer):
        assert peer.ping().wait(60)
        peer.send([peer.request.path, "\n", str(peer.request.headers)])
        peer.send(peer.recv())
        peer.send(peer.recv())
        peer.close(4001, "enough")

    with websocket_to(front, handler, subprotocols=["two"]) as client:
        handshake = client.recv(60)
        assert (client.subprotocol, handshake.split()[0]) == ("two", "/chat?room=1")
        assert "Cookie: a=1" in handshake
        assert "secret" not in handshake
        for message in ("snow 雪", bytes(range(256)) * 8000):
            client.send(message)
            assert client.recv(60) == message
        with pytest.raises(ConnectionClosed):
            client.recv(60)
        assert (client.close_code, client.close_reason) == (4001, "enough")


def test_a_clients_close_reaches_the_guest(front):
    codes = []

    def handler(peer):
        with contextlib.suppress(ConnectionClosed):
            peer.recv()
        codes.append(peer.protocol.close_rcvd.code)

    with websocket_to(front, handler) as client:
        client.close(4002)
        assert eventually(lambda: codes) == [4002]
    eventually(lambda: not front.channel.open_streams)


def test_an_oversized_message_from_the_guest_closes_the_websocket(front):
    def handler(peer):
        with contextlib.suppress(ConnectionClosed):
            peer.send(bytes(17 << 20))

    with websocket_to(front, handler) as client, pytest.raises(ConnectionClosed, match="1014"):
        client.recv(60)


def test_a_refused_handshake_keeps_its_status(front):
    with (
        pytest.raises(InvalidStatus, match="403"),
        websocket_to(front, None, process_request=lambda peer, request: peer.respond(403, "no")),
    ):
        pass
    with pytest.raises(InvalidStatus, match="502"):
        connect(
            front.url.replace("http", "ws"), additional_headers={"E2b-Sandbox-Port": str(free_ports(1)[0])}
        )
