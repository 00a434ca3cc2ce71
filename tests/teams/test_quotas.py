"""Quotas, counted over two nodes."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.service import eventually
from tests.teams.conftest import refused

pytestmark = pytest.mark.slow


def over(reply, quota):
    assert refused(reply, 429, f"{quota} quota").json()["error_code"] == f"quota_{quota}"
    return reply


def test_every_way_to_start_a_sandbox_meets_the_quota(one, two, member):
    user, other = member(), member()
    one.client.set_quota(user.team, sandboxes=2)
    paused = user.ok(one, "POST", "/v2/sandboxes", json={"autoResume": {"enabled": True}})
    path = f"/sandboxes/{paused['sandboxID']}"
    user.ok(one, "POST", f"{path}/checkpoints", json={"label": "early"})
    user.ok(one, "POST", f"{path}/pause")
    first, _ = user.create(one), user.create(two)
    traffic = {"E2b-Sandbox-Id": paused["sandboxID"], "X-Access-Token": paused["envdAccessToken"]}
    for node in (one, two):
        over(user(node, "POST", "/v2/sandboxes", json={}), "sandboxes")
        over(user(node, "POST", f"/v2{path}/connect"), "sandboxes")
        over(user(node, "POST", f"{path}/rollback", json={"checkpoint": "early"}), "sandboxes")
        over(user(node, "POST", f"{path}/fork"), "sandboxes")
        over(user(node, "POST", f"/sandboxes/{first}/fork"), "sandboxes")
        refused(user(node, "GET", "/health", headers=traffic), 429, "sandboxes quota")
    other.create(one)

    user.ok(two, "DELETE", f"/sandboxes/{first}")
    children = user.ok(two, "POST", f"{path}/fork", json={"count": 2})
    assert sorted(child.get("error", {}).get("error_code", "") for child in children) == [
        "",
        "quota_sandboxes",
    ]
    one.client.set_quota(user.team, sandboxes=None, memory_mib=700)
    over(user(one, "POST", "/v2/sandboxes", json={}), "memory")


def test_a_burst_on_both_nodes_gets_exactly_the_quota(one, two, member):
    user = member()
    one.client.set_quota(user.team, sandboxes=3)
    for _ in range(3):
        with ThreadPoolExecutor(12) as pool:
            replies = list(
                pool.map(lambda node: user(node, "POST", "/v2/sandboxes", json={}), [one, two] * 6)
            )
        assert sorted(reply.status_code for reply in replies) == [201] * 3 + [429] * 9
        for reply in replies:
            if reply.is_success:
                one.client.kill(reply.json()["sandboxID"])


def test_requests_are_counted_once_over_all_nodes(one, two, member):
    user = member()
    one.client.set_quota(user.team, requests_per_minute=6)
    sandbox_id = user.create(two)
    for _ in range(5):
        user.ok(one, "POST", f"/sandboxes/{sandbox_id}/timeout", json={"timeout": 300})
    assert 0 < int(over(user(one, "GET", "/me"), "requests").headers["Retry-After"]) <= 60
    assert two.client.usage(user.team)[0]["requestsPerMinute"] == 6
    over(user(two, "GET", "/me"), "requests")
    assert member()(one, "GET", "/me").is_success
    one.client.pause(sandbox_id)


def test_usage_tells_held_from_own_bytes_and_storage_refuses_only_new_things(one, two, member):
    user, other, shared = member(), member(), random.Random(1).randbytes(1 << 20)
    ours, theirs = user.create(one), other.create(one)
    one.memory(ours).write_bytes(shared + os.urandom(2 << 20))
    one.memory(theirs).write_bytes(shared)
    user.ok(one, "POST", f"/sandboxes/{ours}/snapshots", json={"name": "big"})
    other.ok(one, "POST", f"/sandboxes/{theirs}/pause")

    def mebibytes():
        usage = {team["team"]: team for team in one.client.usage()}
        return [round(usage[k.team][f] / 2**20) for k in (user, other) for f in ("storedBytes", "ownBytes")]

    eventually(lambda: mebibytes() == [3, 2, 1, 0], 30)
    (shown,) = user.ok(one, "GET", "/usage")
    assert (shown["sandboxes"], shown["memoryMB"], shown["ownBytes"]) == (1, 256, None)

    one.client.set_quota(user.team, stored_bytes=2 << 20)
    over(user(one, "POST", "/v2/sandboxes", json={}), "storage")
    for verb in ("checkpoints", "snapshots", "fork"):
        over(user(one, "POST", f"/sandboxes/{ours}/{verb}"), "storage")
    over(one.http.post("/imports", headers={"Snapbox-Team": user.team}), "storage")
    user.ok(one, "POST", f"/sandboxes/{ours}/pause")
    user.ok(one, "POST", f"/v2/sandboxes/{ours}/connect")
    user.ok(one, "DELETE", f"/sandboxes/{ours}")
    over(user(two, "POST", "/v2/sandboxes", json={}), "storage")
    user.ok(one, "DELETE", "/templates/big")
    eventually(lambda: user(one, "POST", "/v2/sandboxes", json={}).is_success, 30)
