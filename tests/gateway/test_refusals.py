"""What must not get through. The servers record, and each test shows that they do."""

import socket

import pytest

from gateway.policy.addresses import placeholder
from tests.gateway.rig import ask, eventually, is_closed, read_reply, send
from tests.gateway.world import BANNER_PORT, FORBIDDEN, INTERNAL, NODE, RESOLVER, SHARED


@pytest.fixture
def client(rig):
    return rig.client(allowOut=["allowed.test"])


def test_a_denied_request_says_which_rule_refused_it(client, world):
    reply = client.https("forbidden.test", "/x?query")
    assert (reply.status, reply.rule) == (403, "not in allowOut")
    assert reply.reason.startswith('Egress rule "not in allowOut" refused GET forbidden.test:443/x')
    assert reply.body.decode().strip() == reply.reason
    assert not world.connections and not world.queries
    client.update(allowOut=["forbidden.test"])
    assert client.https("forbidden.test").status == 200
    assert world.connections == [(FORBIDDEN, 443)] and world.queries == ["forbidden.test"]


def test_a_refused_upload_still_hears_why(client):
    assert client.https("forbidden.test", "/", "PUT", body=bytes(8 << 20)).rule == "not in allowOut"


def test_an_allowed_name_sent_to_a_forbidden_address_goes_to_the_allowed_server(client, world):
    assert ask(client.tls("allowed.test", FORBIDDEN), "allowed.test").status == 200
    assert ask(client.tcp(FORBIDDEN, 80), "allowed.test").status == 200
    assert world.connections == [(SHARED, 443), (SHARED, 80)]


def test_a_forbidden_site_on_the_same_address(client, world):
    for address in (SHARED, client.lookup("allowed.test")):
        assert ask(client.tls("neighbour.test", address), "neighbour.test").status == 403
        assert ask(client.tls("neighbour.test", address), "allowed.test").status in (403, 421)
        assert ask(client.tls("allowed.test", address), "neighbour.test").status == 421
        assert ask(client.tcp(address, 80), "neighbour.test").status == 403
        for kept in (client.tls("allowed.test", address), client.tcp(address, 80)):
            assert ask(kept, "allowed.test").status == 200
            assert ask(kept, "neighbour.test").status == 421
    assert world.hosts_reached() == {"allowed.test"}
    client.update(allowOut=["neighbour.test"])
    client.https("neighbour.test")
    assert "neighbour.test" in world.hosts_reached()


def test_no_server_name_and_other_protocols(client, world):
    for address in (SHARED, client.lookup("allowed.test")):
        assert ask(client.tls(address, address), "allowed.test").status == 403
        for opening in (b"SSH-2.0-x\r\n", b"\x16\x03\x01\x00\x01\x02"):
            connection = client.tcp(address, BANNER_PORT)
            connection.sendall(opening)
            assert is_closed(connection)
    assert not world.connections


@pytest.mark.parametrize("host", ["3405803796", "0xcb.0.0x71.20", "0313.0.0161.024", "[::ffff:203.0.113.20]"])
def test_odd_spellings_of_an_address_are_addresses(rig, world, host):
    client = rig.client(egressRules=[{"action": "allow", "hosts": ["*"]}])
    assert ask(client.tcp(FORBIDDEN, 80), host).status == 403
    assert not world.connections and not world.queries


def test_rebinding(rig, world):
    client = rig.client(allowOut=["rebind.test"])
    assert client.https("rebind.test").status == 200
    world.names["rebind.test"] = INTERNAL
    reply = client.https("rebind.test")
    assert (reply.status, reply.rule) == (403, "allow_private")
    world.names["rebind.test"] = f"{INTERNAL},{SHARED}"
    assert client.https("rebind.test").status == 200
    assert (INTERNAL, 443) not in world.connections
    rig.set_policy(private=[INTERNAL])
    world.names["rebind.test"] = INTERNAL
    assert client.https("rebind.test").status == 200
    assert world.connections[-1] == (INTERNAL, 443)


def test_an_open_sandbox_reaches_neither_closed_ranges_nor_its_node(rig, world):
    client = rig.client()
    with world.node.call(socket.create_server, (NODE, 0)) as service:
        service.settimeout(30)
        port = service.getsockname()[1]
        assert b"this node's own address" in ask(client.tcp(NODE, port), NODE).body
        assert ask(client.tcp(client.lookup("node.test"), port), "node.test").rule == "allow_private"
        assert client.https("internal.test").rule == "allow_private"
        assert not world.connections
        rig.set_policy(private=[NODE])
        send(client.tcp(NODE, port), NODE, "/opened")
        with service.accept()[0] as first:
            assert first.recv(100).startswith(b"GET /opened")


def test_no_query_for_a_name_that_is_not_allowed_leaves_the_gateway(client, world):
    drain = world.wiretap()
    for server in (RESOLVER, FORBIDDEN):
        for kind in ("A", "TXT", "AAAA", "ANY"):
            for name in ("leaked.forbidden.test", "leaked.allowed.test", r"leaked\.allowed.test"):
                client.query(name, kind, server)
        client.query("leaked.forbidden.test", "TXT", server, tcp=True)
    client.update(allowOut=[])
    assert client.query("leaked.test").rcode().name == "REFUSED"
    client.update()
    client.query("control.test")
    wire = drain()
    assert b"control" in wire and b"leaked" not in wire


def test_a_sandbox_without_internet_access_fails_at_once(rig, world):
    client = rig.client(allow_internet_access=False)
    response = client.query("allowed.test", use_edns=0)
    assert response.rcode().name == "REFUSED" and "allow_internet_access" in response.options[0].text
    assert is_closed(client.tcp(SHARED, 443))
    assert [line["rule"] for line in client.audit(action="deny")] == ["allow_internet_access"] * 2
    assert not world.connections


