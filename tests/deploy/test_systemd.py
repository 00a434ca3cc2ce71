"""The unit under a real systemd, on an emulated machine with Firecracker. The tests form one story."""

import json
from pathlib import Path

import httpx
import pytest

from tests.deploy import images, sandboxes
from tests.deploy.machine import HOST, PATIENCE_S, booted, system_disk
from tests.deploy.sandboxes import MEMORY_MIB, ask, connect
from tests.deploy.tools import DEPLOY, ROOT, call
from tests.service.guests import note, run, start_notebook
from tests.support.guest import guest_parts
from tests.support.s3 import S3Server
from tests.support.service import KEYS, eventually

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(3600)]

URL = "http://127.0.0.1:8990"
UNIT = "/sys/fs/cgroup/system.slice/snapbox.service"
VMS = f"{UNIT}/snapbox-vms"
LIMIT_BYTES = 3 << 30
OPTIONS = (
    "--host 0.0.0.0 --policy /etc/snapbox/policy.toml --checkpoint-interval 0 --lease 120 "
    "--agent-timeout 600 --guest-disk-rate 200M --guest-disk-iops 10000 --guest-network-rate 100M"
)


@pytest.fixture(scope="module")
def downloads(folder):
    guest_parts()
    system_disk()
    sandboxes.copy_firecracker(folder / "opt")
    with images.container(images.snapbox_image()) as name:
        call("cp", "-a", Path(images.buildah("mount", name), "opt/snapbox"), folder / "opt")


@pytest.fixture(scope="module")
def bucket(offline):
    with S3Server() as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", server.endpoint)
        yield server


@pytest.fixture(scope="module")
def ids(bucket, folder):
    return sandboxes.paused_sandboxes("s3://test/unit", folder, 2, {})


@pytest.fixture(scope="module")
def machine(bucket, ids, folder):
    settings = KEYS | bucket.environment(bucket.endpoint.replace("127.0.0.1", HOST))
    settings |= {"SNAPSTORE_STORE": "s3://test/unit", "SNAPBOX_OPTIONS": f"--vmm firecracker {OPTIONS}"}
    with booted(folder, folder / "opt", [8990]) as machine:
        machine.write("/etc/snapbox/environment", "".join(f"{k}={v}\n" for k, v in settings.items()))
        machine.write("/etc/snapbox/policy.toml", (ROOT / "docs/deny-by-default.toml").read_text())
        machine.write("/etc/systemd/system/snapbox.service", (DEPLOY / "snapbox.service").read_text())
        machine.run("install /opt/firecracker/* /usr/local/bin")
        machine.run(f"systemctl set-property snapbox MemoryMax={LIMIT_BYTES}; systemctl enable --now snapbox")
        yield machine


@pytest.fixture(scope="module")
def sandbox(machine, ids):
    sandbox = connect(URL, ids[0], on_resume="reboot")
    start_notebook(sandbox, "one")
    return sandbox


def shown(machine, name):
    return machine.run(f"systemctl show --value -p {name} snapbox")


def counter(machine, file, name):
    return int(machine.run(f"sed -n 's/^{name} //p' {file}"))


def test_start_returns_once_the_node_serves(machine):
    health = ask(URL, "GET", "/health").json()
    assert (health["vmm"], health["network"]) == ("firecracker", "ok")
    assert ask(URL, "GET", "/nodes").json()["nodes"][0]["maxMemoryMB"] == 2 * LIMIT_BYTES >> 20


def test_the_vmm_is_inside_the_units_cgroup_with_limits_of_its_own(machine, sandbox):
    group = "/sys/fs/cgroup" + machine.run("cut -d: -f3 /proc/$(pgrep -x firecracker)/cgroup")
    assert group.startswith(f"{VMS}/vm-")
    limits = machine.run(f"cd {group}; cat memory.max cpu.max pids.max ../memory.max ../memory.swap.max")
    assert list(map(int, limits.split())) == [
        (MEMORY_MIB + 256) << 20,
        150_000,
        100_000,
        33,
        LIMIT_BYTES * 3 // 4,
        0,
    ]


def test_reload_reads_the_policy_again_and_ends_no_guest(machine, sandbox):
    before = shown(machine, "MainPID")
    machine.run("echo nonsense >> /etc/snapbox/policy.toml; systemctl reload snapbox")
    eventually(lambda: "policy.toml" in machine.run("journalctl -u snapbox -n 5 -o cat"))
    machine.run("sed -i '$d' /etc/snapbox/policy.toml; systemctl reload snapbox")
    assert (shown(machine, "MainPID"), note(sandbox)) == (before, "one")


