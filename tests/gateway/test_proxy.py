"""What must work through the gateway."""

import hashlib
import http.client
import os
import socket
import ssl

import pytest
from websockets.sync.client import connect

from tests.gateway.rig import ask, eventually, is_closed, read_reply, send
from tests.gateway.world import BANNER_PORT, FORBIDDEN, SHARED, WEBSOCKET_PORT

TCP_REPAIR = 19


def intercepted(rig, connection):
    issuer = ssl.PEM_cert_to_DER_cert(rig.egress.ca_pem)
    return connection.getpeercert()["issuer"][0][0][1].encode() in issuer


def test_a_name_rule_intercepts_and_keeps_both_connections_alive(rig, world):
    connection = rig.client(allowOut=["allowed.test"]).tls("allowed.test")
    assert intercepted(rig, connection)
    for method in ("GET", "HEAD", "DELETE", "GET"):
        reply = ask(connection, "allowed.test", method=method)
        assert (reply.status, reply.body) == (200, b"" if method == "HEAD" else b"hello from allowed.test\n")
    assert world.connections == [(SHARED, 443)]


def test_with_no_options_public_addresses_are_passed_through_and_logged(rig):
    client = rig.client()
    assert client.lookup("forbidden.test") == FORBIDDEN
    connection = client.tls("forbidden.test")
    assert not intercepted(rig, connection)
    assert ask(connection, "forbidden.test").status == 200
    line = client.audit()[-1]
    assert (line["action"], line["address"], line["claimed"]) == ("allow", FORBIDDEN, "forbidden.test")
    assert client.query("allowed.test", "TXT").answer[0][0].strings == (b"some text",)
    assert client.query("missing.test").rcode().name == "NXDOMAIN"


def test_plain_http_wildcards_and_international_names(rig):
    client = rig.client(allowOut=["*.wild.test", "Bücher.test."])
    assert client.http("a.wild.test").body == b"hello from a.wild.test\n"
    assert client.https("xn--bcher-kva.test").status == 200
    assert client.https("wild.test").status == 403


@pytest.mark.parametrize("host", ["ALLOWED.test", "allowed.test.", "allowed.test:443", "Allowed.Test.:0443"])
def test_host_is_sent_on_in_the_form_that_was_checked(rig, world, host):
    assert ask(rig.client(allowOut=["allowed.test"]).tls("aLLowed.test"), host).status == 200
    assert world.requests[0].host == ("allowed.test:443" if ":" in host else "allowed.test")


def test_uploads_and_downloads_arrive_whole(rig):
    connection = rig.client(allowOut=["allowed.test"]).tls("allowed.test")
    body = os.urandom(5_000_000)
    digest = hashlib.sha256(body).hexdigest().encode()
    assert ask(connection, "allowed.test", "/digest", "PUT", body=body).body == digest

    send(
        connection,
        "allowed.test",
        "/digest",
        "POST",
        {"Transfer-Encoding": "chunked", "Expect": "100-continue"},
    )
    assert connection.recv(100).startswith(b"HTTP/1.1 100 ")
    connection.sendall(b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body))
    assert read_reply(connection).body == digest
    assert ask(connection, "allowed.test", "/zeros?20").body == bytes(20 << 20)


def test_a_download_arrives_whole_when_the_connection_closes_after_it(rig):
    client = rig.client(allowOut=["allowed.test"])
    for fetch in (client.http, client.https):
        assert fetch("allowed.test", "/zeros?8", headers={"Connection": "close"}).body == bytes(8 << 20)


def test_events_pass_before_the_response_ends(rig, world):
    connection = rig.client(allowOut=["allowed.test"]).tls("allowed.test")
    send(connection, "allowed.test", "/events")
    response = http.client.HTTPResponse(connection)
    response.begin()
    assert response.read(13) == b"data: first\n\n"
    world.release.set()
    assert response.read() == b"data: second\n\n"


def test_a_server_that_closes_is_dialled_again_and_one_that_breaks_off_shows(rig):
    connection = rig.client(allowOut=["allowed.test"]).tls("allowed.test")
    assert ask(connection, "allowed.test", "/unframed").body == b"until the end"
    with pytest.raises((http.client.IncompleteRead, ConnectionError)):
        ask(connection, "allowed.test", "/short")


def test_pipelined_requests_and_a_first_request_in_pieces(rig):
    client = rig.client(allowOut=["allowed.test"])
    connection = client.tcp(client.lookup("allowed.test"), 80)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for byte in b"GET / HTTP/1.1\r\nHost: allowed.test\r\n":
        connection.sendall(bytes([byte]))
    connection.sendall(b"\r\nGET / HTTP/1.0\r\nHost: allowed.test\r\n\r\n")
    assert connection.makefile("rb").read().count(b"hello from allowed.test") == 2


def test_websocket(rig):
    client = rig.client(allowOut=["allowed.test"])
    connection = client.tcp(client.lookup("allowed.test"), WEBSOCKET_PORT)
    with connect(f"wss://allowed.test:{WEBSOCKET_PORT}/", sock=connection, ssl=rig.trust) as websocket:
        assert websocket.recv(30) == "none"
        message = os.urandom(300_000)
        websocket.send(message)
        assert websocket.recv(30) == message


