"""Machines under QEMU: checkpoints, resumes, forks and what is left when things fail."""

import json
import os
import re
import secrets
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from gateway.errors import NoNetwork
from gateway.net.namespace import Namespace
from gateway.wiring import GATEWAY_MAC
from lifecycle.images.programs import find_program
from lifecycle.machine import Host, Incompatible, refusal
from lifecycle.machine.vmm import VmmError
from lifecycle.machine.vmm.process import PID_FILE
from snapstore.errors import Superseded, Unavailable
from snapstore.serving import View
from tests.machine.guests import ASK_THE_GATEWAY, Guest, leftovers, open_store

pytestmark = [pytest.mark.guest, pytest.mark.slow]

WRITER = """python3 -c "
import sqlite3
db = sqlite3.connect('/root/db', isolation_level=None)
db.execute('create table t(x)')
db.execute('create index i on t(x)')
open('/run/writing', 'w')
while True: db.execute('insert into t values (randomblob(900))')
" """
INTEGRITY = """python3 -c "
import sqlite3
print(sqlite3.connect('/root/db').execute('pragma integrity_check').fetchone()[0])
" """


@pytest.fixture
def branch():
    return f"test/{secrets.token_hex(4)}"


@pytest.fixture
def plain_host(host, tmp_path):
    with Host(host.store, tmp_path / "plain", host.driver, lazy=False) as plain:
        yield plain


def mark(guest, word):
    """Leaves a word in memory alone, and on the disk alone."""
    guest.run(
        f"echo {word} >>/dev/shm/marks; echo {word} >>/root/marks; sync; echo 1 >/proc/sys/vm/drop_caches"
    )


def marks(guest):
    memory, disk = guest.run("cat /dev/shm/marks; echo =; cat /root/marks").split("=")
    assert memory.split() == disk.split()
    return memory.split()


def test_a_process_memory_and_disk_go_from_lazy_to_plain_files_and_back(host, plain_host, base, branch):
    with Guest(host.start(base)) as guest:
        pid = guest.spawn(["sleep", "1000"])
        mark(guest, "one")
        guest.checkpoint(branch, stay_frozen=True)
    with Guest(plain_host.start(branch)) as guest:
        mark(guest, "two")
        second = guest.checkpoint(branch)
        mark(guest, "three")
        guest.machine.abort("for a test")
        assert guest.ended() == "for a test"
        left = guest.machine.checkpoint(branch, disk_alone=True)
    assert set(host.store.show(left.id).images) == {"disk", "kernel", "initrd"}
    assert host.store.diff(second.id, left.id)["disk"].changed_bytes
    with Guest(host.start(second.id)) as guest:
        assert marks(guest) == ["one", "two"]
        assert guest.run(f"cat /proc/{pid}/comm") == "sleep"
    assert leftovers(host.directory / "running") == leftovers(plain_host.directory) == []


def test_qemu_gets_no_huge_pages_for_memory_on_the_mount(host, base):
    with Guest(host.start(base)):
        (noted,) = host.directory.glob(f"running/*/{PID_FILE}")
        mappings = Path(f"/proc/{noted.read_text().split()[0]}/smaps").read_text()
    (flags,) = re.findall(r" rw-s .*/mem\n(?:.*\n)+?VmFlags: (.*)", mappings)
    assert "hg" not in flags.split()


def test_every_checkpoint_of_one_machine_loads_and_forks_keep_apart(host, base, branch):
    with Guest(host.start(base)) as guest:
        mark(guest, "one")
        first = guest.checkpoint(branch, labels={"label": "first"})
        mark(guest, "two")
        second = guest.checkpoint(branch, stage=True)
        mark(guest, "never saved")
    assert (first.staged, second.staged) == (False, True)
    assert host.store.show(first.id).labels["label"] == "first"
    assert first.new_bytes < host.store.stats().stored_bytes / 10
    with (
        Guest(host.start(first.id)) as early,
        Guest(host.start(second.id)) as a,
        Guest(host.start(second.id)) as b,
    ):
        mark(a, "a")
        mark(b, "b")
        assert [marks(early), marks(a), marks(b)] == [["one"], ["one", "two", "a"], ["one", "two", "b"]]
    host.store.flush(branch)


