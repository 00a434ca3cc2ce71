"""envd's protocol at its edges. tests/sdk runs the ordinary calls on real guests."""

import asyncio
import base64
import gzip
import json
import os
import random
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
from e2b import CommandExitException, FileType, InvalidArgumentException, SandboxException, TimeoutException

from lifecycle.api import envd
from lifecycle.api.envd.multipart import Parts
from lifecycle.machine.channel import GuestError
from tests.agent.harness import TOKEN
from tests.support.service import eventually, process_state

STREAMING = {"content-type": "application/connect+json"}
OCTETS = {"content-type": "application/octet-stream"}


def envelope(message):
    payload = json.dumps(message).encode()
    return struct.pack(">BI", 0, len(payload)) + payload


def stream_call(front, method, body, **headers):
    data = front.http.post(f"/process.Process/{method}", content=body, headers=STREAMING | headers).content
    found = []
    while data:
        end = 5 + struct.unpack_from(">I", data, 1)[0]
        found.append(json.loads(data[5:end]))
        data = data[end:]
    return found


def alive(pid):
    return process_state(pid) not in (None, "Z")


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        (b"", "no message"),
        (b"\0\0\0\0\x09{", "ends inside"),
        (b"\0\xff\xff\xff\xff", "may take 1 MiB"),
        (b"\x01\0\0\0\0", "compressed"),
        (b"\0\0\0\0\x01{", "Invalid JSON"),
        (struct.pack(">BI", 0, 50000) + b"[" * 50000, "recursion"),
        (envelope({}), "process: Field required"),
        (envelope({"process": {"cmd": "true"}}) * 2, "one message"),
        (envelope({"process": {"cmd": "true", "nice": 5}}), "process.nice: not supported"),
        (envelope({"process": {"cmd": "true", "args": ["a\0b"]}}), "NUL"),
        (envelope({"process": {"cmd": "true", "envs": {"A=B": "c"}}}), "'='"),
        (envelope({"process": {"cmd": "true", "cwd": "/no/such/place"}}), "cannot work in /no/such/place"),
        (envelope({"process": {"cmd": "/no/such/program"}}), "cannot run /no/such/program"),
        (envelope({"process": {"cmd": "true", "args": ["x" * 200_000]}}), "too long"),
        (envelope({"process": {"cmd": "true", "args": ["x" * 1_048_500]}}), "may take 1048576 bytes"),
        (envelope({"process": {"cmd": "true"}, "pty": {"size": {"cols": 70000}}}), "pty.size.cols"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_start_gets_a_connect_error_that_names_the_cause(front, body, complaint):
    (outcome,) = stream_call(front, "Start", body)
    assert outcome["error"]["code"] in ("invalid_argument", "unimplemented")
    assert complaint in outcome["error"]["message"]


@pytest.mark.parametrize(
    ("method", "body", "headers", "status", "complaint"),
    [
        ("process.Process/SendSignal", {"process": {}, "signal": 9}, {}, 400, "exactly one"),
        ("process.Process/SendSignal", {"process": {"pid": 1}}, {}, 400, "signal"),
        ("process.Process/SendSignal", {"process": {"pid": 0}, "signal": 9}, {}, 404, "process 0 not found"),
        ("process.Process/SendInput", {"process": {"pid": 1}, "input": {"stdin": "*"}}, {}, 400, "base64"),
        ("process.Process/List", {}, {"connect-timeout-ms": "soon"}, 400, "whole number"),
        ("process.Process/List", {}, {"content-type": "application/proto"}, 415, "application/json"),
        ("process.Process/List", {}, {"content-encoding": "gzip"}, 501, "not supported"),
        ("filesystem.Filesystem/Stat", {}, {"authorization": "Basic ***"}, 400, "Authorization"),
        ("filesystem.Filesystem/Stat", {}, {"authorization": "Basic bm8tb25lOg=="}, 401, "'no-one'"),
        ("filesystem.Filesystem/Stat", {"path": "/" + "x" * 5000}, {}, 400, "too long"),
        ("filesystem.Filesystem/Move", {"source": "a"}, {}, 400, "destination"),
        ("filesystem.Filesystem/GetWatcherEvents", {"watcherId": "x"}, {}, 404, "not found"),
        ("init", {"accessToken": "mine"}, {}, 501, "not supported"),
        ("upgrade", {}, {}, 501, "not supported"),
    ],
)
def test_a_bad_unary_call_gets_an_error_that_names_the_cause(front, method, body, headers, status, complaint):
    response = front.http.post(f"/{method}", json=body, headers=headers)
    assert (response.status_code, response.json().keys()) == (status, {"code", "message"})
    assert complaint in response.json()["message"]


def test_a_quiet_command_sends_keepalives_and_can_be_found_by_its_tag(front):
    start = envelope({"process": {"cmd": "sleep", "args": ["100"]}, "tag": "quiet"})
    headers = STREAMING | {"keepalive-ping-interval": "1"}
    with front.http.stream("POST", "/process.Process/Start", content=start, headers=headers) as response:
        pieces, seen = response.iter_bytes(), b""
        while b"keepalive" not in seen:
            seen += next(pieces)
        signal = {"process": {"tag": "quiet"}, "signal": "SIGNAL_SIGTERM"}
        assert front.http.post("/process.Process/SendSignal", json=signal).json() == {}
        assert b'"exitCode":-1,"exited":false,"status":"signal: terminated"' in b"".join(pieces)


def test_binary_output_is_exact(front, tmp_path):
    (tmp_path / "f").write_bytes(content := random.Random(2).randbytes(700_000))
    *events, outcome = stream_call(
        front, "Start", envelope({"process": {"cmd": "cat", "args": [f"{tmp_path}/f"]}})
    )
    assert b"".join(base64.b64decode(e["event"]["data"]["stdout"]) for e in events[1:-1]) == content
    assert (events[-1]["event"]["end"]["exitCode"], outcome) == (0, {})


@pytest.mark.slow
def test_a_timeout_kills_the_whole_pipeline_even_after_a_disconnect(sandbox, tmp_path):
    handle = sandbox.commands.run(
        f"sleep 100 & echo $! > {tmp_path}/pid; wait", background=True, timeout=4, shell=["sh", "-c"]
    )
    handle.disconnect()
    child = int(eventually(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text()))
    eventually(lambda: not alive(child))
    with pytest.raises(TimeoutException):
        sandbox.commands.run("sleep 100", timeout=0.3)


def test_a_kill_reaches_children_in_other_groups_and_sessions_but_no_daemon(sandbox, tmp_path):
    def sleeper(name):
        return f"sh -c 'echo $$ > {name}.new; mv {name}.new {name}; exec sleep 700'"

    script = f"""{sleeper("plain")} & setsid {sleeper("session")} & (setsid {sleeper("daemon")} &)
        (timeout 900 {sleeper("orphan")} &); timeout 900 {sleeper("group")}"""
    handle = sandbox.commands.run(script, cwd=str(tmp_path), background=True)
    names = ("daemon", "plain", "session", "orphan", "group")
    eventually(lambda: all((tmp_path / name).exists() for name in names))
    daemon, *others = (int((tmp_path / name).read_text()) for name in names)
    try:
        assert handle.kill()
        eventually(lambda: not any(map(alive, others)))
        assert alive(daemon)
    finally:
        os.kill(daemon, 9)


def test_commands_read_utf_8(sandbox):
    assert sandbox.commands.run("echo é | wc -m").stdout == "2\n"
    assert sandbox.commands.run("echo é | wc -m", envs={"LANG": "C"}).stdout == "3\n"


def test_inputs_sent_at_once_arrive_one_after_another(sandbox):
    handle = sandbox.commands.run("tr -s abcd", background=True, stdin=True)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(handle.send_stdin, [letter * 2_000_000 for letter in "abcd"]))
    handle.close_stdin()
    assert sorted(handle.wait().stdout) == list("abcd")


