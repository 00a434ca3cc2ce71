"""What curl and a server accept between them passes. Each case is also tried without the gateway."""

import gzip
import socket
import subprocess

import pytest

from tests.gateway.rig import ask, injecting, is_closed, read_reply, send
from tests.gateway.world import BANNER_PORT, FORBIDDEN, SCRIPTED_PORT, SHARED

pytestmark = pytest.mark.slow

URL = f"http://allowed.test:{SCRIPTED_PORT}"
OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"
BODY = b"Content-Length: 2\r\n\r\nhi"
GZIPPED = gzip.compress(b"hi")


@pytest.fixture
def client(rig):
    return rig.client(allowOut=["allowed.test"])


def direct(world, *arguments):
    command = [
        *world.node.prefix,
        "curl",
        "-qsS",
        "--noproxy",
        "*",
        "--connect-to",
        f"::{SHARED}:",
        *arguments,
    ]
    return subprocess.check_output(command, timeout=30)


def test_odd_requests_arrive_as_curl_sent_them(client, world):
    world.script = OK + BODY
    for arguments in [
        [f"{URL}/find?q=café"],
        ["-g", f'{URL}/a[1]/{{b}}|c^`"<>\\?x=%zz&y=100%'],
        ["--path-as-is", f"{URL}//a/../b;c=d/%2F"],
        [f"{URL}/?{'x' * 30000}"],
        ["--request-target", b"/caf\xe9#part", URL],
        ["-X", "OPTIONS", "--request-target", "*", URL],
        *(["-X", method, URL] for method in ("PROPFIND", "M-SEARCH", "get", "V2.GET")),
        ["-X", "GET", "-d", '{"query": 1}', URL],
        ["-X", "POST", URL],
        ["-d", "", URL],
        ["-H", "Transfer-Encoding: chunked", "-d", "abc", URL],
        ["-H", "X-Empty;", "-H", "x_under: 1", "-H", "X.Dot: 1", "-H", "X-Twice: 1", "-H", "x-twice: 2", URL],
        ["-H", b"X-Bytes: caf\xe9 \x01\x7f\x0b\ttab", "-H", "X[0]: é", "-H", "Naïve: 1", URL],
        ["-H", "Expect: something", "-H", "TE: trailers", "-b", "a=" + "x" * 4000, "-r", "0-1", URL],
        ["--compressed", "-u", "me:pass", "-H", "X-HTTP-Method-Override;", URL],
    ]:
        world.heard.clear()
        assert client.curl(*arguments) == direct(world, *arguments) == b"hi"
        through, straight = (
            set(map(bytes.rstrip, heard.split(b"\r\n"))) - {b"Connection: close"} for heard in world.heard
        )
        assert through == straight


def test_odd_responses_give_curl_what_they_would_have(client, world):
    for world.script in [
        b"HTTP/1.1 200\r\n" + BODY,
        b"HTTP/1.1 999 Tr\xe8s  bien \r\n" + BODY,
        b"HTTP/1.0 200 OK\r\n\r\nuntil the end",
        b"HTTP/1.1 200 OK\nX: 1\nContent-Length: 2\n\nhi",
        OK + b"X: a\r\n\tfolded\r\nY : spaced\r\nBad Name: 1\r\nZ:\r\nV: caf\xe9\x01\r\nA[]: 1\r\n" + BODY,
        OK + b"Content-Length: 2\r\n" + BODY,
        OK + b"Content-Length: 002 \r\n\r\nhi and a surplus",
        OK + b"Transfer-Encoding: identity\r\n" + BODY,
        OK + b"Content-Length: 9\r\nTransfer-Encoding: Chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n",
        OK + b"Set-Cookie: a=" + b"x" * 50000 + b"\r\n" + b"X: 1\r\n" * 400 + BODY,
        CHUNKED + b"01;name=value\r\nh\r\n1 \r\ni\r\n000\r\nX-Sum: 1\r\n\r\n",
        CHUNKED + b"2\nhi\n0\n\n",
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n" + OK + BODY,
        b"HTTP/1.1 204 No Content\r\nContent-Length: 5\r\n\r\n",
        b"HTTP/1.1 304 Not Modified\r\nContent-Length: 5\r\n\r\n",
        b"HTTP/1.1 304 Not Modified\r\nTransfer-Encoding: chunked\r\n\r\n",
        OK + b"Content-Encoding: gzip\r\nContent-Length: %d\r\n\r\n%s" % (len(GZIPPED), GZIPPED),
        OK + b"Transfer-Encoding: gzip, chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (len(GZIPPED), GZIPPED),
    ]:
        arguments = ["--compressed", "-w", " %{http_code}", URL]
        expected = (
            direct(world, "--tr-encoding", *arguments)
            if b"gzip," in world.script
            else direct(world, *arguments)
        )
        for version in ("--http1.0", "--http1.1", "--http2"):
            assert client.curl(version, *arguments) == expected, (version, world.script[:200])


