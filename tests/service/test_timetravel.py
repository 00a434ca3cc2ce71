"""Checkpoints, rollback, fork and snapshots on one node."""

import e2b
import pytest

from lifecycle.client import ApiError
from tests.service.guests import FaultyQemu, note, routed, run, start_notebook, state_of
from tests.support.service import Service, eventually, scratch_folder, seeded_store

pytestmark = [pytest.mark.guest, pytest.mark.slow]


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with scratch_folder(tmp_path_factory, "timetravel") as folder:
        qemu = FaultyQemu(folder / "bin")
        options = ["--checkpoint-interval", "0"]
        with Service(seeded_store(folder / "store"), folder / "node", *options, env=qemu.env) as node:
            node.qemu = qemu
            yield node


def test_rollback_restores_memory_and_disk_and_can_be_undone(node, create):
    sandbox = create()
    name = sandbox.sandbox_id
    start_notebook(sandbox, "one")
    sandbox.files.write("work/file", "precious")
    good = node.client.checkpoint(name, "good/../ 好")
    assert good.durable and good.new_bytes > 0 and good.frozen_s > 0
    run(sandbox, "rm -rf work")
    note(sandbox, "two")

    back = node.client.rollback(name, good.label)
    assert back.checkpoint.id == good.id
    assert (note(sandbox, "three"), sandbox.files.read("work/file")) == ("one three", "precious")
    history = node.client.history(name)
    assert [(c.kind, c.head) for c in history] == [
        ("abandoned", False),
        ("requested", True),
        ("start", False),
    ]

    node.client.rollback(name, back.abandoned.id[:8])
    assert (note(sandbox), sandbox.files.exists("work")) == ("one two", False)
    eventually(lambda: len(node.vmm_pids()) == 1)

    sandbox.pause()
    node.client.rollback(name, good.id)
    assert note(sandbox, "four") == "one four"
    sandbox.pause()
    assert note(sandbox.connect()) == "one four"

    node.client.delete_checkpoint(name, good.label)
    with pytest.raises(ApiError, match="no checkpoint") as refusal:
        node.client.rollback(name, good.id)
    assert refusal.value.status == 404


def test_network_policy_is_not_rolled_back(node, create):
    sandbox = create(network={"allow_out": ["old.example.test"]})
    made = node.client.checkpoint(sandbox.sandbox_id)
    sandbox.update_network({"allow_out": ["new.example.test"]})
    node.client.rollback(sandbox.sandbox_id, made.id)
    (child,) = node.client.fork(sandbox.sandbox_id, checkpoint=made.id)
    for name in (sandbox.sandbox_id, child.id):
        assert e2b.Sandbox.get_info(name, **node.opts).network["allow_out"] == ["new.example.test"]


def test_streaming_output_loses_and_repeats_no_byte_across_checkpoints(node, create):
    sandbox = create()
    counting = "n=0; until [ -e /tmp/stop ]; do echo $((n++)); done; echo end $n"
    command = sandbox.commands.run(counting, background=True, timeout=0)
    output, marks = [], []
    for stdout, _, _ in command:
        output.append(stdout)
        if len(marks) < 3 and len(output) > 3 * len(marks):
            marks.append(node.client.checkpoint(sandbox.sandbox_id))
            if len(marks) == 3:
                sandbox.files.write("/tmp/stop", "")
    *numbers, last = "".join(output).splitlines()
    assert len(marks) == 3 and last == f"end {len(numbers)}"
    assert numbers == [str(n) for n in range(len(numbers))]


def test_the_api_says_which_checkpoints_are_durable(node, create):
    name = create().sandbox_id
    made = node.client.checkpoint(name, "quick", wait=False)
    assert not made.durable
    eventually(lambda: node.client.history(name)[0].durable)
    assert node.client.history(name)[0].id == made.id


