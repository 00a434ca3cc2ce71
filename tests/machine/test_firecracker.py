"""Machines on real Firecracker under its jailer. One story runs once; the tests judge what it saw."""

import hashlib
import os
import random
import tempfile
from pathlib import Path

import pytest

from gateway.net.namespace import Namespace
from gateway.wiring import GATEWAY_ADDRESS, GATEWAY_MAC
from lifecycle.machine import Host
from lifecycle.machine.description import LABEL, describe
from lifecycle.machine.vmm import Shape, VmmError, choose_driver
from lifecycle.machine.vmm.firecracker import Firecracker, FirecrackerVm
from lifecycle.templates import Recipe, Templates
from snapstore.errors import Superseded
from tests.machine.guests import ASK_THE_GATEWAY, TIMEOUT_S, Guest, leftovers, open_store
from tests.support import kvm
from tests.support.guest import DISK_BYTES, guest_parts
from tests.support.service import eventually

pytestmark = [pytest.mark.firecracker, pytest.mark.slow, pytest.mark.timeout(1800)]

MEMORY_MIB = 192
DOWNLOADED = random.Random(1).randbytes(40_000)
# What arrives stays in the network card's buffers until it is told to go on.
DOWNLOAD = f"""mkfifo /run/go /run/sum; exec 3<> /dev/tcp/{GATEWAY_ADDRESS}/80
read < /run/go; head -c {len(DOWNLOADED)} <&3 | md5sum > /run/sum"""


def mark(guest, word):
    guest.run(
        f"echo {word} >>/dev/shm/marks; echo {word} | dd of=/root/marks oflag=append conv=notrunc,fsync"
    )


def marks(guest):
    """The words in memory and those on the disk, read past the guest's page cache."""
    text = guest.run("cat /dev/shm/marks; echo =; dd if=/root/marks iflag=direct bs=4096")
    return [part.split() for part in text.split("=")]


def confinement(pid):
    process = Path(f"/proc/{pid}")
    status = dict(
        line.split(":\t", 1) for line in (process / "status").read_text().splitlines() if ":\t" in line
    )
    groups = dict(line.split(":")[1:] for line in (process / "cgroup").read_text().splitlines())
    if "memory" in groups:
        limit = Path(f"/sys/fs/cgroup/memory{groups['memory']}/memory.limit_in_bytes")
    else:
        limit = Path(f"/sys/fs/cgroup{groups['']}/memory.max")
    return {
        "uid": int(status["Uid"].split()[0]),
        "sees_host_files": (process / "root/etc").exists(),
        "own_network": os.readlink(process / "ns/net") != os.readlink("/proc/self/ns/net"),
        "limit_file": limit,
        "memory_limit": int(limit.read_text()),
    }