def test_hints_and_trailers_reach_the_guest_and_a_server_can_refuse_an_upload(client, world):
    world.script = b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n" + CHUNKED + b"0\r\nX-Sum: 1\r\n\r\n"
    shown = client.curl("-D-", URL)
    assert b"Link: </a>" in shown and b"X-Sum: 1" in shown
    world.script = b"HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n"
    connection = client.tcp(client.lookup("allowed.test"), SCRIPTED_PORT)
    send(connection, "allowed.test", "/", "PUT", {"Expect": "100-continue", "Content-Length": 10**9})
    assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_a_response_with_two_lengths_is_refused(client, world):
    for world.script in (OK + b"Content-Length: 1\r\n" + BODY, OK + b"Content-Length: -2\r\n\r\nhi"):
        assert b"the server's response is not HTTP" in client.curl(URL)


def test_requests_as_scripts_write_them(client, world):
    for raw in [
        b"GET /a HTTP/1.1\nHost:allowed.test\n\n",
        b"\r\nGET  /a  HTTP/1.1\r\nX: one\r\n two\r\nHost: allowed.test \r\n\r\n",
        b"GET http://allowed.test/a HTTP/1.1\r\nHost: allowed.test\r\n\r\n",
        b"GET /a HTTP/1.1\r\nX: %s\r\nHost: allowed.test\r\n\r\n" % (b"x" * 40000),
        b"PUT /a HTTP/1.1\r\nHost: allowed.test\r\nTransfer-Encoding: Chunked\r\n\r\n1;a=b\r\nx\r\n0\r\n\r\n",
    ]:
        connection = client.tcp(client.lookup("allowed.test"), 80)
        connection.sendall(raw)
        connection.shutdown(socket.SHUT_WR)
        assert read_reply(connection).status == 200, raw[:60]
    assert [seen.path for seen in world.requests] == ["/a"] * 5
    old = client.tcp(client.lookup("allowed.test"), 80)
    for _ in range(2):
        old.sendall(b"GET / HTTP/1.0\r\nHost: allowed.test\r\nConnection: Keep-Alive\r\n\r\n")
        assert read_reply(old).headers["Connection"] == "keep-alive"


def test_path_rules_see_unescaped_letters_and_refuse_a_fragment(rig):
    rule = {"name": "closed", "action": "deny", "hosts": ["allowed.test"], "paths": ["/café"]}
    client = rig.client(allowOut=["allowed.test"], egressRules=[rule])
    for path in ("/café", "/caf%C3%A9", "/café#x"):
        assert client.https("allowed.test", path).rule == "closed"
    assert client.https("allowed.test", "/thé").status == 200
    assert client.audit()[-1]["path"] == "/th%C3%A9"


def test_an_operator_can_allow_ranges_for_a_host_with_a_credential(rig, world):
    client = rig.client(rules=injecting("api.test", "Bearer a-long-credential"))
    assert client.https("api.test", "/range", headers={"Range": "bytes=7-14"}).status == 200
    assert "allow_ranges" in client.audit()[-1]["ignored"]
    rig.set_policy('allow_ranges = ["*.test"]')
    reply = client.https("api.test", "/range", headers={"Range": "bytes=7-14"})
    assert (reply.status, reply.body) == (206, b"a-long-c")
    assert client.https("api.test", "/echo").body == b"[Bearer *****************]"


def test_a_new_rule_for_a_name_cuts_a_tunnel_that_claimed_it(rig):
    client = rig.client()
    tunnel, other = client.tls("forbidden.test"), client.tcp(FORBIDDEN, BANNER_PORT)
    assert ask(tunnel, "forbidden.test").status == 200 and other.recv(10) == b"hello\n"
    client.update(denyOut=["forbidden.test"])
    assert is_closed(tunnel)
    other.sendall(b"still")
    assert other.recv(10) == b"still"


def test_a_sandboxs_connections_share_those_to_a_server_unless_logged_in(rig, client, world):
    def fetch(who, **headers):
        assert who.https("allowed.test", headers={"Connection": "close", **headers}).status == 200
        rig.call(lambda: None)
        return len(world.connections)

    other = rig.client(allowOut=["allowed.test"])
    assert [fetch(client), fetch(client), fetch(other)] == [1, 1, 2]
    assert [fetch(client, Authorization="NTLM abc"), fetch(client)] == [2, 3]


def test_a_get_is_sent_again_when_a_reused_connection_closes_but_a_post_is_not(client, world):
    connection = client.tls("allowed.test")
    assert ask(connection, "allowed.test").status == 200
    assert ask(connection, "allowed.test", "/once").status == 200
    assert [seen.path for seen in world.requests] == ["/", "/once", "/once"]
    world.requests.clear()
    send(connection, "allowed.test", "/once", "POST")
    assert is_closed(connection) and len(world.requests) == 1


def test_a_server_that_closes_after_each_response_without_saying_so_loses_no_post(client, world):
    world.script, address = OK + BODY, client.lookup("allowed.test")
    for _ in range(30):
        with client.tcp(address, SCRIPTED_PORT) as connection:
            assert ask(connection, "allowed.test", "/", "POST", body=b"x").body == b"hi"
    assert len(world.heard) == 30
