"""Credentials reach their host and nothing else, and never come back."""

import base64
import http.client
import json
import logging
import os
import ssl
from urllib.parse import unquote

import pytest
from websockets.sync.client import connect

from lifecycle.egress import network
from lifecycle.errors import BadRequest
from snapstore.errors import WrongKey
from tests.gateway.rig import ask, injecting, send
from tests.gateway.world import BANNER_PORT, FORBIDDEN, SHARED, WEBSOCKET_PORT

pytestmark = pytest.mark.slow

VALUE = 'tok/en+"' + os.urandom(12).hex()
CORE = VALUE[8:].encode()
MASKED = b"[Bearer " + b"*" * len(VALUE) + b"]"
RULES = injecting("api.test", "Bearer ${e2b.secrets.token}")


@pytest.fixture
def client(rig):
    rig.secret("Token", VALUE)
    return rig.client(allowOut=["api.test", "allowed.test"], rules=RULES)


def sent(world):
    return [request.headers.get_all("Authorization") for request in world.requests]


def test_a_credential_is_added_for_any_method_and_replaces_the_guests_own(client, world):
    methods = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]
    for method in methods:
        headers = {"authorization": "mine", "Connection": "Authorization"}
        assert client.https("api.test", method=method, headers=headers).status == 200
    assert sent(world) == [[f"Bearer {VALUE}"]] * len(methods)
    assert client.audit()[-1]["secrets"] == ["token"]


def test_a_credential_goes_only_to_its_host_over_verified_tls(client, world):
    client.https("allowed.test", headers={"X-Try": "${e2b.secrets.token}"})
    client.http("api.test")
    assert sent(world) == [None, None]
    assert world.requests[0].headers["X-Try"] == "${e2b.secrets.token}"
    client.update(rules=injecting("wrong-certificate.test", "${e2b.secrets.token}"))
    assert client.https("wrong-certificate.test").status == 502
    assert len(world.requests) == 2


def test_an_open_sandbox_cannot_steer_a_credential_to_another_address(client, world):
    client.update(rules=RULES)
    assert ask(client.tls("api.test", FORBIDDEN), "api.test", "/echo").body == MASKED
    assert world.connections == [(SHARED, 443)]
    other_protocol = client.tcp(client.lookup("api.test"), BANNER_PORT)
    other_protocol.sendall(b"SSH-2.0\n")
    assert other_protocol.recv(6) == b"hello\n"


def test_rules_grant_no_access_and_the_most_specific_one_wins(rig, world):
    rules = injecting("*.test", "wide") | injecting("*.wild.test", "narrow") | {"api.test": []}
    client = rig.client(allowOut=["allowed.test", "a.wild.test", "api.test"], rules=rules)
    statuses = [
        client.https(host).status for host in ("allowed.test", "a.wild.test", "api.test", "forbidden.test")
    ]
    assert statuses == [200, 200, 200, 403]
    assert sent(world) == [["wide"], ["narrow"], None]


def test_a_redirect_never_carries_a_credential(client, world):
    reply = client.https("api.test", "/redirect?allowed.test")
    assert (reply.status, reply.headers["Location"]) == (307, "https://allowed.test/landed")
    client.https("allowed.test", "/landed")
    assert sent(world) == [[f"Bearer {VALUE}"], None]


def test_the_operator_narrows_a_secret(rig, client, world):
    rig.set_policy('[secrets.token]\nhosts = ["api.test"]\npaths = ["/v1/*"]')
    client.update(rules=injecting("*.test", "${e2b.secrets.TOKEN}"))
    for host, path in [("allowed.test", "/v1/x"), ("api.test", "/v2"), ("api.test", "/v1/../v2")]:
        assert client.https(host, path).rule == "secrets.token"
    assert client.https("api.test", "/v1/x").status == 200
    assert sent(world) == [[VALUE]]


@pytest.mark.parametrize("path", ["/echo", "/gzip", "/drip", "/range"])
def test_a_value_that_comes_back_is_masked(client, world, path):
    reply = client.https("api.test", path, headers={"Accept-Encoding": "gzip, br", "Range": "bytes=7-14"})
    assert (reply.status, reply.body) == (200, MASKED)
    assert CORE not in f"{reply.reason}{reply.headers}".encode()
    assert "Content-Encoding" not in reply.headers
    assert world.requests[0].headers.get_all("Accept-Encoding") == ["identity"]


def test_trailers_are_dropped(client):
    connection = client.tls("api.test")
    send(connection, "api.test", "/drip", headers={"Connection": "close"})
    raw = connection.makefile("rb").read()
    assert raw.endswith(b"0\r\n\r\n") and b"Trailer" not in raw


def test_common_encodings_of_a_value_are_masked(client):
    escaped, quoted, hexed, *encoded = client.https("api.test", "/encoded").body.split(b"\n")
    decoded = [
        json.loads(escaped).encode(),
        unquote(quoted).encode(),
        bytes.fromhex(hexed.strip(b"*").decode()),
    ]
    decoded += [base64.b64decode(text.replace(b"*", b"A")) for text in encoded]
    assert all(b"Bearer" in text and CORE[:4] not in text for text in decoded)