def test_input_that_cannot_be_read_says_why(sandbox):
    handle = sandbox.commands.run("exec sleep 100 <&-", background=True, stdin=True)
    with pytest.raises(SandboxException, match="has its stdin closed"):
        handle.send_stdin(bytes(200_000))
    handle.kill()


def test_a_daemon_that_keeps_the_output_open_neither_holds_its_command_nor_dies(sandbox, tmp_path):
    daemon = "until [ -e go ]; do sleep 0.05; done; head -c 1000000 /dev/zero && touch survived"
    assert sandbox.commands.run(f"({daemon}) & echo started", cwd=str(tmp_path)).stdout == "started\n"
    (tmp_path / "go").touch()
    eventually((tmp_path / "survived").exists)


def test_a_client_that_leaves_frees_its_stream_and_not_its_process(front, sandbox):
    handle = sandbox.commands.run("cat", background=True, stdin=True)
    handle.disconnect()
    eventually(lambda: not front.channel.open_streams)
    followers = [sandbox.commands.connect(handle.pid) for _ in range(2)]
    sandbox.commands.stream_input(handle.pid, ["one ", b"two"])
    sandbox.commands.close_stdin(handle.pid)
    assert [follower.wait().stdout for follower in followers] == ["one two"] * 2


def test_input_of_the_wrong_kind_is_refused(sandbox):
    handle = sandbox.commands.run("sleep 100", background=True)
    with pytest.raises(SandboxException, match="not asked for"):
        handle.send_stdin("x")
    with pytest.raises(InvalidArgumentException, match="no terminal"):
        sandbox.pty.send_stdin(handle.pid, b"x")
    assert handle.kill()
    with pytest.raises(CommandExitException, match="code -1"):
        handle.wait()


