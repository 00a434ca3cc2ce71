"""Signing in, and what a session may do, over plain HTTP. The browser's part is in the other files."""

import contextlib
from types import SimpleNamespace

import httpx
import pytest

from lifecycle import clock
from lifecycle.api.handling import cookies
from lifecycle.cluster.sessions import LIFETIMES_S, Sessions
from tests.support.service import eventually, scratch_folder
from tests.support.simulated import SimulatedService, simulated_store

pytestmark = pytest.mark.slow

SESSION = "/console/session"


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    """The second also serves guests' pages on sibling domains."""
    with scratch_folder(tmp_path_factory, "sessions") as folder, contextlib.ExitStack() as stack:
        store, domain = simulated_store(folder / "store"), ("--domain", "sandboxes.localhost")
        yield [
            stack.enter_context(SimulatedService(store, folder / name, "--keep-killed", "1d", *more))
            for name, more in (("one", ()), ("two", domain))
        ]


@pytest.fixture(scope="module")
def ask():
    with httpx.Client(timeout=60, verify=False) as http:

        def request(node, method, path, headers, **options):
            http.cookies.clear()
            return http.request(method, node.url + path, headers=headers, **options)

        yield request


def headers_of(reply):
    """What the console's page sends from then on."""
    assert reply.status_code == 200, reply.text
    cookie = reply.headers["Set-Cookie"].partition(";")[0]
    return {"Cookie": cookie, "Snapbox-Session": reply.json()["sessionID"]}


@pytest.fixture
def sign_in(nodes, ask):
    return lambda key=nodes[0].key: headers_of(ask(nodes[0], "POST", SESSION, {"X-API-Key": key}))


def test_a_file_is_sent_again_only_if_the_browser_has_another_version(nodes, ask):
    script, icon = "/console/static/main.js", "/console/static/icon.svg"
    held = {"If-None-Match": ask(nodes[0], "GET", script, {}).headers["ETag"]}
    assert [ask(nodes[1], "GET", path, held).status_code for path in (script, icon)] == [304, 200]


def test_the_cookie_expires_and_is_hidden_from_scripts_and_other_sites(nodes, ask):
    key = {"X-API-Key": nodes[0].key}
    plain = ask(nodes[0], "POST", SESSION, key).headers["Set-Cookie"]
    assert plain.endswith("; Max-Age=43200; Path=/; HttpOnly; SameSite=Strict") and nodes[0].key not in plain
    secure = ask(nodes[0], "POST", SESSION, key | {"Origin": "https://localhost"}).headers["Set-Cookie"]
    assert secure.startswith("__Host-") and secure.endswith("; Secure")
    refused = ask(nodes[0], "POST", SESSION, {"X-API-Key": "wrong"})
    assert refused.status_code == 401 and "Set-Cookie" not in refused.headers


def test_a_session_works_on_every_node_with_its_keys_team_and_role(nodes, ask, sign_in):
    one, two = nodes
    others = one.client.create().id
    user, viewer = (
        sign_in(one.client.create_key("acme", role, share_store=True)["key"]) for role in ("user", "viewer")
    )
    ours = ask(one, "POST", "/v2/sandboxes", user, json={}).json()["sandboxID"]
    assert [found["sandboxID"] for found in ask(two, "GET", "/v2/sandboxes", viewer).json()] == [ours]
    assert ask(two, "POST", f"/sandboxes/{ours}/pause", viewer).status_code == 403
    assert ask(two, "POST", f"/sandboxes/{others}/pause", user).status_code == 404
    assert ask(two, "GET", "/v2/sandboxes", user | {"Snapbox-Team": "default"}).status_code == 403
    assert ask(two, "POST", f"/sandboxes/{ours}/pause", user).status_code == 204


def test_revoking_the_key_or_signing_out_ends_a_session_on_every_node(nodes, ask, sign_in):
    made = nodes[0].client.create_key("default", "viewer")
    revoked, left, kept = sign_in(made["key"]), sign_in(), sign_in()
    assert {ask(node, "GET", "/me", one).status_code for node in nodes for one in (revoked, left)} == {200}
    nodes[0].client.revoke_key(made["keyID"])
    assert "Max-Age=0" in ask(nodes[0], "DELETE", SESSION, left).headers["Set-Cookie"]
    for ended in (revoked, left):
        assert ask(nodes[0], "GET", "/me", ended).status_code == 401
        eventually(lambda ended=ended: ask(nodes[1], "GET", "/me", ended).status_code == 401)
    assert ask(nodes[1], "GET", "/me", kept).status_code == 200