@pytest.mark.parametrize("path", ["/brotli", "/range?always", "/wide", "/garbage"])
def test_a_response_that_cannot_be_searched_is_withheld(client, path, caplog):
    caplog.set_level(logging.DEBUG)
    reply = client.https("api.test", path)
    assert reply.status == 502 and reply.body.startswith(b"The egress gateway could not complete")
    assert CORE.decode() not in f"{reply.body}{client.audit()}{caplog.text}"


def test_trace_is_refused(client, world):
    assert client.https("api.test", method="TRACE").status == 405
    assert client.https("api.test", method="trace").status == 405
    assert client.https("api.test", headers={"X-HTTP-Method-Override": "TRACE"}).status == 405
    assert not world.requests


def test_a_host_cannot_repeat_a_value_later(rig, client):
    client.https("api.test")
    rig.api("POST", "/secrets/token", json={"value": "the-second-value"}).raise_for_status()
    for fetch in (client.https, client.http):
        body = fetch("api.test", "/earlier").body
        assert body.count(b"Bearer ****") == 2 and CORE not in body and b"second" not in body


def test_events_still_stream_while_they_are_scrubbed(client):
    connection = client.tls("api.test")
    send(connection, "api.test", "/events")
    response = http.client.HTTPResponse(connection)
    response.begin()
    assert response.read(13) == b"data: first\n\n"


def test_websocket_messages_are_scrubbed_across_fragments(rig, client):
    connection = client.tcp(client.lookup("api.test"), WEBSOCKET_PORT)
    with connect(f"wss://api.test:{WEBSOCKET_PORT}/", sock=connection, ssl=rig.trust) as websocket:
        assert websocket.recv(30).encode() == MASKED[1:-1]
        assert websocket.ping().wait(30)
        for message in (b"", "ü" * 200, os.urandom(300_000)):
            websocket.send(message)
            assert websocket.recv(30) == message


def test_a_value_written_into_a_rule_is_sealed_hidden_and_scrubbed(rig):
    rules = injecting("api.test", f"Bearer {VALUE}") | injecting("allowed.test", "Bearer ${e2b.secrets.a}")
    stored = rig.run(rig.egress.seal({"rules": rules}))
    assert CORE.decode() not in json.dumps(stored)
    assert network.show(stored)["network"]["rules"] == {**rules, **injecting("api.test", "[sealed]")}
    assert rig.client(rules=rules).https("api.test", "/echo").body == MASKED


def test_https_is_intercepted_by_a_python_that_cannot_choose_x25519(client, world, monkeypatch):
    choose = ssl.SSLContext.set_ecdh_curve

    def as_in_debian_12(context, name):
        if name == "X25519":
            raise ssl.SSLError("unknown group")
        choose(context, name)

    monkeypatch.setattr(ssl.SSLContext, "set_ecdh_curve", as_in_debian_12)
    assert client.https("api.test").status == 200
    assert sent(world) == [[f"Bearer {VALUE}"]]


@pytest.mark.parametrize("prefix", [".v2.", ".V2."])
def test_a_randomized_placeholder_is_swapped_only_where_the_guest_sends_it(rig, world, prefix):
    placeholder = rig.secret("token", VALUE, randomizedPlaceholder=True)["placeholder"]
    template = "Bearer " + placeholder.replace(".v2.", prefix)
    client = rig.client(rules=injecting("api.test", template))
    for headers in ({"Authorization": template}, {"Authorization": "other"}, {}):
        client.https("api.test", headers=headers)
    assert sent(world) == [[f"Bearer {VALUE}"], None, None]
    client.update(rules=RULES)
    assert b"names the secret token, which does not exist" in client.https("api.test").body


@pytest.mark.parametrize("text", ["a\r\nX-Added: 1", "a\nX-Added: 1", "a\rb", "a\0b", "a\x85b"])
def test_a_line_break_cannot_add_a_header(rig, text):
    assert rig.api("POST", "/secrets", json={"name": "n", "value": text}).status_code == 400
    for rules in (injecting("api.test", text), injecting("api.test", "v", name=text), injecting(text, "v")):
        with pytest.raises(BadRequest):
            rig.run(rig.egress.seal({"rules": rules}))


def test_no_value_or_key_lies_open_in_the_store(rig, client, tmp_path):
    client.https("api.test", "/echo")
    assert client.audit()
    stored = b"".join(path.read_bytes() for path in (tmp_path / "store").rglob("*") if path.is_file())
    stored += b"".join(record.value for record in rig.store.records.list())
    assert b'"token"' in stored
    assert CORE not in stored and b"PRIVATE KEY" not in stored


def test_a_node_with_another_key_says_so(rig, client, make_rig, monkeypatch):
    stored = rig.run(rig.egress.seal({"rules": RULES}))
    monkeypatch.delenv("SNAPBOX_SECRET_KEY")
    stranger = make_rig()
    assert (stranger.policy_file.parent / "secret-key").stat().st_mode & 0o777 == 0o600
    with pytest.raises(WrongKey, match="SNAPBOX_SECRET_KEY"):
        stranger.run(stranger.egress.attach("s", stored))
    assert b"another SNAPBOX_SECRET_KEY" in stranger.client(rules=RULES).https("api.test").body