def test_the_units_processor_quota_holds_a_busy_guest_back(machine, sandbox):
    spinner = sandbox.commands.run("while :; do :; done", background=True, timeout=0)
    machine.run("systemctl set-property --runtime snapbox CPUQuota=20%")
    sample = f"cut -d' ' -f1 /proc/uptime; sed -n 's/^usage_usec //p' {VMS}/cpu.stat"
    began_s, first_us, ended_s, last_us = map(float, machine.run(f"{sample}; sleep 10; {sample}").split())
    throttled = counter(machine, f"{UNIT}/cpu.stat", "nr_throttled")
    machine.run("systemctl set-property --runtime snapbox CPUQuota=")
    spinner.kill()
    assert throttled and 0 < (last_us - first_us) / 1e6 < 0.3 * (ended_s - began_s)


def test_stop_drains_and_start_resumes_with_nothing_lost(machine, sandbox):
    note(sandbox, "two")
    machine.run("systemctl stop snapbox")
    assert (shown(machine, "Result"), shown(machine, "ExecMainStatus")) == ("success", "0")
    machine.run(f'test ! -e {UNIT}; test -z "$(pgrep firecracker; grep /var/lib/snapbox /proc/mounts)"')
    machine.run("systemctl start snapbox")
    assert note(sandbox) == "one two"


def test_restart_loses_nothing(machine, sandbox):
    note(sandbox, "three")
    machine.run("systemctl restart snapbox")
    assert note(sandbox) == "one two three"
    assert "snapbox_failovers_total 0.0" in ask(URL, "GET", "/metrics").text


def test_a_killed_node_takes_its_vms_along_and_comes_back_at_the_last_checkpoint(machine, sandbox):
    note(sandbox, "unsaved")
    node, vmm = shown(machine, "MainPID"), machine.run("pgrep -x firecracker")
    machine.run(f"kill -KILL {node}")
    # The new node has not begun to clear up by then, so systemd has ended the VMM.
    eventually(lambda: shown(machine, "MainPID") not in (node, "0"), PATIENCE_S)
    machine.run(f"test ! -e /proc/{vmm}")
    eventually(lambda: shown(machine, "ActiveState") == "active", PATIENCE_S)
    assert note(connect(URL, sandbox.sandbox_id)) == "one two three"
    assert "snapbox_failovers_total 1.0" in ask(URL, "GET", "/metrics").text


def test_guests_that_run_out_of_memory_end_and_the_node_does_not(machine, sandbox):
    node = shown(machine, "MainPID")
    # Filled first: under the limit the guest would only crawl, as the kernel keeps dropping its clean pages.
    run(sandbox, "head -c 60M /dev/zero > /dev/shm/filler")
    sleeper = sandbox.commands.run("sleep 200", background=True, timeout=0)
    machine.run(f"echo 32M > {VMS}/memory.max; echo max > {VMS}/memory.max")
    assert counter(machine, f"{VMS}/memory.events", "oom_kill")
    with pytest.raises(Exception, match=r"(?i)sandbox|stream|connect"):
        sleeper.wait()
    assert note(connect(URL, sandbox.sandbox_id)) == "one two three"
    assert shown(machine, "MainPID") == node
    sandbox.kill()
    eventually(lambda: not machine.run(f"find {VMS} -mindepth 1 -type d"))


def test_doctor_finds_what_this_machine_lacks(machine):
    machine.run("fallocate -l 16M /swap; chmod 600 /swap; mkswap -q /swap; swapon /swap")
    status, output = machine.attempt(
        "/opt/snapbox/bin/snapbox doctor --production --json --state-dir /var/lib/snapbox"
    )
    passed = {check["name"]: check["ok"] for check in json.loads(output)}
    assert status == 1 and not passed["swap"] and not passed["processor flaws"]
    assert all(passed[name] for name in ("firecracker", "smt", "ksm", "cgroups", "jailer's paths"))


def test_qemu_is_kept_inside_the_units_cgroup_too(machine, ids):
    machine.run(
        "sed -i 's/--vmm firecracker/--vmm qemu/' /etc/snapbox/environment; systemctl restart snapbox"
    )
    # Emulated twice over, the guest is too slow to answer, so nothing waits for it.
    with pytest.raises(httpx.ReadTimeout):
        ask(URL, "POST", f"/v2/sandboxes/{ids[1]}/connect", timeout=5)
    eventually(lambda: machine.attempt("pgrep qemu-system")[0] == 0, PATIENCE_S)
    group = machine.run("cut -d: -f3 /proc/$(pgrep qemu-system)/cgroup")
    assert f"/sys/fs/cgroup{group}".startswith(f"{VMS}/vm-")
    assert int(machine.run(f"cat /sys/fs/cgroup{group}/memory.max")) == (MEMORY_MIB + 512) << 20
