"""A bucket that stops answering, or refuses writes, under running sandboxes."""

import os
import time

import e2b
import pytest

from lifecycle.client import ApiError
from tests.service.guests import note, run, start_notebook, state_of
from tests.support.proxy import Proxy
from tests.support.service import Service, eventually, process_state, scratch_folder, seeded_store

pytestmark = [pytest.mark.guest, pytest.mark.s3, pytest.mark.slow]

LEASE_S = 8


@pytest.fixture(scope="module")
def bucket(s3_server):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in s3_server.environment().items():
            patch.setenv(name, value)
        return seeded_store(s3_server.fresh_url())


@pytest.fixture
def proxy(s3_server):
    with Proxy(s3_server.endpoint) as proxy:
        yield proxy


@pytest.fixture
def make_node(tmp_path_factory, s3_server, bucket, proxy):
    env = s3_server.environment(proxy.endpoint) | {"SNAPSTORE_S3_PATIENCE": "1"}
    with scratch_folder(tmp_path_factory, "outage") as folder:
        yield lambda name, *options: Service(
            bucket, folder / name, "--checkpoint-interval", "0", *options, env=env
        )


def test_while_the_bucket_is_down_a_pause_fails_clearly_and_the_guest_runs_on(make_node, proxy):
    with make_node("node", "--lease", "600") as node:
        sandbox = node.create()
        start_notebook(sandbox, "one")
        note(sandbox)
        proxy.refuse()
        with pytest.raises(e2b.ServiceBusyException, match="the store is unavailable"):
            sandbox.pause(retries=0)
        # Only the agent's own pages are sure to be on this node already.
        assert sandbox.is_running() and process_state(*node.vmm_pids()) != "T"
        proxy.heal()
        assert note(sandbox, "two") == "one two"

        # Now the cut succeeds, and only its upload fails.
        sandbox.files.write("early", "written before the failed save")
        proxy.inject("503", method="PUT", times=None)
        with pytest.raises(e2b.ServiceBusyException, match="the store is unavailable"):
            sandbox.pause(retries=0)
        assert (state_of(node, sandbox), note(sandbox, "three")) == ("running", "one two three")
        proxy.heal()
        assert sandbox.pause()
        node.stop()
    with make_node("cold") as cold:
        moved = cold.connect(sandbox.sandbox_id)
        assert (note(moved), moved.files.read("early")) == ("one two three", "written before the failed save")
        moved.kill()
        cold.stop()


def test_the_spool_is_bounded_and_a_refused_checkpoints_pages_are_in_the_next(make_node, proxy):
    with make_node("node", "--lease", "600", "--spool-size", "48M") as node:
        sandbox = node.create()
        name = sandbox.sandbox_id
        sandbox.files.write("/dev/shm/0", os.urandom(4 << 20))
        node.client.checkpoint(name)
        proxy.inject("503", method="PUT", path="/(data|packs)/", times=None)
        written = {}
        with pytest.raises(ApiError, match="spool") as refusal:
            for number in range(1, 14):
                written[number] = os.urandom(4 << 20)
                sandbox.files.write(f"/dev/shm/{number}", written[number])
                node.client.checkpoint(name, wait=False)
        assert refusal.value.status == 507
        assert not node.client.history(name)[0].durable
        proxy.heal()
        eventually(lambda: all(entry.durable for entry in node.client.history(name)))
        assert sandbox.pause()
        for number, data in written.items():
            assert sandbox.connect().files.read(f"/dev/shm/{number}", format="bytes") == data
        sandbox.kill()
        node.stop()


def test_after_an_outage_longer_than_the_lease_every_sandbox_carries_on_where_it_was(make_node, proxy):
    with make_node("a", "--lease", LEASE_S) as first, make_node("b", "--lease", LEASE_S) as second:
        nodes = [first, second]
        sandboxes = [node.create() for node in nodes]
        for number, sandbox in enumerate(sandboxes):
            start_notebook(sandbox, number)
        vmms = [node.vmm_pids() for node in nodes]

        proxy.refuse()
        eventually(lambda: all(process_state(pid) == "T" for (pid,) in vmms))
        assert first.http.get("/health").json()["status"] == "no lease"
        time.sleep(LEASE_S / 2)
        proxy.heal()

        eventually(lambda: all(process_state(pid) != "T" for (pid,) in vmms))
        # Long enough for either node to have judged the other, had it counted the outage.
        time.sleep(LEASE_S / 2)
        assert [note(sandbox, "on") for sandbox in sandboxes] == ["0 on", "1 on"]
        assert [node.vmm_pids() for node in nodes] == vmms
        assert [run(sandbox, "echo ok") and sandbox.get_info().metadata for sandbox in sandboxes] == [{}, {}]
