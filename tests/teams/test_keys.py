"""Keys, teams' names, and prefixes of ids."""

import contextlib
import json
import time

import httpx
import pytest

from lifecycle.client import ApiError, Client
from lifecycle.cluster.teams import TRUSTED_S
from lifecycle.records.models import Sandbox
from snapstore.store import Store
from tests.support.service import eventually
from tests.support.simulated import SimulatedService
from tests.teams.conftest import NODE_SECRET, Member, refused

pytestmark = pytest.mark.slow


def test_a_key_works_on_every_node_at_once_and_is_neither_stored_nor_logged(cluster, one, two, member):
    admin = member(role="admin", name="ada")
    assert admin.ok(two, "GET", "/me") == {
        "team": admin.team,
        "role": "admin",
        "keyID": admin.id,
        "keyName": "ada",
    }
    made = admin.ok(one, "POST", "/keys", json={"name": "ci"})
    assert Client(two.url, made["key"]).me()["keyName"] == "ci"
    assert [(key["name"], key["role"]) for key in admin.ok(two, "GET", "/keys")] == [
        ("ada", "admin"),
        ("ci", "user"),
    ]
    sandbox_id = admin.create(one)
    admin.ok(two, "PUT", f"/sandboxes/{sandbox_id}/network", json={"denyOut": ["192.0.2.0/24"]})

    secret = admin.key[-48:]
    files = {}
    for path in cluster.folder.rglob("*"):
        if path.is_file() and "cache" not in path.parts:
            with contextlib.suppress(FileNotFoundError):  # A lease is written aside, and then renamed.
                files[path] = path.read_bytes()
    assert any(admin.id.encode() in content for path, content in files.items() if "store" in path.parts)
    assert not [path for path, content in files.items() if secret.encode() in content]
    # The owner's lines name the key too, though the request came to it from another node.
    for node in (one, two):
        (line,) = eventually(
            lambda n=node: [e for e in n.events() if f"{sandbox_id}/network" in e["message"]]
        )
        assert (line["team"], line["key"], line["key_id"]) == (admin.team, "ada", admin.id)
    assert [line["key"] for line in admin.ok(one, "GET", f"/sandboxes/{sandbox_id}/audit")] == ["ada"]
    assert [(line["event"], line["key"]) for line in admin.ok(one, "GET", "/audit")] == [
        ("create key", "operator"),
        ("create key", "ada"),
    ]
    wrong = admin.key[:-1] + ("0" if admin.key[-1] != "0" else "1")
    for key in (wrong, admin.key[:20], admin.id, "e2b_" + "0" * 64, NODE_SECRET):
        refused(admin(one, "GET", "/me", headers={"X-API-Key": key}), 401)


def test_revocation_and_expiry_end_a_key_on_every_node(one, two, member):
    key, brief = member(), member(role="admin", expires_s=TRUSTED_S)
    assert key(two, "GET", "/me").is_success and brief(two, "GET", "/me").is_success
    refused(brief(one, "POST", "/keys", json={}), 403, "must expire")
    one.client.revoke_key(key.id)
    revoked = time.monotonic()
    refused(key(one, "GET", "/me"), 401)
    time.sleep(max(0, revoked + TRUSTED_S - time.monotonic()))
    refused(key(two, "GET", "/me"), 401)
    refused(brief(two, "GET", "/me"), 401, "expired")
    with pytest.raises(ApiError, match=f"this one's is {key.id}"):
        one.client.revoke_key(key.key)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"team": "Acme"}, "team: use up to 32 small letters"),
        ({"team": "a_b"}, "team"),
        ({"team": "acme\n"}, "team"),
        ({"team": "a" * 33}, "team"),
        ({"role": "operator"}, "role"),
        ({"name": "Operator "}, "choose another"),
        ({"name": "a\nb"}, "printable"),
        ({"expiresInSeconds": 0}, "expiresInSeconds"),
    ],
)
def test_a_bad_key_is_refused(one, body, words):
    refused(one.http.post("/keys", json=body), 400, words)


def test_a_bad_teams_name_is_refused_in_a_query_and_a_path(one):
    refused(one.http.get("/usage", params={"team": "Acme"}), 400, "small letters")
    refused(one.http.patch("/teams/Acme/quota", json={}), 400, "small letters")


def test_teams_have_their_own_names_and_idempotency_keys(one, two, member):
    teams, once = [member(), member(), member("default")], {"Idempotency-Key": "same"}
    ids = [team.ok(one, "POST", "/v2/sandboxes", json={}, headers=once)["sandboxID"] for team in teams]
    assert len(set(ids)) == 3
    for team, sandbox_id in zip(teams, ids, strict=True):
        assert team.ok(two, "POST", "/v2/sandboxes", json={}, headers=once)["sandboxID"] == sandbox_id
        one.memory(sandbox_id).write_text(team.team)
        team.ok(two, "POST", f"/sandboxes/{sandbox_id}/snapshots", json={"name": "ours"})
        team.ok(
            two,
            "POST",
            "/secrets",
            json={"name": "ours", "value": "some-value", "metadata": {"of": team.team}},
        )
        team.ok(one, "DELETE", f"/sandboxes/{sandbox_id}")
    for team in teams:
        assert one.memory(team.create(one, templateID="ours")).read_text() == team.team
        assert [secret["metadata"] for secret in team.ok(one, "GET", "/secrets")] == [{"of": team.team}]
        team.ok(one, "DELETE", "/templates/ours")
        team.ok(one, "DELETE", "/secrets/ours")