def test_the_pages_of_a_failed_save_are_in_the_next_checkpoint(host, base, branch):
    host.store.fork(base, branch)
    epoch = host.store.take_over(branch, "node")
    with Guest(host.start(base)) as guest:
        for word, pausing in (("one", False), ("two", True)):
            mark(guest, word)
            with pytest.raises(Superseded):
                guest.checkpoint(branch, epoch=epoch - 1, stay_frozen=pausing)
            assert not guest.machine.frozen
        mark(guest, "three")
        guest.checkpoint(branch, epoch=epoch)
    with Guest(host.start(branch)) as guest:
        assert marks(guest) == ["one", "two", "three"]


def test_a_save_that_landed_though_its_answer_was_lost_does_not_block_the_next(
    host, base, branch, monkeypatch
):
    save = host.store.save

    def lose_the_answer(*args, **options):
        save(*args, **options)
        raise Unavailable("no answer")

    with Guest(host.start(base)) as guest:
        mark(guest, "one")
        with monkeypatch.context() as patch, pytest.raises(Unavailable):
            patch.setattr(host.store, "save", lose_the_answer)
            guest.checkpoint(branch)
        mark(guest, "two")
        guest.checkpoint(branch)
    with Guest(host.start(branch)) as guest:
        assert marks(guest) == ["one", "two"]


def test_the_guest_runs_while_its_checkpoint_is_saved(host, base, branch):
    with Guest(host.start(base)) as guest:
        mark(guest, "before")
        guest.checkpoint(branch, on_cut=lambda: mark(guest, "after"))
        assert marks(guest) == ["before", "after"]
    with Guest(host.start(branch)) as guest:
        assert marks(guest) == ["before"]


def test_bytes_sent_to_the_agent_during_a_cut_do_not_tear_the_checkpoint(host, base, branch, monkeypatch):
    freeze = View.freeze

    def send_first(view):
        assert not guest.answers(timeout_s=0.5)
        return freeze(view)

    with Guest(host.start(base)) as guest:
        mark(guest, "one")
        monkeypatch.setattr(View, "freeze", send_first)
        guest.checkpoint(branch)
        assert marks(guest) == ["one"]
    with Guest(host.start(branch)) as guest:
        assert marks(guest) == ["one"]


def test_a_frozen_guest_stands_still_can_be_saved_twice_and_thaws(host, base, branch):
    with Guest(host.start(base)) as guest:
        guest.spawn("while :; do echo >>/dev/shm/ticks; done")
        guest.machine.freeze()
        assert os.waitid(os.P_PID, guest.machine.pid, os.WSTOPPED | os.WNOWAIT).si_code == os.CLD_STOPPED
        first, second = guest.checkpoint(branch), guest.checkpoint(branch)
        assert guest.machine.frozen
        assert not any(change.changed_bytes for change in host.store.diff(first.id, second.id).values())
        guest.machine.thaw()
        assert guest.run("echo awake") == "awake"


def test_memory_and_disk_are_of_one_instant_and_the_disk_boots_alone(host, base, branch, tmp_path):
    with Guest(host.start(base)) as guest:
        writer = guest.spawn(f"exec {WRITER}")
        guest.run("touch /dev/shm/lost; until [ -e /run/writing ]; do sleep 0.2; done")
        for _ in range(3):
            busy = guest.checkpoint(branch)
    with Guest(host.start(branch)) as guest:
        guest.run(f"kill {writer}; while [ -e /proc/{writer} ]; do sleep 0.1; done")
        assert guest.run(INTEGRITY) == "ok"
        guest.run("fsfreeze -f /")
        guest.checkpoint(branch, stay_frozen=True)
    host.store.restore(branch, {"disk": tmp_path / "disk"})
    check = subprocess.run(
        [find_program("e2fsck", "e2fsprogs"), "-fn", tmp_path / "disk"], capture_output=True
    )
    assert check.returncode == 0, check.stdout

    with Guest(host.start(busy.id, memory=False)) as guest:
        assert guest.run(f"ls /dev/shm; {INTEGRITY}") == "ok"
        mark(guest, "rebooted")
        guest.checkpoint(f"{branch}-rebooted")
    with Guest(host.start(f"{branch}-rebooted")) as guest:
        assert marks(guest) == ["rebooted"]


