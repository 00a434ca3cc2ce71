"""The whole service, through the SDK, on real Firecracker under its jailer."""

import shutil
import tempfile
import time
from pathlib import Path

import pytest

from lifecycle.cli.templates import build
from tests.service.guests import note, run, start_notebook
from tests.support import kvm
from tests.support.service import Service

pytestmark = [pytest.mark.firecracker, pytest.mark.slow, pytest.mark.timeout(1800)]

BEGINNING = {"refusal": 422, "booted": "disk", "resumed": "one two", "drained": (0, [])}


def story(location, sandbox_id, firecracker, with_history):
    folder, began, seen = Path(tempfile.mkdtemp()), time.monotonic(), {}

    def saw(name, value):
        print(f"{time.monotonic() - began:.0f} s: {name} {value!r}", flush=True)
        seen[name] = value

    options = ["--vmm", "firecracker", "--firecracker", firecracker, "--checkpoint-interval", "0"]
    with Service(shutil.copytree(location, folder / "store"), folder / "node", *options) as node:
        saw("refusal", node.http.post(f"/v2/sandboxes/{sandbox_id}/connect").status_code)
        sandbox = node.connect(sandbox_id, on_resume="reboot", timeout=1800)
        saw("booted", run(sandbox, "cat from-qemu"))
        start_notebook(sandbox, "one")
        sandbox.pause()
        saw("resumed", note(sandbox.connect(timeout=1800), "two"))
        if with_history:
            node.client.checkpoint(sandbox_id, "good")
            saw("ran on", note(sandbox, "oops"))
            node.client.rollback(sandbox_id, "good")
            saw("rolled back", note(sandbox))
            (child,) = sandbox.fork()
            saw("forked", (note(child, "child"), note(sandbox, "parent")))
            child.kill()
            saw("created", note(node.create(sandbox.create_snapshot().snapshot_id)))
        else:
            sandbox.kill()
        saw("drained", (node.stop(), node.vmm_pids()))
    return seen


def tell(folder, with_history):
    firecracker = kvm.firecracker()
    # The disk comes from QEMU, and the memory is small, since Firecracker itself may run emulated.
    with Service(folder / "store", folder / "qemu") as node:
        build(node.client, "small", {"memoryMB": 192}, print)
        sandbox = node.create("small")
        sandbox.files.write("from-qemu", "disk")
        run(sandbox, "sync")
        sandbox.pause()
        node.stop()
    return kvm.run(story, node.store, sandbox.sandbox_id, firecracker, with_history, timeout_s=1500)


def test_boot_run_pause_and_resume(folder):
    assert tell(folder, with_history=False) == BEGINNING


@pytest.mark.long
def test_checkpoint_rollback_and_fork(folder):
    assert tell(folder, with_history=True) == BEGINNING | {
        "ran on": "one two oops",
        "rolled back": "one two",
        "forked": ("one two child", "one two parent"),
        "created": "one two parent",
    }