def test_each_fork_has_its_own_id_token_disk_and_entropy(node, create):
    parent = create(metadata={"job": "7"})
    start_notebook(parent, "one")
    family = [parent, *parent.fork(count=2)]
    assert len({sandbox.sandbox_id for sandbox in family}) == 3
    assert len({sandbox._envd_access_token for sandbox in family}) == 3
    noise = {run(s, f"echo {n} > mine; od -An -N16 -tx1 /dev/urandom") for n, s in enumerate(family)}
    assert len(noise) == 3
    assert [(s.files.read("mine"), note(s, n)) for n, s in enumerate(family)] == [
        (f"{n}\n", f"one {n}") for n in range(3)
    ]
    assert family[1].get_info().metadata == {"job": "7"}
    with_parents = routed(family[1], **{"X-Access-Token": parent._envd_access_token})
    assert node.http.get("/health", headers=with_parents).status_code == 401


def test_fork_of_a_paused_sandbox_and_of_a_past_checkpoint(node, create):
    parent = create()
    start_notebook(parent, "one")
    node.client.checkpoint(parent.sandbox_id, "past")
    note(parent, "two")
    parent.pause()
    assert node.client.checkpoint(parent.sandbox_id, "for review").label == "for review"
    (present,) = parent.fork()
    (past,) = node.client.fork(parent.sandbox_id, checkpoint="past")
    assert (note(present), note(node.connect(past.id))) == ("one two", "one")
    assert state_of(node, parent) == "paused"


def test_a_failed_rollback_or_fork_leaves_the_sandbox_as_it_was(node, create):
    sandbox = create()
    name = sandbox.sandbox_id
    start_notebook(sandbox, "one")
    node.client.checkpoint(name, "good")
    note(sandbox, "two")

    node.qemu.refuse_next()
    failed = node.http.post(f"/sandboxes/{name}/rollback", json={"checkpoint": "good"})
    assert (failed.status_code, failed.headers["Should-Retry"]) == (500, "false")
    assert note(sandbox, "three") == "one two three"

    # One child of two fails. A retryable status here would make the SDK fork the other again.
    node.qemu.refuse_next()
    children = sandbox.fork(count=2)
    assert sorted(isinstance(child, Exception) for child in children) == [False, True]
    assert len(node.client.sandboxes()) == len(node.vmm_pids()) == 2

    sandbox.pause()
    node.qemu.refuse_next()
    with pytest.raises(ApiError):
        node.client.rollback(name, "good")
    assert state_of(node, sandbox) == "paused"
    assert note(sandbox.connect()) == "one two three"


def test_snapshots_outlive_their_sandbox_and_start_others(node, create):
    def listed(**query):
        return [s.snapshot_id for s in e2b.Sandbox.list_snapshots(**query, **node.opts).next_items()]

    source = create(envs={"FROM": "source"})
    start_notebook(source, "one")
    unnamed = source.create_snapshot()
    assert source.create_snapshot("ready").snapshot_id == "ready:default"
    note(source, "two")
    named = source.create_snapshot("ready")
    assert (unnamed.names, named.names) == ([], ["ready:default"])
    assert listed() == listed(sandbox_id=source.sandbox_id) == [named.snapshot_id, unnamed.snapshot_id]
    assert (listed(name="ready"), listed(sandbox_id="other")) == ([named.snapshot_id], [])
    for name in ("base", "no spaces"):
        with pytest.raises(e2b.SandboxException, match="400"):
            source.create_snapshot(name)
    source.kill()

    assert note(create(unnamed.snapshot_id)) == "one"
    made = create("ready")
    for snapshot in (unnamed, named):
        assert e2b.Sandbox.delete_snapshot(snapshot.snapshot_id, **node.opts) is True
    assert e2b.Sandbox.delete_snapshot(named.snapshot_id, **node.opts) is False
    assert (note(made), run(made, "echo $FROM"), listed()) == ("one two", "source", [])


def test_a_snapshot_of_the_file_system_alone_boots(node, create):
    source = create()
    run(source, "echo disk > file; echo memory > /dev/shm/file")
    snapshot = source.create_snapshot(mode="filesystem")
    assert run(create(snapshot.snapshot_id), "cat file; ls /dev/shm") == "disk"
    assert run(source, "cat /dev/shm/file") == "memory"
    assert e2b.Template.delete(snapshot.snapshot_id, **node.opts)
