import contextlib
import errno
import mmap
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from snapstore.errors import NoSpace, NotFound, SnapstoreError, Unavailable
from snapstore.serving import PageServer, View
from snapstore.serving.linux import host
from tests.serving.commands import eventually
from tests.serving.images import MIB, PAGE, noise, restored, save, save_diff, stamped, wrong_pages

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fuse")]


def checkpoint(store, view, frozen=None, **options):
    frozen = frozen or view.freeze()
    keep = sorted(set(view.sizes) - set(frozen.deltas))
    saved = store.save("vm", frozen.deltas, parent=frozen.parent, keep=keep, **options)
    view.saved(frozen, saved.id)
    return saved.id


def write(path, offset, data):
    with open(path, "r+b", buffering=0) as file:
        return os.pwrite(file.fileno(), data, offset)


def read_cold(path, offset=0, length=-1):
    with open(path, "rb", buffering=0) as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        file.seek(offset)
        return file.read(length)


def test_each_image_is_a_file_of_its_exact_bytes(store, server):
    images = {"mem": stamped(MIB) + bytes(MIB), "état 1": b"odd length", "empty": b""}
    with server.attach(save(store, "vm", images)) as view:
        assert {path.name: path.read_bytes() for path in view.path("mem").parent.iterdir()} == images
        with pytest.raises(OSError, match="Read-only"):
            write(view.path("mem"), 0, b"x")
    assert list(server.mountpoint.iterdir()) == []


def test_the_mount_lists_each_open_view_once(store, server):
    snapshot = save(store, "vm", {"mem": stamped(PAGE)})
    views = [server.attach(snapshot, prefetch=False) for _ in range(150)]
    for view in views[::10]:
        view.close()
    folders = [view.path("mem").parent for number, view in enumerate(views) if number % 10]
    assert list(server.mountpoint.iterdir()) == folders


def test_hole_written_zeros_and_new_bytes_of_a_diff_are_served(store, server):
    save(store, "vm", {"mem": b"\xaa" * 3 * PAGE})
    with server.attach(save_diff(store, "vm", 3 * PAGE, {1: bytes(PAGE), 2: b"\xbb" * PAGE})) as view:
        assert view.path("mem").read_bytes() == b"\xaa" * PAGE + bytes(PAGE) + b"\xbb" * PAGE


