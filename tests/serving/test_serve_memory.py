import json
import os
import random
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from snapstore.serving.linux import sockets
from tests.serving.client import HUGE_PAGE, Client, Ended
from tests.serving.commands import eventually
from tests.serving.images import MIB, PAGE, noise, restored, save, save_diff, stamped, wrong_pages

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("userfaultfd")]

SIZE = 8 * MIB
PAGES = SIZE // PAGE
MEMORY = stamped(SIZE)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "memory.sock"


@pytest.fixture
def serve(commands, path):
    def serve(store, *words, **environment):
        return commands.start(store.location, "serve-memory", "vm", "--socket", path, *words, **environment)

    return serve


def hint(store, pages):
    with store.open("vm") as snapshot:
        snapshot.save_working_set({"mem": list(pages)})


def assert_killed(client):
    with pytest.raises(Ended) as ended:
        client.read()
    assert ended.value.args == (-signal.SIGKILL,)


def test_hole_written_zeros_and_new_bytes_of_a_diff_are_served(store, serve, path):
    save(store, "vm", {"mem": b"\xaa" * 3 * PAGE})
    save_diff(store, "vm", 3 * PAGE, {1: bytes(PAGE), 2: b"\xbb" * PAGE})
    serve(store)
    with Client(path, 3 * PAGE) as client:
        assert client.read() == b"\xaa" * PAGE + bytes(PAGE) + b"\xbb" * PAGE


def test_prefetch_across_two_regions_at_unrelated_addresses_keeps_every_stamp(store, serve, path):
    save(store, "vm", {"mem": MEMORY})
    hint(store, range(5, PAGES - 5))
    serve(store)
    # Which runs are held back is left to chance, so the boundary is tried inside several of them.
    for boundary in range(300, 1800, 250):
        with Client(path, boundary * PAGE, SIZE - boundary * PAGE) as client:
            eventually(lambda: max(client.resident(), default=0) > 1800)
            assert min(client.resident()) < 300
            assert wrong_pages(client.read(), MEMORY) == []