def test_input_larger_than_every_buffer_arrives(sandbox):
    handle = sandbox.commands.run("wc -c", background=True, stdin=True)
    handle.send_stdin(bytes(3_000_000))
    handle.close_stdin()
    assert handle.wait().stdout == "3000000\n"


def test_file_names_stay_text(sandbox, tmp_path):
    names = ['quo"te', "$(touch x); `y` *", "back\\slash", "new\nline\t", "100%20", "é雪 ;a=b", "-rf", "+&#?"]
    sandbox.files.write_files([{"path": f"{tmp_path}/many/{name}", "data": name} for name in names])
    for name in names:
        assert sandbox.files.write(f"{tmp_path}/one/{name}", name).name == name
        assert sandbox.files.read(f"{tmp_path}/many/{name}") == name
    for folder in ("one", "many"):
        assert sorted(os.listdir(tmp_path / folder)) == sorted(names)
        assert [entry.name for entry in sandbox.files.list(f"{tmp_path}/{folder}")] == sorted(names)


def test_odd_entries_are_listed_and_never_stall_the_agent(sandbox, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "broken").symlink_to("nowhere")
    (tmp_path / "loop").symlink_to(".")
    (tmp_path / os.fsdecode(b"latin\xe9")).touch()
    entries = {entry.name: entry for entry in sandbox.files.list(str(tmp_path), depth=9)}
    assert entries.keys() == {"fifo", "broken", "loop", "latin\ufffd"}
    assert (entries["broken"].type, entries["broken"].symlink_target_type) == (FileType.SYMLINK, None)
    assert (entries["loop"].symlink_target, entries["loop"].symlink_target_type) == (
        str(tmp_path),
        FileType.DIR,
    )
    with pytest.raises(InvalidArgumentException, match="not a regular file"):
        sandbox.files.read(f"{tmp_path}/fifo")
    with pytest.raises(InvalidArgumentException, match="not a regular file"):
        sandbox.files.write(f"{tmp_path}/fifo", "x")
    sandbox.files.remove(f"{tmp_path}/loop")
    assert (tmp_path / "fifo").exists()


def test_a_listing_may_be_far_larger_than_a_window(sandbox, tmp_path):
    for number in range(2000):
        (tmp_path / f"{number:0200}").touch()
    assert [int(entry.name) for entry in sandbox.files.list(str(tmp_path))] == list(range(2000))
    sandbox.files.remove(str(tmp_path))
    assert not tmp_path.exists()


