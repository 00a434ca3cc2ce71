"""The `snapbox` command."""

import getpass
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest

from gateway.tls.authority import Authority
from lifecycle.cli import main, serve
from lifecycle.client import ApiError, Client
from lifecycle.errors import ServiceError
from tests.support.guest import qemu
from tests.support.service import seeded_store, service  # noqa: F401
from tests.support.simulated import SimulatedService, simulated_store

SNAPBOX = [sys.executable, "-m", "lifecycle"]


def guest(test):
    return pytest.mark.guest(pytest.mark.slow(test))


@pytest.fixture
def snapbox(request, capfd, monkeypatch):
    node = request.getfixturevalue("service")
    monkeypatch.setenv("SNAPBOX_URL", node.url)
    monkeypatch.setenv("SNAPBOX_API_KEY", node.key)

    def call(*arguments, status=0):
        exited = main(arguments)
        printed = capfd.readouterr()
        assert exited == status, printed.err
        return (printed.out + printed.err).strip()

    return call


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "COMMAND"),
        (["serve", "--state-dir", "d"], "--store"),
        (["serve", "--store", "s", "--state-dir", "d", "--port", "70000"], "not a port"),
        (["serve", "--store", "s", "--state-dir", "d", "--lease", "0.1"], "at least 2 s"),
        (["serve", "--store", "s", "--state-dir", "d", "--checkpoint-interval", "nan"], "length of time"),
        (["serve", "--store", "s", "--state-dir", "d", "--advertise", "host:1"], "http://HOST:PORT"),
        (["serve", "--store", "s", "--state-dir", "d", "--domain", "https://a.test"], "not a domain"),
        (["serve", "--store", "s", "--state-dir", "d", "--advertise", "http://fd00::5:1"], "in brackets"),
        (["serve", "--store", "s", "--state-dir", "d", "--advertise", "http://a:70000"], "not a port"),
        (["serve", "--store", "s", "--state-dir", "d", "--host", ""], "cannot be empty"),
        (["checkpoint", "x", "--keep", "6M"], "ambiguous"),
        (["create", "--timeout", "6M"], "ambiguous"),
        (["list", "--url", ""], "cannot be empty"),
        (["bench", "--url", ""], "cannot be empty"),
        (["secret", "set"], "needs the secret's name"),
        (["approve", "--deny"], "need a question's id"),
        (["quota", "--team", "a"], "at least one quota"),
        (["list", "a\u202eb"], r"a\u202eb"),
        (["fork", "x", "--count", "0"], "at least 1"),
        (["list", "--metadata", "a"], "NAME=VALUE"),
    ],
)
def test_wrong_usage_exits_with_2_and_names_the_cause(arguments, words, capsys):
    with pytest.raises(SystemExit) as exited:
        main(arguments)
    # The lines before the last give the usage, which names every option.
    assert exited.value.code == 2 and words in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ([], "SNAPBOX_API_KEY"),
        (["--key", "k", "--url", "http://127.0.0.1:9"], "is `snapbox serve` running?"),
        (["--key", "k", "--url", "127.0.0.1"], "127.0.0.1"),
    ],
)
def test_a_missing_service_or_key_is_explained(options, words, capsys):
    assert main(["list", *options]) == 1
    assert words in capsys.readouterr().err


def test_a_message_cannot_drive_the_terminal(capsys):
    assert main(["list", "--key", "k", "--url", "http://127.0.0.1:9/a\u202eb"]) == 1
    assert r"a\u202eb" in capsys.readouterr().err


@pytest.mark.parametrize("scheme", ["https", "HTTPS"])
def test_a_certificate_is_checked_however_the_scheme_is_spelt(scheme):
    context = Authority.generate().context("untrusted.test")
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.handle_request, daemon=True).start()
        with (
            Client(f"{scheme}://127.0.0.1:{server.server_port}", "key") as client,
            pytest.raises(ApiError, match="CERTIFICATE_VERIFY_FAILED"),
        ):
            client.me()


def test_ctrl_d_in_place_of_a_secret_shows_no_traceback(monkeypatch):
    def ctrl_d(prompt):
        raise EOFError

    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr(getpass, "getpass", ctrl_d)
    with pytest.raises(SystemExit, match="no value was typed"):
        main(["secret", "set", "token", "--key", "k", "--url", "http://127.0.0.1:9"])