def story(location, template, firecracker):
    node = Path(tempfile.mkdtemp())
    seen = {"kinds": [], "driver": choose_driver("auto", firecracker)}
    save = FirecrackerVm.save

    def noting_the_kind(vm, memory):
        saved = save(vm, memory)
        seen["kinds"].append("Diff" if saved.diff else "whole")
        return saved

    def losing_the_file(vm, name, target, sizes):
        raise OSError("the file is lost")

    with (
        open_store(location, node) as store,
        Host(store, node / "machines", seen["driver"]) as host,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(FirecrackerVm, "save", noting_the_kind)
        seen["refusal"] = host.refusal(template)
        with Namespace() as namespace, Guest(host.start(template, namespace.path, memory=False)) as guest:
            sleeper = guest.spawn(["sleep", "10000"])
            mark(guest, "created")
            guest.spawn(["bash", "-c", DOWNLOAD])
            namespace.listener.settimeout(TIMEOUT_S)
            with namespace.listener.accept()[0] as connection:
                booted = guest.checkpoint("fc")
                connection.sendall(DOWNLOADED)
                guest.run(f"until grep -q ':{len(DOWNLOADED):08X} ' /proc/net/tcp; do sleep 1; done")
                guest.checkpoint("fc", stay_frozen=True)
        epoch = store.take_over("fc", "node")
        # The rest is about Diffs, and receives nothing that matters.
        seen["version"] = seen["driver"].version
        patch.setattr(seen["driver"], "version", max(seen["version"], (1, 13, 0)))

        with Namespace() as namespace, Guest(host.start("fc", namespace.path)) as guest:
            seen["download"] = guest.run("echo > /run/go; cat /run/sum")
            seen["network"] = guest.run(ASK_THE_GATEWAY)
            seen["resumed"] = marks(guest), guest.run(f"cat /proc/{sleeper}/comm")
            mark(guest, "loaded")
            loaded = guest.checkpoint("fc", epoch=epoch)
            mark(guest, "unsaved")
            with pytest.raises(Superseded):
                guest.checkpoint("fc", epoch=epoch - 1)
            after_failed_save = guest.checkpoint("fc", epoch=epoch)
            mark(guest, "uncut")
            with patch.context() as fault, pytest.raises(VmmError, match="the file is lost"):
                fault.setattr(FirecrackerVm, "_take_from_jail", losing_the_file)
                guest.checkpoint("fc", epoch=epoch)
            after_failed_cut = guest.checkpoint("fc", epoch=epoch)

        with Guest(host.start(after_failed_save.id)) as guest:
            seen["after_failed_save"] = marks(guest)
        with Guest(host.start(after_failed_cut.id)) as guest:
            seen["after_failed_cut"] = marks(guest)

        store.rollback("fc", loaded.id, epoch=epoch)
        with Guest(host.start("fc")) as one, Guest(host.start("fc")) as other:
            seen["rolled_back"] = marks(one)
            mark(one, "one")
            mark(other, "other")
            seen["forks"] = marks(one), marks(other)
            seen["jails"] = confinement(one.machine.pid), confinement(other.machine.pid)
            one.spawn(["/run/snapbox/busybox", "poweroff", "-f"])
            eventually(lambda: one.machine.says_halted, TIMEOUT_S)
            seen["powered_off"] = one.machine.end_reason
        seen["bytes"] = booted.new_bytes, loaded.new_bytes
    seen["left"] = leftovers(node) + [
        str(jail["limit_file"]) for jail in seen["jails"] if jail["limit_file"].exists()
    ]
    return seen


@pytest.fixture(scope="module")
def seen(host, base):
    firecracker = kvm.firecracker()
    # The disk comes from QEMU, and the memory is small, since Firecracker itself may run emulated.
    info = host.store.show(base)
    small = describe(info)._replace(shape=Shape(1, MEMORY_MIB))
    template = info._replace(labels={LABEL: small.label()})
    return kvm.run(story, host.store.location, template, firecracker, timeout_s=1500)


def both(*words):
    return [list(words)] * 2


@pytest.mark.long
def test_auto_chooses_firecracker_which_boots_a_disk_whose_memory_it_cannot_load(seen):
    assert seen["driver"].name == "firecracker"
    assert "needs the VMM 'qemu'" in seen["refusal"]


@pytest.mark.long
def test_create_run_pause_and_resume(seen):
    assert seen["resumed"] == (both("created"), "sleep")


@pytest.mark.long
def test_a_resumed_guest_reaches_the_tap_of_its_namespace(seen):
    assert GATEWAY_MAC in seen["network"]


@pytest.mark.long
def test_a_download_across_a_checkpoint_is_whole(seen):
    assert seen["download"].split()[0] == hashlib.md5(DOWNLOADED).hexdigest()
    assert seen["kinds"][:2] == ["whole", "whole" if (1, 10) <= seen["version"] < (1, 13) else "Diff"]


@pytest.mark.long
def test_a_power_off_leaves_firecracker_running_and_shows_on_the_console(seen):
    assert seen["powered_off"] is None


@pytest.mark.long
def test_a_loaded_vm_is_checkpointed_by_a_diff_and_rolls_back_to_it(seen):
    assert seen["kinds"][2] == "Diff"
    assert seen["rolled_back"] == both("created", "loaded")
    assert seen["bytes"][1] < seen["bytes"][0]


@pytest.mark.long
def test_the_pages_of_a_diff_whose_save_failed_are_in_the_next_checkpoint(seen):
    assert seen["kinds"][3:5] == ["Diff", "Diff"]
    assert seen["after_failed_save"] == both("created", "loaded", "unsaved")


@pytest.mark.long
def test_a_lost_diff_is_followed_by_a_full(seen):
    assert seen["kinds"][5:] == ["whole"]
    assert seen["after_failed_cut"] == both("created", "loaded", "unsaved", "uncut")


@pytest.mark.long
def test_forks_have_memory_and_disks_of_their_own(seen):
    assert seen["forks"] == (both("created", "loaded", "one"), both("created", "loaded", "other"))


@pytest.mark.long
def test_each_vmm_has_its_own_user_root_network_and_limits_and_leaves_nothing(seen):
    one, other = seen["jails"]
    assert len({0, one["uid"], other["uid"]}) == 3
    assert one["own_network"] and not one["sees_host_files"]
    assert one["memory_limit"] == (MEMORY_MIB + 256) << 20
    assert seen["left"] == []


@pytest.mark.parametrize(
    ("version", "memory_mib", "trusted"),
    [
        ((1, 14, 0), 3073, False),
        ((1, 14, 1), 8192, False),
        ((1, 14, 1), 3072, True),
        ((1, 14, 2), 8192, True),
        ((1, 9, 1), 128, True),
        ((1, 10, 0), 128, False),
        ((1, 12, 1), 128, False),
        ((1, 13, 0), 128, True),
    ],
)
def test_no_diff_is_trusted_of_a_release_that_misses_pages(tmp_path, version, memory_mib, trusted):
    if os.geteuid() != 0:
        pytest.skip("the jailer needs root")
    driver = Firecracker(kvm.firecracker())
    driver.version = version
    vm = driver.create(tmp_path, Shape(1, memory_mib), None)
    try:
        assert vm.next_is_diff is trusted
    finally:
        vm.kill()


def build_on_plain_files(firecracker):
    node = Path(tempfile.mkdtemp())
    driver = choose_driver("firecracker", firecracker)
    with (
        open_store(node / "store", node) as store,
        Host(store, node / "machines", driver, lazy=False) as host,
    ):
        recipe = Recipe(memory_mib=MEMORY_MIB, disk_mib=DISK_BYTES >> 20, setup=["echo built >/made"])
        with Guest(host.start(Templates(host).build("own", recipe).snapshot)) as guest:
            mark(guest, "one")
            guest.checkpoint("fc")
        with Guest(host.start("fc")) as guest:
            return guest.run("cat /made"), marks(guest)


@pytest.mark.long
def test_a_template_builds_and_runs_without_fuse():
    guest_parts()
    assert kvm.run(build_on_plain_files, kvm.firecracker(), timeout_s=1500) == ("built", both("one"))
