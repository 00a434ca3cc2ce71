"""E2B's `egressProxy`."""

import json

import pytest

from lifecycle.egress import network
from tests.gateway.rig import injecting
from tests.gateway.world import BANNER_PORT, FORBIDDEN, INTERNAL, SHARED, SOCKS_PORT

LOGIN = {"username": "user", "password": "open sesame"}
PLAIN = {"address": f"{FORBIDDEN}:{SOCKS_PORT}", **LOGIN}


@pytest.mark.slow
@pytest.mark.parametrize("tls", [False, True])
def test_what_is_allowed_leaves_through_the_proxy(rig, world, tls):
    secured = {"enabled": True, "caCert": world.authority.certificate_pem}
    proxy = {"address": f"forbidden.test:{SOCKS_PORT + 1}", "tls": secured, **LOGIN} if tls else PLAIN
    allowed = ["api.test", "wrong-certificate.test", SHARED]
    client = rig.client(allowOut=allowed, egressProxy=proxy, rules=injecting("api.test", "a-credential"))
    assert client.https("api.test", "/echo").body == b"[************]"
    assert client.https("api.test", "/zeros?4").body == bytes(4 << 20)
    assert client.tcp(SHARED, BANNER_PORT).recv(100) == b"hello\n"
    assert client.https("forbidden.test").status == 403
    assert world.proxied == [(SHARED, 443), (SHARED, 443), (SHARED, BANNER_PORT)]
    assert b"is not valid" in client.https("wrong-certificate.test").body


@pytest.mark.slow
def test_a_proxy_that_fails_or_is_out_of_bounds_is_not_gone_round(rig, world):
    def reply(proxy):
        return rig.client(allowOut=["api.test"], egressProxy=proxy).https("api.test")

    assert b"refused the username or password" in reply(PLAIN | {"password": "wrong"}).body
    assert reply(PLAIN | {"address": f"{INTERNAL}:{SOCKS_PORT}"}).rule == "allow_private"
    assert reply(PLAIN | {"address": f"internal.test:{SOCKS_PORT}"}).rule == "allow_private"
    rig.set_policy('[[bounds]]\naction = "allow"\nhosts = ["api.test"]')
    assert reply(PLAIN).rule == "bounds"
    assert world.connections == [(FORBIDDEN, SOCKS_PORT)]


def test_the_password_is_sealed(rig):
    stored = rig.run(rig.egress.seal({"egressProxy": PLAIN}))
    assert "sesame" not in json.dumps(stored)
    assert network.show(stored)["network"] == {
        "egressProxy": {"address": PLAIN["address"], "username": "user"}
    }