@pytest.mark.slow
def test_a_key_may_end_in_a_line_break_and_deleting_a_secret_prints_json(tmp_path, capsys):
    with SimulatedService(simulated_store(tmp_path / "store"), tmp_path / "node") as node:
        with Client(node.url, f"{node.key}\r\n") as client:
            client.request("POST", "/secrets", {"name": "token", "value": "hidden"})
        assert main(["secret", "delete", "token", "--json", "--url", node.url, "--key", node.key]) == 0
        assert json.loads(capsys.readouterr().out) == {"deleted": "token"}
        assert node.client.request("GET", "/secrets") == []


def test_ctrl_c_during_start_up_shows_no_traceback():
    code = """if True:
        import signal, sys
        interrupt = lambda: signal.raise_signal(2)
        sys.addaudithook(lambda name, args: (name, *args[:1]) == ("import", "httpx") and interrupt())
        signal.signal(2, signal.default_int_handler)
        from lifecycle.cli import main
        sys.exit(main(["list"]))
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, "")


def test_another_accounts_state_folder_is_left_alone(tmp_path, monkeypatch):
    (tmp_path / "lock").touch()
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(ServiceError, match="belongs to a node of the account"):
        serve._lock(tmp_path)


def test_a_key_file_as_an_editor_saves_it(tmp_path):
    (tmp_path / "api-key").write_bytes("e2b_key\r\n".encode("utf-8-sig"))
    assert serve._key(tmp_path, as_json=False) == "e2b_key"
    (tmp_path / "api-key").write_bytes("e2b_key\r\n".encode("utf-16"))
    with pytest.raises(ServiceError, match="UTF-16"):
        serve._key(tmp_path, as_json=False)


def test_a_node_listens_on_ipv6_and_ipv4_at_once():
    """Or, on a host without IPv6, makes do with IPv4."""
    with serve._listen(serve._host("[::]"), 0) as listener:
        assert listener.getsockname()[0] == ("::" if socket.has_dualstack_ipv6() else "0.0.0.0")
        socket.create_connection(("127.0.0.1", listener.getsockname()[1])).close()


def test_client_commands_load_no_heavy_library():
    code = "import sys, lifecycle.cli as c; c.make_parser(); print(*{'fastapi', 'boto3'} & {*sys.modules})"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "\n"


@guest
def test_doctor_says_how_to_fix_what_is_missing(tmp_path):
    qemu()
    healthy = subprocess.run([*SNAPBOX, "doctor", "--json"], capture_output=True, text=True)
    assert healthy.returncode == 0 and {c["name"]: c["ok"] for c in json.loads(healthy.stdout)}["qemu"]
    bare = subprocess.run([*SNAPBOX, "doctor"], env={"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert bare.returncode == 1 and "fix: install the package qemu-system-x86" in bare.stdout


@guest
def test_serve_makes_its_store_and_shows_a_generated_key_once(tmp_path):
    qemu()
    command = [
        *SNAPBOX,
        "serve",
        "--store",
        tmp_path / "new",
        "--state-dir",
        tmp_path / "node",
        "--port",
        "0",
    ]

    def run_node(check):
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        ) as process:
            try:
                printed = ""
                while "serving at" not in printed:
                    printed += process.stdout.readline() or pytest.fail("it ended")
                check(printed, printed.split()[-1])
            finally:
                process.send_signal(signal.SIGTERM)
        assert process.returncode == 0

    keys = []

    def first(printed, url):
        keys.extend(re.findall(r"e2b_[0-9a-f]{40}", printed))
        assert url.startswith("http://127.0.0.1:") and httpx.get(f"{url}/v2/sandboxes").status_code == 401
        twin = subprocess.run(command, capture_output=True, text=True)
        assert twin.returncode == 1 and "each node needs its own" in twin.stderr

    def second(printed, url):
        assert "e2b_" not in printed
        assert httpx.get(f"{url}/v2/sandboxes", headers={"X-API-Key": keys[0]}).json() == []

    run_node(first)
    run_node(second)
    assert os.stat(tmp_path / "node" / "api-key").st_mode & 0o077 == 0


@guest
def test_a_sandboxs_life_on_the_command_line(snapbox):
    name = snapbox("create", "--timeout", "1h")
    assert snapbox("exec", name, "echo one > file; cat file; exit 3", status=3) == "one"
    assert snapbox("exec", "--user", "root", "--env", "A=b", name, "--", "printenv", "USER", "A") == "root\nb"
    assert snapbox("exec", name, "--", "printf", "%s|", "$(id)", "a b", "-n") == "$(id)|a b|-n|"
    made = snapbox("checkpoint", name, "--label", "good", "--keep", "7d")
    snapbox("exec", name, "rm file")
    assert "To undo" in snapbox("rollback", name, "good")
    assert re.search(rf"{made[:12]} .* requested +good .* head, until", snapbox("history", name))
    child = snapbox("fork", name, "--checkpoint", made)
    snapbox("pause", name)
    assert re.search(rf"{name} +paused +base", snapbox("list"))
    assert [shown["sandboxID"] for shown in json.loads(snapbox("list", "--state", "running", "--json"))] == [
        child
    ]
    snapbox("resume", name)
    assert snapbox("exec", name, "cat file") == snapbox("exec", child, "cat file") == "one"
    snapbox("checkpoint", name, "--delete", "good")
    assert not any(entry["label"] for entry in json.loads(snapbox("history", name, "--json")))
    assert "was not found" in snapbox("kill", "nothing", name, child, status=1)
    assert snapbox("list", "--json") == "[]"


@guest
def test_exec_passes_standard_input_on(snapbox, request):
    node, name = request.getfixturevalue("service"), snapbox("create")
    text = os.urandom(200_000).hex()
    assert node.snapbox("exec", name, "cat > f", input=text).returncode == 0
    assert snapbox("exec", name, "cat f") == text
    with open("/dev/zero", "rb") as endless:
        early = node.snapbox("exec", name, "head -c 3 | wc -c; exit 7", stdin=endless)
    assert (early.returncode, early.stdout, early.stderr) == (7, "3\n", "")
    assert node.snapbox("exec", "-n", name, "cat", input="unread").stdout == ""

    def torn():
        yield b"half"
        raise OSError("the source failed")

    with pytest.raises(ApiError, match="did not get all of its input: the source failed"):
        node.client.execute(node.client.connect(name), ["/bin/cat"], lambda *_: None, stdin=torn())
    assert "which is 6 minutes" in snapbox("checkpoint", name, "--label", "brief", "--keep", "6m")
    snapbox("checkpoint", name, "--delete", "brief")
    assert "pause it first" in snapbox("resume", "--reboot", name, status=1)
    snapbox("kill", name)


@guest
@pytest.mark.long
def test_a_template_is_built_used_and_deleted(snapbox):
    options = ["--memory", "256", "--env", "A=b", "--setup", "echo built > /etc/mark; echo progress"]
    assert "  progress" in snapbox("template", "build", "mine", *options)
    assert re.search(r"mine +1 +256 MiB", snapbox("template", "list"))
    name = snapbox("create", "mine")
    snapbox("template", "delete", "mine")
    assert snapbox("exec", name, "cat /etc/mark; echo $A") == "built\nb"
    snapbox("kill", name)
    assert "no template" in snapbox("create", "mine", status=1)
    assert "cannot name a template" in snapbox("template", "build", "Not Valid", status=1)
    assert "tar" in snapbox("template", "build", "mine", "--tarball", __file__, status=1)


@guest
def test_bench_times_each_operation(snapbox):
    measured = json.loads(snapbox("bench", "--url", os.environ["SNAPBOX_URL"], "--rounds", "1", "--json"))
    operations = {name.partition(",")[0] for name, (seconds,) in measured["seconds"].items() if seconds > 0}
    assert operations == {"create", "checkpoint", "rollback", "fork", "pause", "resume"}
    assert snapbox("list", "--json") == "[]"


@guest
def test_the_demo_tells_the_whole_story(folder):
    command = [*SNAPBOX, "demo", "--vmm", "qemu", "--store", seeded_store(folder / "store")]
    demo = subprocess.run(command, capture_output=True, text=True)
    assert demo.returncode == 0, demo.stderr
    for words in (
        "after: find . -name '*.tmp*' -delete",
        "removed  /home/user/invoice.tmpl",
        "Total: 49",
        "holds 0 files",
        "plan right",
        'from checkpoint "chosen"',
        "plan left onward",
        "got the token",
    ):
        assert words in demo.stdout
