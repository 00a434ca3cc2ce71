"""The warm pool: its bookkeeping on simulated guests, and what a spare is given on a real one."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from lifecycle.cli import main
from tests.support.service import Service, eventually, process_state, seeded_store
from tests.support.simulated import SimulatedService, simulated_store

LOOKS_UP_OFTEN = """
import lifecycle.sandbox.warm, tests.support.simulated
lifecycle.sandbox.warm.LOOK_UP_S = 1.5
tests.support.simulated.main()
"""


def ready(node, template="base"):
    return node.http.get("/health").json()["warm"][template]["ready"]


def spares(node):
    """The serial numbers of the simulated guests that no sandbox has."""
    return {serial(path) for path in (node.state_dir / "machines/running/simulated").glob("spare-*")}


def serial(memory):
    return memory.name.rpartition("-")[2]


def full_pool(node, count, template="base"):
    eventually(lambda: ready(node, template) == count, 20)
    return spares(node)


@pytest.mark.slow
def test_each_spare_is_handed_out_once_and_gives_way_to_sandboxes(tmp_path):
    options = ("--warm", "base=2", "--max-sandboxes", "4")
    with SimulatedService(simulated_store(tmp_path / "store"), tmp_path / "node", *options) as node:
        first = full_pool(node, 2)
        with ThreadPoolExecutor(3) as threads:
            ids = [made.id for made in threads.map(lambda _: node.client.create(), range(3))]
        used = {serial(node.memory(sandbox_id)) for sandbox_id in ids}
        assert len(used) == 3 and first < used
        metrics = node.http.get("/metrics").text
        assert 'snapbox_warm_creates_total{result="hit",template="base"} 2.0' in metrics
        assert 'snapbox_warm_creates_total{result="miss",template="base"} 1.0' in metrics

        last = full_pool(node, 1)
        (child,) = node.client.fork(ids[0])
        assert not spares(node) and serial(node.memory(child.id)) not in last

        for sandbox_id in ids:
            node.client.kill(sandbox_id)
        assert not full_pool(node, 2) & (used | last)
        assert 'snapbox_warm_ready{template="base"} 2.0' in node.http.get("/metrics").text
        assert node.stop() == 0 and not spares(node)


@pytest.mark.slow
def test_the_pool_follows_what_its_name_stands_for(tmp_path):
    node = SimulatedService(simulated_store(tmp_path / "store"), tmp_path / "node", "--warm", "mine=1")
    node.command[-2:] = ["-c", LOOKS_UP_OFTEN]
    with node:
        source = node.client.create().id

        def publish(memory):
            node.memory(source).write_bytes(memory)
            node.client.request("POST", f"/sandboxes/{source}/snapshots", {"name": "mine"})
            assert node.memory(node.client.create("mine").id).read_bytes() == memory

        publish(b"old")
        old = full_pool(node, 1, "mine")
        assert any("cannot keep mine warm" in event["message"] for event in node.events())
        publish(b"new")
        new = eventually(lambda: spares(node) - old, 20)
        assert full_pool(node, 1, "mine") == new

        node.client.request("DELETE", "/templates/mine")
        eventually(lambda: not spares(node), 20)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["a=1", "--warm", "a=2"], "twice"),
        (["a=65"], "--max-sandboxes"),
        (["a"], "TEMPLATE=N"),
        (["a=0"], "least 1"),
    ],
)
def test_a_pool_that_makes_no_sense_is_refused(tmp_path, capsys, monkeypatch, options, cause):
    monkeypatch.setattr("lifecycle.api.logs.configure", lambda level: None)
    try:
        status = main(["serve", "--store", str(tmp_path), "--state-dir", str(tmp_path), "--warm", *options])
    except SystemExit as usage:
        status = usage.code
    assert status and cause in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.guest
@pytest.mark.slow
def test_a_real_spare_gets_its_settings_and_its_network_when_it_is_handed_out(tmp_path):
    with Service(seeded_store(tmp_path / "store"), tmp_path / "node", "--warm", "base=1") as node:
        eventually(lambda: ready(node))
        (dead,) = node.vmm_pids()
        os.kill(dead, signal.SIGKILL)
        (spare,) = eventually(lambda: ready(node) and set(node.vmm_pids()) - {dead})

        rule = {"action": "deny", "hosts": ["closed.test"], "name": "its own rule"}
        body = {"templateID": "base", "envVars": {"WHO": "first"}, "network": {"egressRules": [rule]}}
        sandbox_id = node.client.request("POST", "/v2/sandboxes", body)["sandboxID"]
        assert node.vmm_pids() == [spare]
        sandbox = node.client.connect(sandbox_id)
        who, now, answer = node.client.run(sandbox, "echo $WHO; date +%s; curl -s closed.test").split("\n", 2)
        assert who == "first" and abs(int(now) - time.time()) < 30 and "its own rule" in answer
        events = [line.get("event") for line in node.client.request("GET", f"/sandboxes/{sandbox_id}/audit")]
        assert events.count("create") == 1

        node.client.kill(sandbox_id)
        eventually(lambda: ready(node))
        (left,) = node.vmm_pids()
        assert left != spare
        node.kill()
        node.start()
        assert process_state(left) in (None, "Z")
