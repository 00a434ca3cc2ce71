"""Real guests on two real nodes, driven through the E2B SDK."""

import json
import os
import shlex
import socket
import subprocess
import zipfile
from pathlib import Path

import pytest
from e2b import Secret, SecretNotFoundException
from e2b.exceptions import SandboxException

from gateway import wiring
from snapstore.store import Store
from tests.gateway.cluster import InsideService
from tests.gateway.rig import injecting
from tests.gateway.world import FORBIDDEN, INTERNAL, NODE, RESOLVER, SHARED
from tests.support.service import eventually, scratch_folder, seeded_store

pytestmark = [pytest.mark.guest, pytest.mark.slow]

ALLOWED = ["allowed.test", "api.test", "rebind.test"]
LONG = ("--lease", "120", "--checkpoint-interval", "3600")


@pytest.fixture(scope="module")
def node(_world, tmp_path_factory):
    with (
        scratch_folder(tmp_path_factory, "egress") as folder,
        InsideService(_world, seeded_store(folder / "store"), folder / "first", *LONG) as node,
    ):
        yield node


def create(node, **options):
    sandbox = node.create(**options)
    sandbox.files.write("/tmp/in_guest.py", Path(__file__).with_name("in_guest.py").read_text())
    return sandbox


@pytest.fixture(scope="module")
def sandbox(node):
    sandbox = create(node, network={"allow_out": ALLOWED})
    yield sandbox
    sandbox.kill()


@pytest.fixture
def fresh(node):
    made = []
    yield lambda **options: made.append(create(node, **options)) or made[-1]
    for sandbox in made:
        sandbox.kill()


def run(sandbox, command, **options):
    return sandbox.commands.run(command, timeout=500, **options).stdout


def attempt(sandbox, *arguments):
    return json.loads(
        run(sandbox, shlex.join(["python3", "/tmp/in_guest.py", *map(str, arguments)]), user="root")
    )


def test_forged_dns_and_hosts_lead_only_to_the_allowed_server(sandbox, world):
    assert attempt(sandbox, "forged_names", FORBIDDEN) == [[FORBIDDEN, 200, 200]] * 2
    assert {address for address, _ in world.connections} == {SHARED}


def test_a_forbidden_site_on_the_same_address(sandbox, world):
    expected = {"sni": 403, "host": 421, "plain": 403, "kept alive": [200, 421], "no sni": [403, 403]}
    assert attempt(sandbox, "shared_address", SHARED) == expected
    assert [request.host for request in world.requests] == ["allowed.test"]


def test_the_servers_record_once_a_change_of_policy_allows_them(sandbox, world):
    command = "curl -sS http://forbidden.test/ http://neighbour.test/"
    assert run(sandbox, command).count('Egress rule "not in allowOut" refused GET') == 2
    assert not world.connections and not world.queries
    sandbox.update_network({"allow_out": ["forbidden.test", "neighbour.test"]})
    try:
        run(sandbox, command)
    finally:
        sandbox.update_network({"allow_out": ALLOWED})
    assert world.hosts_reached() == {"forbidden.test", "neighbour.test"}
    assert (FORBIDDEN, 80) in world.connections


def test_rebinding(sandbox, world):
    assert "hello" in run(sandbox, "curl -sS http://rebind.test/")
    world.names["rebind.test"] = INTERNAL
    assert f"{INTERNAL} is a reserved address" in run(sandbox, "curl -sS http://rebind.test/")
    assert world.connections == [(SHARED, 80)]


def test_dns_udp_icmp_and_ipv6_carry_nothing_out(sandbox, world):
    drain = world.wiretap()
    attempt(sandbox, "other_packets", "smuggled", RESOLVER, FORBIDDEN, wiring.GATEWAY_MAC)
    run(sandbox, "curl -sS http://allowed.test/control")
    wire = drain()
    assert b"/control" in wire and b"smuggled" not in wire


def test_another_mac_or_address_changes_nothing(fresh, world):
    sandbox = fresh(network={"allow_out": ["allowed.test"]})
    assert attempt(sandbox, "changed_identity", FORBIDDEN, NODE, wiring.GUEST_MAC) == [403, 200, False]
    assert world.connections == [(SHARED, 80)]


