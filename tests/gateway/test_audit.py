import asyncio
import json
import time

import pytest

from lifecycle.egress import audit
from snapstore.errors import Unavailable, Unsupported
from tests.gateway.rig import ask, eventually


@pytest.mark.slow
def test_each_decision_is_a_line_that_any_node_reads(rig, make_rig):
    client = rig.client(allowOut=["allowed.test"])
    client.https("allowed.test", "/a?password=1")
    client.https("forbidden.test", method="POST")
    rig.client().https("api.test")
    other = make_rig()
    lines = eventually(
        lambda: len(found := other.api("GET", f"/sandboxes/{client.id}/audit").json()) == 4 and found
    )
    assert [(line["kind"], line["action"], line["host"], line["rule"]) for line in lines] == [
        ("dns", "allow", "allowed.test", "allowOut"),
        ("request", "allow", "allowed.test", "allowOut"),
        ("dns", "deny", "forbidden.test", "not in allowOut"),
        ("request", "deny", "forbidden.test", "not in allowOut"),
    ]
    assert lines[1]["path"] == "/a" and "password" not in json.dumps(lines)


def test_batches_pages_and_retention(store, monkeypatch):
    monkeypatch.setattr(audit, "BATCH_BYTES", 1000)

    async def scenario():
        log = audit.AuditLog(store, "node")
        for number in range(100):
            assert log.add("s", {"number": number, "action": "deny" if number % 2 else "allow"})
        numbers, token = [], None
        while token or not numbers:
            page, token = await log.read("s", token, 7, "deny")
            numbers += [line["number"] for line in page]
        assert numbers == list(range(1, 100, 2))
        batches = store.records.names("audit/s/")
        assert 1 < len(batches) < 20
        await log.sweep(time.time() - 60)
        assert store.records.names("audit/") == batches
        await log.sweep(time.time() + 60)
        assert store.records.names("audit/") == []
        store.records.put(batches[0], b'{"format": 2}\n', expect=None)
        with pytest.raises(Unsupported, match="format 2"):
            await log.read("s", None, 1)

    asyncio.run(scenario())


def test_nothing_is_allowed_that_cannot_be_logged(rig, world, monkeypatch):
    monkeypatch.setattr(audit, "BATCH_BYTES", 1)
    client = rig.client(allowOut=["allowed.test"])
    connection = client.tls("allowed.test")

    def fail(*_, **__):
        raise Unavailable("the store is down")

    with monkeypatch.context() as outage:
        outage.setattr(type(rig.store.records), "put", fail)
        replies = []
        while not replies or replies[-1].status == 200:
            replies.append(ask(connection, "allowed.test"))
            assert len(replies) < 100
    assert (replies[-1].status, replies[-1].rule) == (503, "audit")
    lines = eventually(lambda: (found := client.audit())[-1]["kind"] == "gap" and found)
    assert (
        len([line for line in lines if line["kind"] == "request"]) == len(world.requests) == len(replies) - 1
    )
    assert client.https("allowed.test").status == 200