def test_a_snapshot_made_without_a_network_gains_one(host, base):
    try:
        namespace = Namespace()
    except NoNetwork as error:
        pytest.skip(str(error))
    with namespace, Guest(host.start(base, namespace.path)) as guest:
        assert GATEWAY_MAC in guest.run(ASK_THE_GATEWAY)


def test_a_guest_that_floods_its_console_and_reboots_is_reported(host, base, branch):
    with Guest(host.start(base)) as guest:
        guest.run(r"yes $(printf '\033[2Jflood') | head -c 40000 >/dev/console")
        assert "flood" in guest.machine.console() and "\033" not in guest.machine.console()
        assert len(guest.machine.console()) <= 16 << 10
        assert guest.ended(by="/run/snapbox/busybox reboot -f") == "the guest shut down or crashed"
        with pytest.raises(VmmError, match="shut down or crashed"):
            guest.machine.checkpoint(branch)


def test_a_node_says_why_it_cannot_load_a_snapshot(host, base, branch):
    info = host.store.show(base)
    assert host.refusal(info) is None
    assert "VMM version" in refusal({**host.fingerprint, "version": "0.1"}, info)
    assert "processor" in refusal({**host.fingerprint, "processor": "another"}, info)
    newer = json.dumps({**json.loads(info.labels["machine"]), "format": 99})
    with pytest.raises(Incompatible, match="machine format 99"):
        host.start(info._replace(labels={"machine": newer}))
    with pytest.raises(Incompatible, match="not cut from a sandbox"):
        host.start(info._replace(labels={}))


def test_a_failed_start_leaves_nothing(host, base, branch, tmp_path):
    (tmp_path / "state").write_bytes(b"not what QEMU wrote")
    info = host.store.show(base)
    kept = [name for name in info.images if name != "state"]
    host.store.save(branch, {"state": tmp_path / "state"}, parent=base, keep=kept, labels=info.labels)
    with pytest.raises(VmmError):
        host.start(branch)
    assert list((host.directory / "running").iterdir()) == []


def test_two_services_cannot_share_a_directory(host):
    with pytest.raises(VmmError, match="another service is using"):
        Host(host.store, host.directory, host.driver)


def test_the_next_start_clears_what_kill_9_left(host, base, tmp_path):
    program = """
        import os, pathlib, signal, sys
        from lifecycle.machine import Host
        from lifecycle.machine.vmm import choose_driver
        from tests.machine.guests import open_store
        node = pathlib.Path(sys.argv[2])
        host = Host(open_store(sys.argv[1], node), node / "machines", choose_driver("qemu"))
        machine = host.start(sys.argv[3])
        machine.freeze()
        (node / "pid").write_text(str(machine.pid))
        os.kill(os.getpid(), signal.SIGKILL)
    """
    command = [sys.executable, "-c", textwrap.dedent(program), host.store.location, tmp_path, base]
    assert subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == -signal.SIGKILL
    assert f"process {(tmp_path / 'pid').read_text()}" in leftovers(tmp_path)
    with open_store(host.store.location, tmp_path) as store, Host(store, tmp_path / "machines", host.driver):
        assert list((tmp_path / "machines/running").iterdir()) == []
    assert leftovers(tmp_path) == []


def test_a_dead_page_server_ends_its_guests_and_is_replaced(host, base, tmp_path):
    with Host(host.store, tmp_path / "machines", host.driver) as node:
        with Guest(node.start(base)) as guest:
            guest.machine.freeze()
            os.kill(node._server.pid, signal.SIGKILL)
            assert guest.ended() == "the page server has died"
        with Guest(node.start(base)) as guest:
            assert guest.run("echo again") == "again"
