"""Nodes with their own caches and spools, on one encrypted bucket in SeaweedFS."""

import contextlib
import os
import signal
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import e2b
import httpx
import pytest
from websockets.sync.client import connect

from lifecycle.images.programs import find_program
from snapstore.store import Store
from tests.service.guests import FaultyQemu, note, routed, run, start_notebook, state_of
from tests.support.service import Service, eventually, process_state, scratch_folder, seeded_store

pytestmark = [pytest.mark.guest, pytest.mark.s3, pytest.mark.slow]

STORE_KEY = "3d" * 32
OPTIONS = ["--checkpoint-interval", "0", "--upkeep-interval", "0"]
BRIEF_LEASE = ["--lease", "5"]

WRITER = """
import os, sqlite3
db = sqlite3.connect("busy.db", isolation_level=None)
db.executescript("create table t(n integer primary key, v); create index i on t(v)")
while not os.path.exists("stop"):
    db.execute("begin")
    db.executemany("insert into t(v) values (?)", [(os.urandom(300),) for _ in range(20)])
    db.execute("commit")
    open("writing", "w").close()
open("stopped", "w").close()
"""
CHECKER = """
import sqlite3
db = sqlite3.connect("busy.db")
for query in ("pragma integrity_check", "select count(*) % 20 from t"):
    print(db.execute(query).fetchone()[0], end=" ")
"""
WEBSOCKET_GREETER = r"""
import base64, hashlib, re, socket
server = socket.create_server(("127.0.0.1", 8000))
open("listening", "w").close()
client = server.accept()[0]
key = re.search(rb"(?i)sec-websocket-key: (\S+)", client.recv(65536))[1]
accept = base64.b64encode(hashlib.sha1(key + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11").digest())
client.sendall(b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
               b"Sec-WebSocket-Accept: " + accept + b"\r\n\r\n")
frame = client.recv(11, socket.MSG_WAITALL)
client.sendall(b"\x81\x05" + bytes(b ^ frame[2 + n % 4] for n, b in enumerate(frame[6:])).upper())
client.recv(100)
"""


class Cluster:
    def __init__(self, folder, server):
        self.folder = folder
        self.env = server.environment() | {"SNAPSTORE_KEY": STORE_KEY}
        self.location = seeded_store(server.fresh_url(), key=STORE_KEY)

    def node(self, name, *options, env=None):
        return Service(self.location, self.folder / name, *OPTIONS, *options, env=self.env | (env or {}))

    def store(self, name):
        return Store(
            self.location, cache=self.folder / name, spool=self.folder / f"{name}.spool", key=STORE_KEY
        )


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, s3_server):
    with scratch_folder(tmp_path_factory, "cluster") as folder, pytest.MonkeyPatch.context() as patch:
        for name, value in s3_server.environment().items():
            patch.setenv(name, value)
        yield Cluster(folder, s3_server)


@pytest.fixture(scope="module")
def node(cluster):
    with cluster.node("first") as first:
        yield first


@pytest.fixture(scope="module")
def other(cluster):
    with cluster.node("second") as second:
        yield second


def test_any_node_lists_controls_and_forwards(node, other, create):
    name = create().sandbox_id
    far = other.connect(name)
    assert [(shown["sandboxID"], shown["node"]) for shown in other.client.sandboxes()] == [(name, node.url)]
    start_notebook(far, "one")
    data = os.urandom(1 << 20)
    far.files.write("a b/../data", data)
    assert urllib.request.urlopen(far.download_url("data")).read() == data
    assert other.client.checkpoint(name, "far").id == node.client.history(name)[0].id
    assert other.http.get("/health", headers=routed(far)).status_code == 401

    far.files.write("greeter.py", WEBSOCKET_GREETER)
    far.commands.run("python3 greeter.py", background=True, timeout=0).disconnect()
    eventually(lambda: far.files.exists("listening"))
    with connect(
        other.url.replace("http", "ws"), additional_headers=routed(far, 8000), open_timeout=120
    ) as ws:
        ws.send("hello")
        assert ws.recv(120) == "HELLO"
    assert (len(node.vmm_pids()), len(other.vmm_pids())) == (1, 0)

    assert far.pause()
    assert note(far.connect(), "two") == "one two"
    assert (len(node.vmm_pids()), len(other.vmm_pids())) == (0, 1)
    assert note(node.connect(name)) == "one two"
    assert e2b.Sandbox.kill(name, **node.opts) and other.vmm_pids() == []


def test_nodes_authenticate_each_other(cluster, node, create):
    name = create().sandbox_id
    forged = httpx.get(f"{node.url}/v2/sandboxes", headers={"X-Snapbox-Peer": "1:" + "0" * 64})
    assert forged.status_code == 401
    with cluster.node("stranger", env={"SNAPBOX_API_KEY": "e2b_" + "0" * 40}) as stranger:
        refused = stranger.http.post(f"/sandboxes/{name}/pause")
        assert refused.status_code == 503 and "SNAPBOX_API_KEY" in refused.text
        stranger.stop()
    assert len(node.vmm_pids()) == 1


def test_two_nodes_that_resume_at_once_yield_one_owner(node, other, create):
    sandbox = create()
    start_notebook(sandbox, "one")
    path = f"/v2/sandboxes/{sandbox.sandbox_id}/connect"
    for _ in range(2):
        sandbox.pause()
        with ThreadPoolExecutor() as pool:
            statuses = pool.map(lambda each: each.http.post(path).status_code, [node, other])
        assert sorted(statuses) == [200, 201]
        assert len(node.vmm_pids() + other.vmm_pids()) == 1
    assert note(sandbox, "two") == note(other.connect(sandbox.sandbox_id)) == "one two"


