"""An upload takes effect whole or not at all, and treats the file as writing in place would."""

import gzip
import os
import select
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from e2b import InvalidArgumentException

from tests.support.service import eventually

PIECE = 200_000


@pytest.fixture(params=["new", "old", "linked"])
def target(request, tmp_path):
    if request.param != "new":
        (tmp_path / "f").write_text("precious")
    if request.param == "linked":
        os.link(tmp_path / "f", tmp_path / "other name")
    return tmp_path / "f"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_uploads_to_one_path_at_once_leave_one_of_them_whole(sandbox, target):
    in_step = threading.Barrier(6)

    def upload(number):
        def pieces():
            for _ in range(4):
                in_step.wait(60)
                yield bytes([number]) * (PIECE + number)

        sandbox.files.write(str(target), pieces(), metadata={"number": str(number)})

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(upload, range(6)))
    winner = int(sandbox.files.get_info(str(target)).metadata["number"])
    assert set(contents(target.parent).values()) == {bytes([winner]) * 4 * (PIECE + winner)}


def test_an_upload_cut_short_changes_nothing(front, sandbox, target):
    def pieces():
        yield bytes(20 * PIECE)
        eventually(lambda: front.channel.open_streams)
        raise InterruptedError

    before = contents(target.parent)
    with pytest.raises(InterruptedError):
        front.http.post(
            "/files",
            params={"path": str(target)},
            content=pieces(),
            headers={"content-type": "application/octet-stream", "x-metadata-new": "yes"},
        )
    eventually(lambda: not front.channel.open_streams)
    assert contents(target.parent) == before
    assert not any(entry.metadata for entry in sandbox.files.list(str(target.parent)))


def test_an_upload_that_is_refused_at_its_very_end_changes_nothing(front, target):
    part = b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\nnew\r\n'
    before = contents(target.parent)
    for body, encoding, complaint in [
        (part * 2 + b"--b--", "identity", "or one if it has a path"),
        (gzip.compress(part + b"--b--" + bytes(PIECE))[:-8] + bytes(8), "gzip", "not valid gzip"),
        (b"--b--", "identity", "no file"),
    ]:
        headers = {"content-type": "multipart/form-data; boundary=b", "content-encoding": encoding}
        response = front.http.post("/files", params={"path": str(target)}, content=body, headers=headers)
        assert complaint in response.json()["message"]
    assert contents(target.parent) == before


def test_modes_attributes_and_links_stay(sandbox, tmp_path):
    script, linked = tmp_path / "script", tmp_path / "linked"
    sandbox.files.write(str(script), "a long old text", metadata={"old": "1"})
    script.chmod(0o750)
    os.setxattr(script, "user.mine", b"kept")
    (tmp_path / "pointer").symlink_to("script")
    (tmp_path / "dangling").symlink_to("made")
    linked.write_text("a long old text")
    os.link(linked, tmp_path / "twin")
    for name in ("pointer", "dangling", "linked"):
        assert sandbox.files.write(f"{tmp_path}/{name}", "new").name == name
    assert contents(tmp_path) == dict.fromkeys(
        ["script", "pointer", "dangling", "made", "linked", "twin"], b"new"
    )
    assert (tmp_path / "pointer").is_symlink() and (tmp_path / "dangling").is_symlink()
    assert (script.stat().st_mode & 0o7777, os.listxattr(script)) == (0o750, ["user.mine"])
    assert linked.samefile(tmp_path / "twin")


def test_a_watcher_sees_a_write_and_nothing_of_the_draft(sandbox, tmp_path):
    def saw_the_end():
        seen.extend((event.type.value, event.name) for event in watch.get_new_events())
        return ("create", "end") in seen

    seen, watch = [], sandbox.files.watch_dir(str(tmp_path))
    sandbox.files.write(f"{tmp_path}/f", "one")
    sandbox.files.make_dir(f"{tmp_path}/between")
    sandbox.files.write(f"{tmp_path}/f", "two")
    (tmp_path / "end").mkdir()
    eventually(saw_the_end)
    watch.stop()
    assert [event for event in seen if event[1] not in ("between", "end")] == [
        ("create", "f"),
        ("write", "f"),
        ("write", "f"),
    ]


@pytest.mark.parametrize("linked", [False, True])
def test_a_download_never_mixes_two_uploads(front, sandbox, tmp_path, linked):
    size = 64 << 20  # More than every buffer on the way holds.
    with (tmp_path / "f").open("wb") as file:
        file.truncate(size)
    if linked:
        os.link(tmp_path / "f", tmp_path / "twin")
    with front.http.stream("GET", "/files", params={"path": f"{tmp_path}/f"}) as response:
        sandbox.files.write(f"{tmp_path}/f", "new")
        if linked:
            with pytest.raises(httpx.RemoteProtocolError):
                response.read()
        else:
            assert response.read() == bytes(size)


def test_refusals_name_their_cause(sandbox, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(
        InvalidArgumentException, match=r"/file is not a directory \(the first 1 of the files"
    ):
        sandbox.files.write_files([{"path": f"{tmp_path}/{name}", "data": "x"} for name in ("a", "file/b/c")])
    with pytest.raises(InvalidArgumentException, match="names a directory"):
        sandbox.files.write(f"{tmp_path}/folder/", "x")
    with pytest.raises(InvalidArgumentException, match="'key' is given twice"):
        sandbox.files.write(f"{tmp_path}/b", "x", metadata={"Key": "1", "key": "2"})
    (tmp_path / "folder").mkdir()
    with pytest.raises(InvalidArgumentException, match=r"cannot move .*/a to .*/folder: Is a directory"):
        sandbox.files.rename(f"{tmp_path}/a", f"{tmp_path}/folder")


def test_a_refusal_waits_for_a_body_that_is_on_its_way(front):
    head = b"POST /files?path=/folder/ HTTP/1.1\r\nHost: a\r\nContent-Type: application/octet-stream\r\n"
    with socket.create_connection(("127.0.0.1", httpx.URL(front.url).port), 60) as client:
        started = time.monotonic()
        client.sendall(head + b"Content-Length: 2\r\n\r\nx")
        answered_early = select.select([client], [], [], 0.1)[0] and time.monotonic() - started < 1
        assert not answered_early
        client.sendall(b"y")
        assert client.recv(1000).startswith(b"HTTP/1.1 400")