def test_a_request_from_another_site_gets_nothing(nodes, ask, sign_in):
    session, other = sign_in(), sign_in()
    cookie, named = session["Cookie"], session["Snapbox-Session"]
    for status, headers in [
        (401, {"Cookie": cookie}),
        (401, {"Snapbox-Session": named}),
        (401, {"Cookie": cookie, "Snapbox-Session": other["Snapbox-Session"]}),
        (401, session | {"Cookie": cookie[:-1] + "10"[cookie[-1] == "1"]}),
        (403, session | {"Sec-Fetch-Site": "same-site"}),
        (403, session | {"Sec-Fetch-Site": "cross-site"}),
    ]:
        assert ask(nodes[0], "POST", "/v2/sandboxes", headers, json={}).status_code == status, headers
    # Only a download may name its session in the query.
    assert ask(nodes[0], "GET", f"/me?session={named}", {"Cookie": cookie}).status_code == 200
    assert ask(nodes[0], "POST", f"/v2/sandboxes?session={named}", {"Cookie": cookie}).status_code == 401


def test_a_cookie_that_a_sibling_domain_could_have_planted_signs_nobody_in(nodes, ask, sign_in):
    session, planted = sign_in(), sign_in()["Cookie"]
    unnamed = {"Cookie": planted, "Snapbox-Session": ""}
    assert [ask(node, "GET", SESSION, unnamed).status_code for node in nodes] == [200, 401]
    both = session | {"Cookie": f"{planted}; {session['Cookie']}"}
    assert ask(nodes[1], "GET", SESSION, both).json()["sessionID"] == session["Snapbox-Session"]


def test_a_link_signs_in_once_and_only_the_operator_makes_one(nodes, ask):
    one, two = nodes
    link = {"Snapbox-Link": one.http.post("/console/links").json()["path"].partition("#link=")[2]}
    as_cookie = {"Cookie": f"{cookies.PLAIN}={link['Snapbox-Link']}"}
    assert ask(one, "GET", "/me", as_cookie | {"Snapbox-Session": link["Snapbox-Link"][:32]}).is_client_error
    assert ask(one, "GET", "/me", headers_of(ask(two, "POST", SESSION, link))).json()["role"] == "operator"
    assert [ask(node, "POST", SESSION, link).status_code for node in nodes] == [401, 401]
    admin = {"X-API-Key": one.client.create_key("default", "admin")["key"]}
    assert ask(one, "POST", "/console/links", admin).status_code == 403


def test_a_session_ends_with_its_time_or_with_the_operators_key(monkeypatch):
    def sessions(key):
        return Sessions(None, SimpleNamespace(key=key, node_secret="n" * 32))

    token, text = sessions("old").issue("session", "operator")
    assert (sessions("old").read("session", text), sessions("new").read("session", text)) == (token, None)
    later = clock.now() + LIFETIMES_S["session"]
    monkeypatch.setattr(clock, "now", lambda: later)
    assert sessions("old").read("session", text) is None


def test_the_list_is_searched_and_a_killed_sandbox_and_an_old_page_are_found(nodes):
    client, http = nodes[0].client, nodes[0].http
    wanted, other = (client.create(metadata={"job": job}).id for job in ("Nightly Build", "nightly test"))

    def search(text):
        return [found["sandboxID"] for found in http.get("/v2/sandboxes", params={"search": text}).json()]

    assert search(" BUILD job=nightly ") == search(wanted[3:12]) == [wanted]
    assert (search("nightly"), search("%")) == ([other, wanted], [])
    for label in "abc":
        nodes[0].memory(wanted).write_text(label)
        client.checkpoint(wanted, label)
    client.kill(wanted)
    assert http.get(f"/sandboxes/{wanted}").status_code == 404
    assert http.get(f"/sandboxes/{wanted}?killed=true").json()["state"] == "killed"
    page = http.get(f"/sandboxes/{wanted}/history?start=b").json()["checkpoints"]
    assert [entry["label"] for entry in page] == ["b", "a", None]