def test_five_rounds_of_lazy_resume_keep_the_pages_never_touched(store, serve, path):
    expected = bytearray(MEMORY)
    save(store, "vm", {"mem": MEMORY})
    for round_ in range(5):
        server = serve(store)
        pages = random.Random(round_).sample(range(PAGES), PAGES // 100)
        with Client(path, SIZE) as client:
            for page in pages:
                client.write(page * PAGE + 1, bytes([round_]))
                expected[page * PAGE + 1] = round_
            assert round_ or client.resident() == set(pages)
            # Diffs and Fulls in turn: a Full reads the untouched pages through the handler.
            if round_ % 2:
                save(store, "vm", {"mem": client.read()})
            else:
                save_diff(store, "vm", SIZE, client.read_pages(pages))
        assert server.stop() == 0
    assert wrong_pages(restored(store, "vm", "mem"), expected) == []


@pytest.mark.s3
def test_discards_beside_faults_and_prefetch_read_as_zeros_and_never_hang(bucket, s3_proxy, serve, path):
    save(bucket, "vm", {"mem": MEMORY})
    hint(bucket, range(PAGES))
    s3_proxy.shape(delay_s=0.05)
    serve(bucket)
    discarded = random.Random(2).sample(range(PAGES), PAGES // 2)
    expected = bytearray(MEMORY)
    for page in discarded:
        expected[page * PAGE : (page + 1) * PAGE] = bytes(PAGE)
    for _ in range(4):
        with Client(path, SIZE // 2, SIZE // 2) as client:
            after, seen = client.discard_while_faulting(discarded, list(range(PAGES)))
            assert set(after.values()) == {bytes(PAGE)}
            for page, data in seen.items():
                assert page in after or data == MEMORY[page * PAGE : (page + 1) * PAGE]
            assert wrong_pages(client.read(), expected) == []


def test_a_copy_that_fails_once_with_eagain_is_retried_without_an_event(store, serve, path, tmp_path):
    shim = tmp_path / "fail_once.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", shim, Path(__file__).with_name("fail_once.c")], check=True
    )
    save(store, "vm", {"mem": MEMORY})
    hint(store, range(PAGES))
    server = serve(store, LD_PRELOAD=str(shim))
    with Client(path, SIZE) as client:
        assert client.read(0, PAGE) == MEMORY[:PAGE]
        eventually(lambda: len(client.resident()) > PAGES // 2)
    assert "injected EAGAIN" in server.errors
    assert server.stop() == 0

    save(store, "vm", {"mem": MEMORY[:PAGE]})
    hint(store, [])
    server = serve(store, LD_PRELOAD=str(shim))
    with Client(path, PAGE) as client:
        assert client.read() == MEMORY[:PAGE]
    assert "injected EAGAIN" in server.errors


@pytest.mark.s3
def test_a_fault_outlasts_a_stall_a_503_and_a_short_body(bucket, s3_proxy, serve, path):
    data = noise(SIZE)
    save(bucket, "vm", {"mem": data})
    serve(bucket, "--no-fill")
    with Client(path, SIZE) as client:
        assert client.read(0, PAGE) == data[:PAGE]
        s3_proxy.take()
        for kind in ("stall", "503", "short-body"):
            s3_proxy.inject(kind, method="GET", seconds=1.5)
        assert wrong_pages(client.read(), data) == []
        assert 503 in [request.status for request in s3_proxy.take().requests]


@pytest.mark.s3
@pytest.mark.parametrize("fault", ["503", "stall"])
def test_a_page_that_cannot_be_fetched_kills_its_vm_alone_and_says_why(bucket, s3_proxy, serve, path, fault):
    data = noise(SIZE)
    save(bucket, "vm", {"mem": data})
    with bucket.open("vm") as snapshot:
        snapshot.save_working_set({"mem": range(512)})
    server = serve(bucket, "--no-fill", "--deadline", 3)
    with Client(path, SIZE) as starved, Client(path, SIZE) as other:
        eventually(other.resident)
        s3_proxy.inject(fault, method="GET", times=None, seconds=30)
        assert_killed(starved)
        eventually(lambda: f"killed process {starved.process.pid}: page " in server.errors)
        assert "cannot be fetched" in server.errors
        assert other.read(0, 2 * MIB) == data[: 2 * MIB]
        s3_proxy.heal()


def test_a_damaged_page_kills_its_vm(store, serve, path):
    save(store, "vm", {"mem": noise(SIZE)})
    largest = max(Path(store.location).rglob("*"), key=lambda file: file.stat().st_size)
    with open(largest, "r+b") as file:
        os.pwrite(file.fileno(), b"damage", largest.stat().st_size // 2)
    server = serve(store)
    with Client(path, SIZE) as client:
        assert_killed(client)
    eventually(lambda: "is damaged" in server.errors)


def test_2_mib_pages_arrive_whole(store, serve, path):
    data = MEMORY[:MIB] + bytes(3 * MIB) + MEMORY[4 * MIB :]
    save(store, "vm", {"mem": data})
    hint(store, [1600])
    serve(store)
    with Client(path, 4 * MIB, 4 * MIB, page_size=HUGE_PAGE) as client:
        assert client.read(PAGE, 16) == data[PAGE:][:16]
        eventually(lambda: client.resident() - set(range(1536, 2048)) == set(range(512)))
        client.discard(4 * MIB, HUGE_PAGE)
        assert wrong_pages(client.read(), data[: 4 * MIB] + bytes(HUGE_PAGE) + data[6 * MIB :]) == []


def test_several_vms_on_one_socket_have_memory_of_their_own(store, serve, path):
    save(store, "vm", {"mem": MEMORY})
    serve(store)

    def live(number):
        # The second sends its handshake in pieces, and the third hangs up as old releases do.
        with Client(path, SIZE, bytewise=number == 1, hang_up=number == 2) as client:
            client.write(0, bytes([number]))
            client.discard((number + 1) * PAGE, PAGE)
            return wrong_pages(client.read(), bytes([number]) + MEMORY[1:])

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(live, range(4))) == [[1], [2], [3], [4]]


def test_bad_handshakes_are_explained_and_other_vms_keep_running(store, serve, path):
    save(store, "vm", {"mem": MEMORY})
    server = serve(store)
    sound = json.dumps([{"base_host_virt_addr": PAGE, "size": PAGE, "offset": 0}]).encode()
    with Client(path, SIZE) as other:
        for data, descriptors, cause in [
            (b"hello", [], "not a JSON array"),
            (sound[:-5], [], "it is incomplete"),
            (sound, [], "no userfaultfd came with it"),
            (sound, [2], "not a userfaultfd"),
            (sound, [2, 2], "more than one descriptor"),
        ]:
            with sockets.connect(path, 10) as connection:
                socket.send_fds(connection, [data], descriptors)
            eventually(lambda cause=cause: cause in server.errors)
        for size, message, cause in [
            (2 * SIZE, None, "outside the image"),
            (SIZE, b"[nonsense]", "not valid JSON"),
            (SIZE, sound, "outside the regions"),
        ]:
            with pytest.raises(Ended, match="-9"), Client(path, size, message=message) as refused:
                refused.read()
            eventually(lambda cause=cause: cause in server.errors)
        assert wrong_pages(other.read(), MEMORY) == []
    assert server.stop() == 0


def test_a_socket_in_use_is_refused_and_its_server_lives(store, serve, commands, path):
    save(store, "vm", {"mem": MEMORY})
    first = serve(store)
    second = commands.run(store.location, "serve-memory", "vm", "--socket", path)
    assert (second.returncode, "is in use" in second.stderr) == (1, True)
    assert path.stat().st_mode & 0o077 == 0
    with Client(path, SIZE) as client:
        assert client.read(0, PAGE) == MEMORY[:PAGE]
    assert "refused" not in first.errors


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_vm_is_left_hanging_when_the_server_ends(store, serve, path, number):
    save(store, "vm", {"mem": MEMORY})
    server = serve(store)
    with Client(path, SIZE) as client:
        client.read(0, PAGE)
        server.stop(number)
        assert_killed(client)
    assert path.exists() == (number == signal.SIGKILL)
    serve(store)
    with Client(path, SIZE) as client:
        assert client.read(0, PAGE) == MEMORY[:PAGE]


@pytest.mark.parametrize(
    ("images", "name", "cause"),
    [
        ({"disk": b"x"}, "socket", "no image 'mem'"),
        ({"mem": b"x"}, "socket", "no guest's memory"),
        ({"mem": bytes(PAGE)}, "store", "is not a socket"),
        ({"mem": bytes(PAGE)}, "missing/socket", "cannot listen on"),
    ],
)
def test_what_cannot_be_served_is_refused_at_the_start(store, commands, tmp_path, images, name, cause):
    save(store, "vm", images)
    done = commands.run(store.location, "serve-memory", "vm", "--socket", tmp_path / name)
    assert (done.returncode, cause in done.stderr) == (1, True), done.stderr


@pytest.mark.usefixtures("root")
def test_missing_userfaultfd_rights_are_explained(store, commands, tmp_path):
    save(store, "vm", {"mem": bytes(PAGE)})
    hide = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs empty /dev && exec "$@"', "sh"]
    without = [*hide, "setpriv", "--bounding-set=-sys_ptrace", "--inh-caps=-sys_ptrace"]
    done = commands.run(store.location, "serve-memory", "vm", "--socket", tmp_path, prefix=without)
    anyone_may = Path("/proc/sys/vm/unprivileged_userfaultfd").read_text().strip() == "1"
    assert ("may not create a userfaultfd" in done.stderr) != anyone_may, done.stderr


def test_what_is_served_is_pinned(store, serve, path):
    save(store, "vm", {"mem": MEMORY})
    server = serve(store)
    store.delete("vm")
    assert store.gc().snapshots == 0
    with Client(path, SIZE) as client:
        assert wrong_pages(client.read(), MEMORY) == []
    assert server.stop() == 0
    assert store.gc().snapshots == 1