def test_an_open_sandbox_reaches_neither_another_sandbox_nor_the_api(node, sandbox, fresh, world):
    server = sandbox.commands.run("python3 -u -m http.server 8000 2>&1", background=True, timeout=0)
    eventually(lambda: run(sandbox, f"curl -so /dev/null {wiring.GUEST_ADDRESS}:8000 && echo up || true"))
    other = fresh()
    assert "hello" in run(other, "curl -sS http://forbidden.test/")
    # Every guest has this address, and no other leads to one.
    assert attempt(other, "fetch", wiring.GUEST_ADDRESS, 8000, "guest") is None
    with world.node.call(socket.create_server, ("0.0.0.0", 0)) as beside_the_api:
        beside_the_api.setblocking(False)
        for address in (wiring.GATEWAY_ADDRESS, NODE):
            for port in (node.port, beside_the_api.getsockname()[1]):
                assert "allow_private" in run(other, f"curl -sS {address}:{port}/health")
        with pytest.raises(BlockingIOError):
            beside_the_api.accept()
    server.kill()


@pytest.fixture
def project(world):
    """A wheel and a git repository on the allowed server."""
    (world.files / "simple/tiny").mkdir(parents=True)
    with zipfile.ZipFile(world.files / "simple/tiny/tiny-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "print('tiny works')")
        wheel.writestr("tiny-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n")
        wheel.writestr(
            "tiny-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        wheel.writestr("tiny-1.0.dist-info/RECORD", "")
    repository = world.files / "tiny.git"
    subprocess.run(["git", "init", "-q", repository], check=True)
    (repository / "README").write_text("cloned\n")
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    subprocess.run([*git, "add", "README"], check=True)
    subprocess.run([*git, "commit", "-qm", "Start"], check=True)


TOOLS = """set -e; cd $(mktemp -d)
curl -sS https://api.test/echo; echo
git clone -q https://allowed.test/tiny.git; cat tiny/README
export PIP_DISABLE_PIP_VERSION_CHECK=1
pip install -q --no-cache-dir --no-compile --target lib -i https://allowed.test/simple tiny
PYTHONPATH=lib python3 -c 'import tiny, urllib.request as u; print(u.urlopen("https://allowed.test/").status)'
"""


def test_tools_work_across_a_move_and_the_secret_is_nowhere(node, fresh, world, project, tmp_path):
    value, literal, control = (os.urandom(16).hex() for _ in range(3))
    secret = Secret.create("moving", value, **api(node))
    headers = {"Authorization": f"Bearer {Secret.fill(secret)}", "X-Key": literal}
    sandbox = fresh(
        network={"allow_out": ALLOWED, "rules": {"api.test": [{"transform": {"headers": headers}}]}}
    )
    expected = f"[Bearer {'*' * 32}]\ncloned\ntiny works\n200\n"
    assert run(sandbox, TOOLS) == expected
    answer = run(sandbox, "getent hosts allowed.test").split()[0]
    run(sandbox, "curl -sS https://api.test/echo > kept")
    run(sandbox, f"curl -sS http://allowed.test/echo -H 'Authorization: {control}' >> kept; sync")
    sandbox.pause()

    with InsideService(world, node.store, tmp_path / "second", *LONG) as second:
        moved = second.connect(sandbox.sandbox_id)
        assert second.vmm_pids()
        assert run(moved, TOOLS) == expected
        assert "hello" in run(moved, f"curl -sS --resolve allowed.test:443:{answer} https://allowed.test/")
        assert "refused" in run(moved, "curl -sS http://forbidden.test/")
        moved.pause()
        paths = ["/secrets", "/secrets/moving", "/v2/sandboxes", f"/sandboxes/{moved.sandbox_id}"]
        replies = [second.http.get(path).raise_for_status() for path in [*paths, f"{paths[-1]}/audit"]]
        assert len({line["node"] for line in replies[-1].json()}) == 2
        places = [reply.content for reply in replies] + [node.log.read_bytes(), second.log.read_bytes()]

    carried = [seen.headers for seen in world.requests if seen.host == "api.test"]
    assert [(one["Authorization"], one["X-Key"]) for one in carried] == [(f"Bearer {value}", literal)] * 3
    with Store(node.store, cache=tmp_path / "cache", spool=tmp_path / "spool") as store:
        places += [record.value for record in store.records.list()]
        store.restore(f"sandboxes/{sandbox.sandbox_id}", into=tmp_path / "images")
    assert not any(text.encode() in place for text in (value, literal) for place in places)
    found = {image.name: search(image, value, literal, control) for image in (tmp_path / "images").iterdir()}
    assert {name: texts for name, texts in found.items() if texts} == {"mem": {control}, "disk": {control}}


def search(image, *texts):
    """Which of the texts a sparse image holds. Removes it."""
    found, at = set(), 0
    with image.open("rb", buffering=0) as file:
        image.unlink()
        while True:
            try:
                at = file.seek(at, os.SEEK_DATA)
            except OSError:
                return found
            block = file.read((4 << 20) + 100)
            found |= {text for text in texts if text.encode() in block}
            at += 4 << 20


def api(node):
    return {name: node.opts[name] for name in ("api_key", "api_url", "domain")}


def test_policy_follows_a_fork_and_is_not_rolled_back(node, fresh):
    sandbox = fresh(network={"allow_out": ["forbidden.test"]})
    node.client.checkpoint(sandbox.sandbox_id, "wide")
    sandbox.update_network({"allow_out": ["allowed.test"]})
    node.client.rollback(sandbox.sandbox_id, "wide")
    (child,) = node.client.fork(sandbox.sandbox_id)
    for one in (node.client.connect(sandbox.sandbox_id), child):
        output = node.client.run(one, "curl -sS http://allowed.test/ http://forbidden.test/")
        assert output.startswith('hello from allowed.test\nEgress rule "not in allowOut"')
    node.client.kill(child.id)
    for one, events in ((sandbox.sandbox_id, ["create", "update", "rollback"]), (child.id, ["fork"])):
        lines = node.client.request("GET", f"/sandboxes/{one}/audit?action=change")
        assert [line["event"] for line in lines] == events
        assert lines[-1]["network"] == {"allowOut": ["allowed.test"]}


def test_a_grant_made_during_a_pause_applies_to_the_retry(node, fresh, world):
    sandbox = fresh()
    rules = [{"name": "deploys", "action": "ask", "hosts": ["api.test"]}]
    node.client.request("PUT", f"/sandboxes/{sandbox.sandbox_id}/network", {"egressRules": rules})
    sandbox.update_network({"allow_out": ["api.test", "allowed.test"]})
    command = (
        "curl -sS --retry 3 --retry-all-errors --keepalive-time 1 -X POST http://api.test/deploy >/tmp/out"
    )
    sandbox.commands.run(command, background=True, timeout=0).disconnect()
    (question,) = eventually(lambda: node.client.request("GET", "/approvals"))
    sandbox.pause()
    assert "deploys  POST api.test:80/deploy" in node.snapbox("approve").stdout
    assert node.snapbox("approve", question["approvalID"][:8]).stdout.startswith("Allowed once")
    assert not world.requests
    resumed = node.connect(sandbox.sandbox_id)
    eventually(lambda: resumed.files.read("/tmp/out") == "hello from api.test\n")
    assert len(world.requests) == 1
    lines = node.client.request("GET", f"/sandboxes/{sandbox.sandbox_id}/audit?action=change")
    assert [line["event"] for line in lines] == ["create", "update", "update", "resume"]


def test_secrets_through_the_sdk_and_the_command(node, sandbox, world):
    done = node.snapbox("secret", "set", "Typed", input="typed-value\r\n")
    assert (done.returncode, done.stdout) == (0, "${e2b.secrets.typed}\n")
    sandbox.update_network({"allow_out": ALLOWED, "rules": injecting("api.test", done.stdout.strip())})
    run(sandbox, "curl -sS https://api.test/")
    sandbox.update_network({"allow_out": ALLOWED})
    assert world.requests[0].headers["Authorization"] == "typed-value"

    assert Secret.update("typed", "other-value", {"a": "b"}, **api(node)).version == 2
    assert (
        json.loads(node.snapbox("secret", "set", "typed", "--json", input="x").stdout)["currentVersion"] == 3
    )
    assert Secret.get_info("typed", **api(node)).metadata == {"a": "b"}
    assert "typed" in [one.name for one in Secret.list(**api(node)).next_items()]
    assert "${e2b.secrets.typed}" in node.snapbox("secret", "list").stdout
    assert node.snapbox("secret", "delete", "typed").returncode == 0
    assert not Secret.destroy("typed", **api(node))
    with pytest.raises(SecretNotFoundException):
        Secret.get_info("typed", **api(node))


def test_wrong_options_and_a_wrong_policy_file_change_nothing(node, sandbox, world):
    with pytest.raises(SandboxException, match="no scheme, port or path"):
        sandbox.update_network({"allow_out": ["https://forbidden.test"]})

    with node.policy('[[bounds]]\naction = "allow"\nhosts = ["api.test"]'):
        node.reload("[[bounds]]\naction = allow", logged="the old policy stays")
        output = run(sandbox, "curl -sS http://api.test/ http://allowed.test/")
    assert output.startswith('hello from api.test\nEgress rule "bounds"')


def test_a_template_build_gets_the_operators_default(node, world):
    setup = ["curl -sS --fail https://allowed.test/building", "! curl -sS --fail http://forbidden.test/"]
    with node.policy('[[default]]\naction = "allow"\nhosts = ["allowed.test"]'):
        reply = node.http.put("/templates/online", json={"setup": setup, "memoryMB": 256})
    assert "template" in json.loads(reply.text.splitlines()[-1]), reply.text
    assert [request.path for request in world.requests] == ["/building"]