def test_the_operator_bounds_what_a_sandbox_is_granted(rig, world):
    passthrough = [{"action": "allow", "hosts": ["allowed.test"], "passthrough": True}]
    networks = {}, {"allowOut": ["0.0.0.0/0", "forbidden.test"]}, {"egressRules": passthrough}
    clients = [rig.client(**network) for network in networks]
    rig.set_policy('[[bounds]]\naction = "allow"\nhosts = ["allowed.test"]\nmethods = ["GET"]')
    for client in clients:
        assert client.https("allowed.test").status == 200
        assert client.https("allowed.test", method="POST").rule == "bounds"
        assert client.https("forbidden.test").status == 403
        assert ask(client.tls(SHARED, SHARED), SHARED).status == 403
    assert {(request.host, request.method) for request in world.requests} == {("allowed.test", "GET")}
    assert set(world.queries) == {"allowed.test"}


def test_a_sandbox_is_known_by_where_it_connects(rig, client):
    other = rig.client(allowOut=["forbidden.test"])
    assert other.https("forbidden.test").status == 200
    assert client.https("forbidden.test", headers={"E2b-Sandbox-Id": other.id}).status == 403


HOST = b"Host: allowed.test\r\n"
POST = b"POST / HTTP/1.1\r\n" + HOST


@pytest.mark.slow
@pytest.mark.parametrize(
    "raw",
    [
        POST + b"Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        POST + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\nab",
        POST + b"Content-Length: 1\r\nContent-Length: 1\r\n\r\na",
        POST + b"Content-Length: 1, 1\r\n\r\na",
        POST + b"Content-Length: +1\r\n\r\na",
        POST + b"Content-Length : 1\r\n\r\na",
        POST + b"Content_Length: 1\r\n\r\n",
        POST + b"Transfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
        POST + b"Transfer-Encoding:\r\n chunked\r\n\r\n0\r\n\r\n",
        POST + b"Transfer-Encoding: chunked\r\n\r\nzz\r\n\r\n",
        POST + b"X: a\nY: b\r\n\r\n",
        POST + b"X: a\rHost: neighbour.test\r\n\r\n",
        POST + b"Host: neighbour.test\r\n\r\n",
        b"POST / HTTP/1.0\r\n" + HOST + b"Transfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        b"GET / HTTP/1.0\r\n\r\n",
        b"GET / HTTP/1.1\r\nHost: allowed.test@neighbour.test\r\n\r\n",
        b"GET https://neighbour.test/ HTTP/1.1\r\n" + HOST + b"\r\n",
        b"CONNECT neighbour.test:443 HTTP/1.1\r\n" + HOST + b"\r\n",
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
    ],
)
def test_ambiguous_http_is_refused(client, world, raw):
    connection = client.tls("allowed.test")
    connection.sendall(raw)
    assert read_reply(connection).status == 400
    assert not world.requests


def test_headers_that_would_reroute_or_upgrade_are_left_out(client, world):
    headers = {"X-Forwarded-Host": "neighbour.test", "X-Original-URL": "/admin", "Upgrade": "h2c"}
    client.https("allowed.test", headers={**headers, "Connection": "Upgrade, Host", "X-Kept": "1"})
    assert world.requests[0].headers.keys() == ["Host", "X-Kept"]


def test_methods_and_paths(rig, world):
    rule = {"action": "allow", "hosts": ["allowed.test"], "methods": ["get"], "paths": ["/public/*"]}
    client = rig.client(egressRules=[rule])
    for path in ("/private", "/public/../private", "/public/%2e%2e/private", "/private?/public/x"):
        assert client.https("allowed.test", path).status == 403
    assert client.https("allowed.test", "/public/a", "DELETE").status == 403
    assert (
        client.https("allowed.test", "/public/a", headers={"X-HTTP-Method-Override": "DELETE"}).status == 403
    )
    assert client.https("allowed.test", "/public/a%20b?../x").status == 200
    assert [request.path for request in world.requests] == ["/public/a%20b?../x"]


def test_connections_are_limited_for_each_sandbox(rig):
    rig.set_policy("[limits]\nconnections = 3")
    greedy, other = rig.client(allowOut=["allowed.test"]), rig.client(allowOut=["allowed.test"])
    held = [greedy.tls("allowed.test") for _ in range(3)]
    assert is_closed(greedy.tcp(str(placeholder("allowed.test")), 443))
    assert greedy.audit()[-1]["rule"] == "limits.connections"
    assert other.https("allowed.test").status == 200
    held[0].close()

    def served():
        try:
            return greedy.https("allowed.test").status == 200
        except OSError:
            return False

    eventually(served)


@pytest.mark.parametrize(
    "headers", [{"X": "x" * 66000}, {"X": "x" * 900_000}, {f"X{n}": 1 for n in range(300)}]
)
def test_heads_are_limited(client, world, headers):
    reply = client.https("allowed.test", headers=headers)
    assert (reply.status, reply.rule) == (431, "limits.header_bytes")
    assert not world.requests
    assert client.https("allowed.test", headers={"X": "x" * 60000}).status == 200


def test_junk_on_the_dns_port_is_ignored(client):
    with client.netns.socket(socket.AF_INET, socket.SOCK_DGRAM) as junk:
        for data in (b"", b"\0" * 12, b"\xff" * 1400, b"\0\0\0\0\0\1\0\0\0\0\0\0\xc0\x0c\0\1\0\1"):
            junk.sendto(data, (RESOLVER, 53))
    assert client.https("allowed.test").status == 200