def test_an_address_rule_carries_any_protocol_with_half_close(rig):
    connection = rig.client(allowOut=[SHARED]).tcp(SHARED, BANNER_PORT)
    assert connection.recv(100) == b"hello\n"
    connection.sendall(b"ping\n")
    connection.shutdown(socket.SHUT_WR)
    assert connection.makefile("rb").read() == b"ping\nbye\n"


def test_an_address_rule_with_methods_is_read_as_http(rig, world):
    client = rig.client(egressRules=[{"action": "allow", "cidrs": [SHARED], "methods": ["GET"]}])
    assert ask(client.tls(SHARED, SHARED), SHARED).status == 200
    assert ask(client.tls(SHARED, SHARED), SHARED, method="POST").status == 403
    assert [request.method for request in world.requests] == ["GET"]


def test_passthrough_shows_the_real_certificate_and_survives_a_move(make_rig):
    rules = [{"action": "allow", "hosts": ["allowed.test"], "passthrough": True}]
    first, second = make_rig(), make_rig()
    address = first.client(egressRules=rules).lookup("allowed.test")
    moved = second.client(egressRules=rules)
    connection = moved.tls("allowed.test", address)
    assert not intercepted(second, connection)
    assert ask(connection, "allowed.test").status == 200
    assert moved.tcp(address, BANNER_PORT).recv(100) == b"hello\n"
    assert ask(moved.tls("neighbour.test", address), "neighbour.test").status == 403


def test_an_answer_and_the_authority_hold_on_another_node(make_rig):
    first, second = make_rig(), make_rig()
    address = first.client(allowOut=["*.wild.test"]).lookup("a.wild.test")
    assert first.egress.ca_pem == second.egress.ca_pem
    assert (
        ask(second.client(allowOut=["*.wild.test"]).tls("a.wild.test", address), "a.wild.test").status == 200
    )


def test_failures_beyond_the_gateway_name_their_cause(rig, world):
    client = rig.client(allowOut=["allowed.test", "missing.test", "wrong-certificate.test"])
    assert b"missing.test does not exist" in client.https("missing.test").body
    reply = client.https("wrong-certificate.test")
    assert reply.status == 502 and b"certificate of wrong-certificate.test:443 is not valid" in reply.body
    assert b"cannot connect" in ask(client.tls("allowed.test", port=444), "allowed.test").body
    assert not world.requests


def test_a_client_that_distrusts_the_gateway_shows_in_the_audit_log(rig):
    client = rig.client(allowOut=["allowed.test"])
    pinned = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    with pytest.raises(ssl.SSLCertVerificationError):
        pinned.wrap_socket(client.tcp(SHARED, 443), server_hostname="allowed.test")
    (line,) = eventually(client.audit)
    assert line["host"] == "allowed.test" and "needs passthrough" in line["reason"]


def test_a_connection_from_before_a_resume_is_reset(rig):
    """The kernel's repair mode makes an open connection that the gateway has never seen."""
    with rig.client().netns.socket() as stale:
        stale.setsockopt(socket.IPPROTO_TCP, TCP_REPAIR, 1)
        stale.connect((SHARED, 443))
        stale.setsockopt(socket.IPPROTO_TCP, TCP_REPAIR, 0)
        stale.settimeout(30)
        with pytest.raises(ConnectionError):
            stale.sendall(b"more")
            stale.recv(1)


def test_a_change_of_options_applies_to_open_connections(rig):
    client = rig.client(allowOut=["allowed.test", "api.test", FORBIDDEN])
    kept, idle, streaming = client.tls("api.test"), client.tls("allowed.test"), client.tls("allowed.test")
    tunnel = client.tcp(FORBIDDEN, BANNER_PORT)
    assert tunnel.recv(100) == b"hello\n"
    assert ask(idle, "allowed.test").status == 200
    send(streaming, "allowed.test", "/events")
    response = http.client.HTTPResponse(streaming)
    response.begin()
    assert response.read(13) == b"data: first\n\n"

    client.update(allowOut=["api.test"])
    assert is_closed(tunnel)
    with pytest.raises((http.client.IncompleteRead, ConnectionError)):
        response.read()
    assert ask(idle, "allowed.test").status == 403
    assert ask(kept, "api.test").status == 200


def test_a_wrong_policy_file_leaves_the_old_policy(rig, caplog):
    client = rig.client()
    rig.set_policy('[[default]]\naction = "allow"\nhosts = ["allowed.test"]')
    rig.set_policy('[[default]]\naction = "permit"\nhosts = ["forbidden.test"]')
    assert "line 3: default rule 1: action must be allow, deny or ask" in caplog.text
    assert (client.https("allowed.test").status, client.https("forbidden.test").status) == (200, 403)


@pytest.mark.slow
def test_closed_links_leave_no_descriptor(rig):
    def use():
        client = rig.client(allowOut=["allowed.test"])
        assert ask(client.tls("allowed.test"), "allowed.test").status == 200
        client.tcp(SHARED, 443)
        client.close()

    use()
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(12):
        use()
    assert len(os.listdir("/proc/self/fd")) - before < 10