def test_random_reads_writes_and_freezes_match_a_plain_file(store, server, tmp_path):
    chance = random.Random(4)
    size = 3 * MIB + 777
    plain = tmp_path / "plain"
    plain.write_bytes(noise(2 * MIB) + bytes(MIB + 777))
    store.save("vm", {"disk": plain})
    snapshots = {}
    frozen = None
    with server.attach("vm", writable=["disk"]) as view:
        for _ in range(600):
            offset = chance.choice([chance.randrange(size), chance.randrange(size // PAGE) * PAGE, size - 5])
            length = min(chance.choice([1, 512, PAGE, 5000, 300_000]), size - offset)
            action = chance.random()
            if action < 0.5:
                assert read_cold(view.path("disk"), offset, length) == read_cold(plain, offset, length)
            elif action < 0.93:
                data = chance.choice([chance.randbytes, bytes])(length)
                assert write(view.path("disk"), offset, data) == write(plain, offset, data)
            elif frozen is None:
                frozen, then = view.freeze(), plain.read_bytes()
            elif action < 0.98:
                snapshots[checkpoint(store, view, frozen)] = then
                frozen = None
            else:
                frozen = view.abandon(frozen)
    assert len(snapshots) > 5
    for snapshot, then in snapshots.items():
        assert wrong_pages(restored(store, snapshot, "disk"), then) == []


def test_many_readers_and_writers_at_once_see_their_own_bytes(store, server):
    expected = bytearray(noise(4 * MIB))
    save(store, "vm", {"disk": expected})

    def work(part):
        chance = random.Random(part)
        for _ in range(40):
            offset, length = part * MIB + chance.randrange(MIB // 2), chance.choice([9, PAGE, 400_000])
            if chance.random() < 0.3:
                expected[offset : offset + length] = data = chance.randbytes(length)
                write(view.path("disk"), offset, data)
            assert read_cold(view.path("disk"), offset, length) == expected[offset : offset + length]
            if not part:
                view.abandon(view.cut())

    with server.attach("vm", writable=["disk"]) as view, ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
        assert wrong_pages(restored(store, checkpoint(store, view), "disk"), expected) == []


def test_a_freeze_beside_a_running_writer_is_of_one_instant(store, server):
    save(store, "vm", {"disk": bytes(64 * PAGE)})
    stop = threading.Event()
    with server.attach("vm", writable=["disk"]) as view:

        def count():
            with open(view.path("disk"), "r+b", buffering=0) as file:
                for number in range(1, 1 << 30):
                    os.pwrite(file.fileno(), number.to_bytes(8, "little") * 512, number % 64 * PAGE)
                    if stop.is_set():
                        return

        writer = threading.Thread(target=count)
        writer.start()
        try:
            eventually(lambda: any(read_cold(view.path("disk"), 0, 8)))
            snapshots = [checkpoint(store, view) for _ in range(8)]
        finally:
            stop.set()
            writer.join()
    for snapshot in snapshots:
        data = restored(store, snapshot, "disk")
        numbers = sorted(int.from_bytes(data[at : at + 8], "little") for at in range(0, len(data), PAGE))
        assert numbers == list(range(numbers[0], numbers[0] + 64))


def test_a_later_freeze_survives_the_save_of_an_earlier_one(store, server):
    save(store, "vm", {"disk": bytes(3 * PAGE)})
    with server.attach("vm", writable=["disk"]) as view:
        write(view.path("disk"), 0, b"a")
        checkpoint(store, view)
        write(view.path("disk"), PAGE, b"b")
        first = view.freeze()
        write(view.path("disk"), 2 * PAGE, b"c")
        deltas = view.freeze().deltas
        store.save("vm", deltas, parent=checkpoint(store, view, first))
    assert restored(store, "vm~1", "disk")[::PAGE] == b"ab\0"
    assert restored(store, "vm", "disk")[::PAGE] == b"abc"


def test_the_dirty_pages_of_a_shared_mapping_are_the_delta(store, server):
    expected = bytearray(stamped(8 * MIB))
    save(store, "vm", {"mem": expected})
    with (
        server.attach("vm", writable=["mem"]) as view,
        open(view.path("mem"), "r+b") as file,
        mmap.mmap(file.fileno(), 0) as memory,
    ):
        assert memory[:] == expected
        for pages in ([3, 900, 2047], [3, 5]):
            for page in pages:
                memory[page * PAGE + 9] = expected[page * PAGE + 9] = expected[page * PAGE + 9] ^ 0xFF
            frozen = view.freeze()
            assert len(pages) * PAGE <= frozen.changed_bytes <= MIB
            assert wrong_pages(restored(store, checkpoint(store, view, frozen), "mem"), expected) == []


def test_five_rounds_of_lazy_resume_keep_the_pages_never_touched(store, server):
    expected = bytearray(stamped(8 * MIB))
    save(store, "vm", {"mem": expected})
    for round_ in range(5):
        with (
            server.attach("vm", writable=["mem"]) as view,
            open(view.path("mem"), "r+b") as file,
            mmap.mmap(file.fileno(), 0) as memory,
        ):
            for page in random.Random(round_).sample(range(2048), 20):
                memory[page * PAGE] = expected[page * PAGE] = round_
            checkpoint(store, view)
    assert wrong_pages(restored(store, "vm", "mem"), expected) == []


def test_a_staged_snapshot_is_served_before_and_after_its_flush(store, server):
    data = noise(MIB)
    save(store, "vm", {"disk": stamped(MIB)})
    with server.attach(save(store, "vm", {"disk": data}, stage=True)) as view:
        assert read_cold(view.path("disk"), 0, PAGE) == data[:PAGE]
        store.flush()
        assert wrong_pages(read_cold(view.path("disk")), data) == []


def test_forks_share_read_only_pages_and_have_disks_of_their_own(store, server):
    save(store, "vm", {"mem": stamped(MIB), "disk": b"base"})
    with server.attach("vm", writable=["disk"]) as one, server.attach("vm", writable=["disk"]) as two:
        assert one.path("mem").samefile(two.path("mem"))
        write(one.path("disk"), 0, b"1")
        write(two.path("disk"), 3, b"2")
        assert read_cold(one.path("disk")) == b"1ase"
        one.close()
        assert read_cold(two.path("disk")) == b"bas2"
        assert read_cold(two.path("mem")) == stamped(MIB)


def test_what_is_served_is_pinned_until_its_view_closes(store, server):
    data = noise(MIB)
    snapshot = save(store, "vm", {"mem": data})
    with server.attach("vm") as view:
        view.wait_prefetched()
        store.delete("vm")
        assert store.gc().snapshots == 0
        assert wrong_pages(view.path("mem").read_bytes(), data) == []
    assert store.gc().snapshots == 1
    with pytest.raises(SnapstoreError):
        server.attach(snapshot)


def test_an_image_keeps_its_size(store, server):
    with server.attach(save(store, "vm", {"disk": b"12345"}), writable=["disk"]) as view:
        for change in (lambda path: os.truncate(path, 1), lambda path: path.write_bytes(b"")):
            with pytest.raises(PermissionError):
                change(view.path("disk"))
        with pytest.raises(OSError, match="No space"):
            write(view.path("disk"), 5, b"6")
        assert write(view.path("disk"), 3, b"abcd") == 2
        assert restored(store, checkpoint(store, view), "disk") == b"123ab"


def test_a_bad_request_leaves_other_views_running(store, server):
    with server.attach(save(store, "vm", {"disk": b"data"})) as view:
        with pytest.raises(NotFound, match="nothing"):
            server.attach("nothing")
        with pytest.raises(NotFound, match="no image named 'swap'"):
            server.attach("vm", writable=["swap"])
        assert view.path("disk").read_bytes() == b"data"


@pytest.fixture
def small_disk(root, tmp_path):
    """Its file `ballast` takes most of it."""
    (tmp_path / "small").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=5M", "small", tmp_path / "small"], check=True)
    (tmp_path / "small/ballast").write_bytes(bytes(4 * MIB))
    return tmp_path / "small"


def test_a_write_that_finds_no_room_in_time_fails_and_harms_no_later_one(store, small_disk):
    expected = bytearray(4 * MIB)
    save(store, "vm", {"disk": expected})
    with (
        PageServer(store.location, small_disk / "server", deadline_s=0.3) as server,
        server.attach("vm", writable=["disk"]) as view,
    ):
        with pytest.raises(OSError, match="No space"):
            for offset in range(0, 4 * MIB, PAGE):
                write(view.path("disk"), offset, b"x")
                expected[offset] = ord("x")
        (small_disk / "ballast").unlink()
        expected[-1:] = b"y"
        write(view.path("disk"), 4 * MIB - 1, b"y")
        assert wrong_pages(read_cold(view.path("disk")), expected) == []
        assert wrong_pages(restored(store, checkpoint(store, view), "disk"), expected) == []


def test_dirty_pages_wait_for_room_and_hold_up_no_other_view(store, small_disk):
    data = noise(3 * MIB)
    save(store, "vm", {"mem": bytes(3 * MIB)})
    with (
        PageServer(store.location, small_disk / "server", deadline_s=0.1) as server,
        server.attach("vm", writable=["mem"]) as view,
        server.attach(save(store, "other", {"mem": data})) as other,
        open(view.path("mem"), "r+b") as file,
        mmap.mmap(file.fileno(), 0) as memory,
    ):
        memory[:] = data
        try:
            for _ in range(2):
                with pytest.raises(NoSpace, match="waiting for room"):
                    view.freeze()
            assert other.path("mem").read_bytes() == data
        finally:
            (small_disk / "ballast").unlink()
        os.fsync(file.fileno())
        assert wrong_pages(restored(store, checkpoint(store, view), "mem"), data) == []


def test_closing_a_view_frees_a_writer_that_waits_for_room(store, small_disk):
    save(store, "vm", {"disk": bytes(3 * MIB)})
    with PageServer(store.location, small_disk / "server", deadline_s=3600) as server:
        view = server.attach("vm", writable=["disk"])
        writer = subprocess.Popen(
            ["dd", "if=/dev/urandom", f"of={view.path('disk')}", "conv=notrunc", "bs=4K"]
        )

        def is_waiting():
            with contextlib.suppress(NoSpace):
                return view.call("check")
            return True

        eventually(is_waiting)
        view.close()
        assert writer.wait() == 1


def test_a_punched_hole_reads_as_zeros_and_is_saved_as_none(store, server):
    expected = bytearray(noise(MIB))
    save(store, "vm", {"disk": expected})
    with server.attach("vm", writable=["disk"]) as view:
        assert view.path("disk").read_bytes() == expected
        for option, offset, length in (
            ("--punch-hole", 100, 20 * PAGE),
            ("--zero-range", 64 * PAGE, 8 * PAGE),
        ):
            subprocess.run(["fallocate", option, f"-o{offset}", f"-l{length}", view.path("disk")], check=True)
            expected[offset : offset + length] = bytes(length)
        assert view.path("disk").read_bytes() == expected
        snapshot = checkpoint(store, view)
    assert wrong_pages(restored(store, snapshot, "disk"), expected) == []
    assert store.show(snapshot).images["disk"].data_bytes == MIB - 27 * PAGE


@pytest.mark.usefixtures("root")
def test_another_user_reaches_only_the_files_bound_for_it(store, server, tmp_path):
    save(store, "vm", {"mem": b"memory", "disk": b"disk"})
    jail = tmp_path / "jail"
    jail.mkdir(mode=0o755)

    def shell(folder, text):
        inside = ["setpriv", "--reuid=61000", "--regid=61000", "--clear-groups", "sh", "-c", text]
        return subprocess.run(inside, cwd=folder, capture_output=True)

    with server.attach("vm", writable=["disk"], uid=61000) as view:
        for name in view.sizes:
            host.bind(view.path(name), jail / name)
        assert shell(jail, "cat mem && printf D 1<>disk").stdout == b"memory"
        assert b"denied" in shell(view.path("mem").parent, "cat mem").stderr
        assert View.behind(jail / "disk")[0].key == view.key
        assert host.unmount_under(jail) == 2
        assert restored(store, checkpoint(store, view), "disk") == b"Disk"


def test_views_leave_no_descriptor_thread_or_file_behind(store, server):
    save(store, "vm", {"mem": stamped(MIB), "disk": stamped(MIB)})

    def held():
        return [len(os.listdir(f"/proc/{server.pid}/{kind}")) for kind in ("fd", "task")]

    for round_ in range(40):
        with server.attach("vm", writable=["disk"]) as view:
            write(view.path("disk"), 5, b"x")
            view.abandon(view.freeze())
        if round_ == 9:
            early = held()
    eventually(lambda: all(now <= then + 8 for now, then in zip(held(), early, strict=True)))
    assert list((server.folder / "layers").iterdir()) == []


def test_a_new_server_sweeps_what_a_killed_one_left(store, tmp_path):
    save(store, "vm", {"disk": b"data"})
    folder = tmp_path / ("a folder, with a path too long for a socket " + "x" * 80)
    first = PageServer(store.location, folder)
    view = first.attach("vm", writable=["disk"])
    write(view.path("disk"), 0, b"D")
    view.wait_prefetched()
    os.kill(first.pid, signal.SIGKILL)
    eventually(lambda: not first.alive)
    with pytest.raises(Unavailable, match="page server"):
        view.cut()
    first._lock.close()
    with PageServer(store.location, folder) as second:
        assert list((folder / "layers").iterdir()) == []
        assert second.attach("vm").path("disk").read_bytes() == b"data"
    assert host.unmount_under(folder) == 0


def test_the_server_unmounts_when_its_owner_is_killed(store, tmp_path):
    script = (
        "import os, sys, snapstore.serving as s; p = s.PageServer(*sys.argv[1:]); os.kill(os.getpid(), 9)"
    )
    owner = subprocess.run([sys.executable, "-c", script, store.location, tmp_path / "server"])
    assert owner.returncode == -signal.SIGKILL
    eventually(lambda: not (tmp_path / "server/control").exists())
    assert host.unmount_under(tmp_path) == 0


@pytest.mark.usefixtures("root")
def test_e2fsck_passes_on_an_ext4_disk_saved_through_the_mount(store, server, tmp_path):
    if not shutil.which("mke2fs"):
        pytest.skip("install e2fsprogs")
    image, inside = tmp_path / "image", tmp_path / "inside"
    inside.mkdir()
    subprocess.run(
        ["mke2fs", "-q", "-t", "ext4", "-b", "1024", image, "32M"], check=True, capture_output=True
    )
    store.save("vm", {"disk": image})
    with server.attach("vm", writable=["disk"]) as view:
        for round_ in range(3):
            subprocess.run(["mount", "-o", "loop", view.path("disk"), inside], check=True)
            try:
                for number in range(100):
                    Path(inside, f"{round_}-{number}").write_bytes(noise(number * 333, number))
                    Path(inside, f"{round_ - 1}-{2 * number}").unlink(missing_ok=True)
            finally:
                subprocess.run(["umount", inside], check=True)
            checkpoint(store, view)
    store.restore("vm", {"disk": tmp_path / "restored"})
    check = subprocess.run(["e2fsck", "-fn", tmp_path / "restored"], capture_output=True, text=True)
    assert check.returncode == 0, check.stdout
    file = subprocess.run(["debugfs", "-R", "cat 0-99", tmp_path / "restored"], capture_output=True)
    assert file.stdout == noise(99 * 333, 99)


@pytest.mark.s3
def test_a_read_outlasts_a_stall_a_503_and_a_short_body(bucket, s3_proxy, tmp_path):
    data = noise(4 * MIB)
    save(bucket, "vm", {"mem": data})
    with PageServer(bucket.location, tmp_path / "server") as server, server.attach("vm", fill=False) as view:
        view.wait_prefetched()
        s3_proxy.take()
        for kind in ("stall", "503", "short-body"):
            s3_proxy.inject(kind, method="GET", seconds=1.5)
        assert wrong_pages(view.path("mem").read_bytes(), data) == []
        assert 503 in [request.status for request in s3_proxy.take().requests]


@pytest.mark.s3
@pytest.mark.parametrize("fault", ["503", "stall"])
def test_a_page_that_cannot_be_fetched_is_eio_until_the_bucket_is_back(bucket, s3_proxy, tmp_path, fault):
    data = noise(4 * MIB)
    save(bucket, "vm", {"disk": data})
    with (
        PageServer(bucket.location, tmp_path / "server", deadline_s=1.5) as server,
        server.attach("vm", writable=["disk"], fill=False) as view,
    ):
        view.wait_prefetched()
        write(view.path("disk"), 0, b"\1" * PAGE)
        s3_proxy.inject(fault, method="GET", times=None, seconds=6)
        with pytest.raises(OSError) as failure:
            read_cold(view.path("disk"), 2 * MIB, PAGE)
        assert failure.value.errno == errno.EIO
        assert read_cold(view.path("disk"), 0, PAGE) == b"\1" * PAGE
        s3_proxy.heal()

        def readable():
            try:
                return read_cold(view.path("disk"), 2 * MIB, PAGE)
            except OSError:
                return None

        assert eventually(readable) == data[2 * MIB :][:PAGE]


@pytest.mark.s3
def test_part_of_a_page_is_written_over_bytes_that_are_not_yet_fetched(bucket, tmp_path):
    expected = bytearray(noise(4 * MIB))
    save(bucket, "vm", {"disk": expected})
    with (
        PageServer(bucket.location, tmp_path / "server") as server,
        server.attach("vm", writable=["disk"], fill=False) as view,
    ):
        for offset, length in ((100, 7), (MIB - 3, 9), (2 * MIB + 512, 200_000)):
            expected[offset : offset + length] = b"w" * length
            write(view.path("disk"), offset, b"w" * length)
        assert wrong_pages(restored(bucket, checkpoint(bucket, view), "disk"), expected) == []