@pytest.mark.parametrize(
    ("headers", "body", "complaint"),
    [
        ({"content-type": "text/plain"}, b"x", "send multipart"),
        ({"content-type": "multipart/form-data"}, b"x", "no boundary"),
        ({"content-type": "multipart/form-data; boundary=b"}, b"--b\r\nno end", "ends before"),
        ({"content-type": "multipart/form-data; boundary=b"}, b"--b\r\n" + bytes(99999), "headers may take"),
        (
            {"content-type": "multipart/form-data; boundary=b"},
            b"--b\r\nA: b\r\n\r\n\r\n--b--",
            'named "file"',
        ),
        (OCTETS | {"content-encoding": "br"}, b"x", "not supported"),
        (OCTETS | {"content-encoding": "gzip"}, b"not gzip", "not valid gzip"),
        (OCTETS | {"content-encoding": "gzip"}, gzip.compress(b"x")[:10], "cut short"),
        (OCTETS | {"x-metadata-big": "x" * 4000}, b"x", "metadata may take"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_upload_is_refused_and_leaves_the_file_alone(front, tmp_path, headers, body, complaint):
    (tmp_path / "f").write_text("precious")
    response = front.http.post("/files", params={"path": f"{tmp_path}/f"}, headers=headers, content=body)
    assert (response.status_code, response.json()["code"]) == (400, 400)
    assert complaint in response.json()["message"]
    assert (tmp_path / "f").read_text() == "precious"


def test_gzip_works_both_ways(front, tmp_path):
    body = gzip.compress(bytes(5_000_000)) + gzip.compress(b"second member")
    where = {"path": f"{tmp_path}/f"}
    front.http.post("/files", params=where, headers=OCTETS | {"content-encoding": "gzip"}, content=body)
    response = front.http.get("/files", params=where, headers={"accept-encoding": "gzip"})
    assert response.content == bytes(5_000_000) + b"second member"
    assert response.num_bytes_downloaded < 100_000


@pytest.mark.parametrize("step", [1, 2, 7, 1000])
def test_multipart_is_read_however_it_arrives(step):
    files = [("a", b"\r\n--boun\r\n--"), ("empty", b""), ("b", b"x" * 50 + b"\r\n")]
    head = b'--bound\r\nContent-Disposition: form-data; name="file"; filename="%s"\r\n\r\n%s\r\n'
    body = b"".join(head % (name.encode(), content) for name, content in files) + b"--bound--\r\n"

    async def read(whole):
        async def pieces():
            for at in range(0, len(whole), step):
                yield whole[at : at + step]

        parts, found = Parts('multipart/form-data; boundary="bound"', pieces()), []
        while (name := await parts.next_file()) is not None:
            found.append((name, b"".join([data async for data in parts.content()])))
        return found

    assert asyncio.run(read(body)) == files
    with pytest.raises(GuestError, match="ends before"):
        asyncio.run(read(body[:-6]))


def test_a_signature_opens_one_path_for_one_verb_user_and_time(sandbox, monkeypatch):
    def opens(url, method="GET", token=TOKEN):
        scope = {
            "type": "http",
            "method": method,
            "path": "/files",
            "query_string": urlsplit(url).query.encode(),
        }
        assert envd.is_signed(scope)
        return envd.signature_opens(scope, token)

    url = sandbox.download_url("/a b+é", user="user", use_signature_expiration=1000)
    assert opens(url)
    assert opens(sandbox.upload_url("/a"), "POST")
    assert not opens(url, "POST")
    assert not opens(url, token="another")
    for change in ("path=/other", "username=root", "signature_expiration=99999999999", "signature=%C3%A9"):
        assert not opens(f"{url}&{change}")
    later = time.time() + 2000
    monkeypatch.setattr("lifecycle.api.envd.signatures.time.time", lambda: later)
    assert not opens(url)


def test_a_recursive_watch_follows_new_and_moved_folders(sandbox, tmp_path):
    def saw(*wanted):
        seen.extend((event.type.value, event.name) for event in watch.get_new_events())
        return set(wanted) <= set(seen)

    seen, watch = [], sandbox.files.watch_dir(str(tmp_path), recursive=True)
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "a/b/f").touch()
    eventually(lambda: saw(("create", "a"), ("create", "a/b"), ("create", "a/b/f")))
    (tmp_path / "a").rename(tmp_path / "z")
    eventually(lambda: saw(("rename", "a"), ("create", "z")))
    eventually(lambda: (tmp_path / "z/b/f").write_text("x") and saw(("write", "z/b/f")))
    (tmp_path / "z/b/f").chmod(0o600)
    (tmp_path / "z/b/f").unlink()
    eventually(lambda: saw(("chmod", "z/b/f"), ("remove", "z/b/f")))
    watch.stop()


def test_a_watcher_that_lost_events_says_so(sandbox, tmp_path):
    files = [tmp_path / "a", tmp_path / "b"]
    for file in files:
        file.touch()
    watch = sandbox.files.watch_dir(str(tmp_path))
    for number in range(40000):
        files[number % 2].chmod(0o644)
    with pytest.raises(SandboxException, match="watch again"):
        eventually(lambda: watch.get_new_events() is None)
    watch.stop()
