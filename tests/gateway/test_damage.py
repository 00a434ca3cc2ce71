"""A full disk, or one damaged or stray record, harms only what it must."""

import asyncio

import pytest

from lifecycle.egress import audit
from lifecycle.egress.audit_pages import Filter
from lifecycle.egress.subjects import subject_of
from snapstore.errors import NoSpace
from tests.gateway.rig import eventually, injecting, read_reply, send


def damage(store, prefix, value=b"\0garbage"):
    record = store.records.list(prefix)[0]
    store.records.put(record.name, value, expect=record.version)


def test_a_damaged_batch_hides_no_other_and_strays_are_left_alone(store):
    async def scenario():
        log = audit.AuditLog(store, "node")
        for number in range(2):
            log.add("s", {"action": "allow", "number": number})
            await log.flush()
        store.records.put("audit/s/.DS_Store", b"", expect=None)
        for value in (b"\0garbage", b'{"format": 1}\n{"cut sho'):
            damage(store, "audit/s/1", value)
            (lost, kept), _ = await log.read("s", None, 10, Filter(action="allow"))
            assert (lost["kind"], kept["number"]) == ("damage", 1)
        await log.sweep(9e9)
        assert store.records.names("audit/") == ["audit/s/.DS_Store"]

    asyncio.run(scenario())


def test_a_line_for_damage_names_a_teams_sandbox_by_its_id(store):
    async def scenario():
        log, subject = audit.AuditLog(store, "node"), subject_of("acme", "s")
        log.add(subject, {"action": "allow"})
        await log.flush()
        damage(store, "audit/")
        (lost,), _ = await log.read(subject, None, 10)
        assert (lost["kind"], lost["sandbox"]) == ("damage", "s")

    asyncio.run(scenario())


def test_lines_that_a_full_store_would_not_take_outlive_a_restart(store, tmp_path, monkeypatch):
    def full(*_, **__):
        raise NoSpace("the disk is full")

    async def scenario():
        first, second, third = (audit.AuditLog(store, "node") for _ in range(3))
        with monkeypatch.context() as outage:
            outage.setattr(type(store.records), "put", full)
            first.add("s", {"number": 1})
            await first.flush()
            first.add("s", {"number": 2})
            first.save_unwritten(tmp_path / "left")
            await second.load_unwritten(tmp_path / "left")
        (tmp_path / "left/.nfs0001").touch()
        await third.load_unwritten(tmp_path / "left")
        assert [line["number"] for line in (await third.read("s", None, 10))[0]] == [1, 2]
        assert [path.name for path in (tmp_path / "left").iterdir()] == [".nfs0001"]

    asyncio.run(scenario())


def test_one_guest_cannot_fill_the_store_with_its_log(store):
    log = audit.AuditLog(store, "node")
    log.mib_per_hour = 1
    assert sum(bool(log.add("greedy", {"path": "x" * 100_000})) for _ in range(30)) == 10
    assert log.add("other", {"path": "x" * 100_000})


def test_a_damaged_secret_blocks_no_other_and_can_be_replaced(rig):
    rig.secret("token", "value")
    damage(rig.store, "secrets/")
    rig.secret("other", "value")
    rig.store.records.put("secrets/.DS_Store", b"", expect=None)
    assert [one["name"] for one in rig.api("GET", "/secrets").json()] == ["other"]
    client = rig.client(rules=injecting("api.test", "${e2b.secrets.token}"))
    assert b"delete the secret and set it again" in client.https("api.test").body
    assert rig.api("DELETE", "/secrets/token").status_code == 204
    rig.secret("token", "value")
    assert client.https("api.test").status == 200


@pytest.mark.slow
@pytest.mark.parametrize("cut_short", [False, True])
def test_a_damaged_question_is_asked_again(rig, tmp_path, cut_short):
    client = rig.client(egressRules=[{"action": "ask", "hosts": ["api.test"]}])
    rig.store.records.put(f"approvals/{client.id}/.DS_Store", b"", expect=None)
    held = client.tls("api.test")
    send(held, "api.test")
    (question,) = eventually(lambda: rig.api("GET", "/approvals").json())
    if cut_short:
        spoil_files(tmp_path, f"approvals*{question['approvalID']}")
    else:
        damage(rig.store, f"approvals/{client.id}/{question['approvalID']}")
    eventually(lambda: rig.api("GET", "/approvals").json())
    rig.api("POST", f"/approvals/{question['approvalID']}", json={"decision": "sandbox"}).raise_for_status()
    assert read_reply(held).status == 200


def test_nodes_agree_on_a_successor_to_a_damaged_authority(rig, make_rig):
    damage(rig.store, "egress/authorities/")
    assert make_rig().egress.ca_pem == make_rig().egress.ca_pem != rig.egress.ca_pem


def spoil_files(tmp_path, pattern):
    paths = list((tmp_path / "store/records").glob(pattern))
    assert paths
    for path in paths:
        path.write_bytes(path.read_bytes()[:-9])


def test_files_that_are_cut_short_block_no_listing_and_no_kill(rig, tmp_path, caplog):
    rig.secret("token", "value")
    rig.store.records.put("approvals/s/" + "0" * 32, b"{}", expect=None)
    for pattern in ("secrets*", "approvals*", "audit*"):
        spoil_files(tmp_path, pattern)
    assert rig.api("GET", "/secrets").json() == rig.api("GET", "/approvals").json() == []
    assert rig.api("GET", "/audit").json()[0]["kind"] == "damage"
    rig.run(rig.egress.forget("s"))
    rig.run(rig.egress.approvals.forget_killed())
    (spoilt,) = (tmp_path / "store/records").glob("secrets*")
    assert spoilt.name in caplog.text
    assert rig.api("DELETE", "/secrets/token").is_success
    rig.secret("token", "value")