def test_memory_and_disk_are_of_one_instant_under_a_busy_sqlite_writer(cluster, node, other, create, folder):
    sandbox = create()
    sandbox.files.write_files([{"path": "writer.py", "data": WRITER}, {"path": "check.py", "data": CHECKER}])
    sandbox.commands.run("python3 writer.py", background=True, timeout=0).disconnect()
    eventually(lambda: sandbox.files.exists("writing"))
    made = [node.client.checkpoint(sandbox.sandbox_id) for _ in range(3)][-1]
    sandbox.pause()

    other.client.rollback(sandbox.sandbox_id, made.id)
    assert len(other.vmm_pids()) == 1
    sandbox.files.write("stop", "")
    eventually(lambda: sandbox.files.exists("stopped"))
    # With the page cache dropped, what memory believed must agree with what the disk holds.
    run(sandbox, "sync; echo 3 > /proc/sys/vm/drop_caches", user="root")
    assert run(sandbox, "python3 check.py") == "ok 0"
    run(sandbox, "sync")
    with cluster.store("checker") as store:
        store.restore(other.client.checkpoint(sandbox.sandbox_id).id, {"disk": folder / "disk"})
    e2fsck = find_program("e2fsck", "e2fsprogs")
    subprocess.run([e2fsck, "-p", "-E", "journal_only", folder / "disk"], capture_output=True)
    checked = subprocess.run([e2fsck, "-fn", folder / "disk"], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout


def test_forks_outlive_a_killed_and_collected_parent_and_can_move(cluster, node, other, create):
    parent = create()
    start_notebook(parent, "one")
    parent.files.write("shared", "from the parent")
    node.client.checkpoint(parent.sandbox_id)
    children = parent.fork(count=2)
    parent.kill()
    with cluster.store("collector") as store:
        assert f"sandboxes/{parent.sandbox_id}" not in [branch.name for branch in store.list()]
        assert store.gc().freed_bytes > 0
    for number, child in enumerate(children):
        run(child, f"echo {number} > mine; sync")
        assert note(child, number) == f"one {number}"
        child.pause()
    for number, child in enumerate(children):
        moved = other.connect(child.sandbox_id)
        assert (note(moved), run(moved, "cat mine shared")) == (f"one {number}", f"{number}\nfrom the parent")
    assert len(other.vmm_pids()) == 2


def test_when_an_owner_dies_another_node_resumes_and_says_from_where(cluster, node, create):
    with cluster.node("doomed", *BRIEF_LEASE) as doomed:
        sandbox = doomed.create()
        start_notebook(sandbox, "one")
        made = doomed.client.checkpoint(sandbox.sandbox_id)
        note(sandbox, "lost")
    assert node.client.connect(sandbox.sandbox_id).recovered_from == made.id
    assert note(node.connect(sandbox.sandbox_id), "two") == "one two"


def test_a_stopped_superseded_and_woken_owner_cannot_commit_and_ends_its_vm(cluster, node, create):
    with cluster.node("sleeper", *BRIEF_LEASE, "--checkpoint-interval", "3") as sleeper:
        sandbox = sleeper.create()
        name = sandbox.sandbox_id
        start_notebook(sandbox, "one")
        sleeper.client.checkpoint(name)
        (vmm,) = sleeper.vmm_pids()
        os.kill(sleeper.pid, signal.SIGSTOP)
        try:
            moved = node.connect(name)
            assert note(moved, "new") == "one new"
            head = node.client.checkpoint(name).id
        finally:
            os.kill(sleeper.pid, signal.SIGCONT)
        # Its automatic checkpoint is overdue, and this request reaches it as it wakes.
        assert note(sandbox) == "one new"
        eventually(lambda: process_state(vmm) is None)
        with cluster.store("witness") as store:
            assert store.branch(f"sandboxes/{name}").head == head
        assert run(sleeper.create(), "echo serving again") == "serving again"
        sleeper.stop()


def test_a_node_that_cannot_load_a_snapshot_passes_it_on_or_says_why(cluster, node, create, folder):
    with cluster.node("newer", env=FaultyQemu(folder / "bin", version="99.0").env) as newer:
        sandbox = create()
        start_notebook(sandbox, "one")
        sandbox.pause()
        assert note(newer.connect(sandbox.sandbox_id)) == "one"
        assert newer.vmm_pids() == []

        # Both writes are only in the guest's page cache when the pause begins.
        run(sandbox, "echo old > file; sync")
        sandbox.files.write_files([{"path": "file", "data": "disk"}, {"path": "new", "data": " too"}])
        sandbox.pause()
        newer.connect(sandbox.sandbox_id, on_resume="reboot")
        assert (run(sandbox, "cat file new"), len(newer.vmm_pids())) == ("disk too", 1)
        assert sandbox.get_info().metadata == {}
        assert newer.stop() == 0
    with pytest.raises(e2b.SandboxException, match=r"no node can load.*'99\.0'.*reboot"):
        sandbox.connect()
    assert state_of(node, sandbox) == "paused"


def test_a_drained_nodes_sandboxes_carry_on_elsewhere(cluster, node, create):
    with contextlib.ExitStack() as stack:
        leaving = stack.enter_context(cluster.node("leaving"))
        sandbox = node.connect(leaving.create().sandbox_id)
        start_notebook(sandbox, "one")
        assert leaving.stop() == 0
    assert note(sandbox, "two") == "one two"
    assert node.client.connect(sandbox.sandbox_id).recovered_from is None