def test_the_operator_reaches_any_team_and_leaves_things_in_it(one, two, member):
    user = member()
    sandbox_id = user.create(one)
    assert two.client.sandboxes() == []
    (child,) = two.client.fork(sandbox_id)
    with Client(two.url, two.key, team=user.team) as acting:
        made = acting.create()
        acting.pause(sandbox_id[:6])
    listed = {shown["sandboxID"] for shown in user.ok(one, "GET", "/v2/sandboxes")}
    assert listed == {sandbox_id, child.id, made.id}
    refused(one.http.get("/v2/sandboxes", headers={"Snapbox-Team": "nobody"}), 404, "no team")


def test_a_team_is_not_told_what_the_store_already_held(one, member):
    user = member()
    sandbox_id = user.create(one)
    one.memory(sandbox_id).write_bytes(b"guess" * 1000)
    assert user.ok(one, "POST", f"/sandboxes/{sandbox_id}/checkpoints")["newBytes"] is None
    assert {entry["newBytes"] for entry in user.ok(one, "GET", f"/sandboxes/{sandbox_id}/checkpoints")} == {
        None
    }
    assert one.client.history(sandbox_id)[0].new_bytes > 0
    assert one.snapbox("history", sandbox_id[:8], "--key", user.key).returncode == 0


def test_an_audit_log_stays_its_teams_after_the_kill(one, member):
    user, other = member(), member("default")
    sandbox_id = user.create(one)
    user.ok(one, "PUT", f"/sandboxes/{sandbox_id}/network", json={"denyOut": ["192.0.2.0/24"]})
    user.ok(one, "DELETE", f"/sandboxes/{sandbox_id}")
    assert [line["sandbox"] for line in user.ok(one, "GET", f"/sandboxes/{sandbox_id}/audit")] == [sandbox_id]
    refused(other(one, "GET", f"/sandboxes/{sandbox_id}/audit"), 404)


def test_a_prefix_names_one_of_the_teams_sandboxes(cluster, one, two, member, tmp_path):
    user, other = member(), member()
    sandbox_id = user.create(one)
    user.ok(two, "POST", f"/sandboxes/{sandbox_id[:4]}/checkpoints", json={"retentionSeconds": 600})
    refused(user(two, "GET", f"/sandboxes/{sandbox_id[:3]}"), 404, "at least 4 characters")
    user.ok(two, "POST", f"/sandboxes/{sandbox_id[:19]}/pause")

    with Store(cluster.store, cache=tmp_path / "cache", spool=tmp_path / "spool") as store:
        found = store.records.get(f"sandboxes/{sandbox_id}")

        def plant(tail, team):
            twin = Sandbox.decode(found.name, found.value)
            twin.id, twin.team = sandbox_id[:6] + tail * 14, team
            store.records.put(f"sandboxes/{twin.id}", twin.encode(), expect=None)
            return twin.id

        theirs = plant("y", other.team)
        assert user.ok(one, "GET", f"/sandboxes/{sandbox_id[:6]}")["sandboxID"] == sandbox_id
        ours = plant("z", user.team)
    reply = refused(user(one, "DELETE", f"/sandboxes/{sandbox_id[:6]}"), 400, "2 sandboxes begin with")
    assert ours in reply.text and theirs not in reply.text
    for name in (ours, theirs):
        one.http.delete(f"/sandboxes/{name}", params={"purge": True}).raise_for_status()
    user.ok(one, "DELETE", f"/sandboxes/{sandbox_id[:6]}")
    assert user.ok(two, "GET", f"/sandboxes/{sandbox_id[:6]}/checkpoints")


def test_nodes_need_their_own_secret_and_a_caller_cannot_name_itself(cluster, one, two, member):
    viewer = member(role="viewer")
    claims = {"X-Snapbox-Caller": "operator default"}
    assert viewer.ok(one, "GET", "/me", headers=claims)["role"] == "viewer"
    refused(viewer(one, "GET", "/me", headers=claims | {"X-Snapbox-Peer": "1:" + "0" * 64}), 401)
    sandbox_id = one.client.create().id
    with cluster.node() as stranger:
        refused(stranger.http.post(f"/sandboxes/{sandbox_id}/pause"), 503, "SNAPBOX_NODE_SECRET")
        stranger.stop()
    two.client.pause(sandbox_id)
    cluster.wait_until_acquainted()


def test_the_commands_from_an_old_store_to_a_second_team(cluster, tmp_path):
    with (
        Store.init(tmp_path / "store", format_version=1, cache=tmp_path / "c", spool=tmp_path / "s") as store,
        SimulatedService(str(tmp_path / "store"), tmp_path / "node") as node,
        httpx.Client() as http,
    ):
        refused(node.http.post("/keys", json={}), 400, "snapbox upgrade")
        store.upgrade()
        first = Member(node.client.create_key(role="admin"), http)
        assert first.ok(node, "GET", "/usage")[0]["ownBytes"] == 0
        refused(first(node, "POST", "/keys", json={"shareStore": True}), 403)

        second = node.snapbox("key", "create", "--team", "acme")
        assert (second.returncode, second.stdout, "--share-store" in second.stderr) == (1, "", True)
        key = node.snapbox("key", "create", "--team", "acme", "--share-store", "--expires", "1d").stdout
        assert Client(node.url, key.strip()).me()["team"] == "acme"
        assert node.client.create_key("third")["team"] == "third"
        assert first.ok(node, "GET", "/usage")[0]["ownBytes"] is None
        assert node.snapbox("quota", "--team", "acme", "--memory", "2G", "--storage", "none").returncode == 0
        assert "0 B of 2.0 GiB" in node.snapbox("usage").stdout
        (listed,) = json.loads(node.snapbox("key", "list", "--team", "acme", "--json").stdout)
        assert listed["keyID"] == key[4:20] and listed["expiresAt"] and "key" not in listed
