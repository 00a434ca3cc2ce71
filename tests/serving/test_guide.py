"""The commands in docs/firecracker.md, run as they stand."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from snapstore import Store
from tests.serving.guest import build_parts
from tests.serving.images import restored, save
from tests.support import kvm

GUIDE = kvm.PROJECT / "docs/firecracker.md"


def examples(language):
    return "\n".join(re.findall(rf"^```{language}\n(.*?)^```", GUIDE.read_text(), re.MULTILINE | re.DOTALL))


def follow_guide(parts):
    folder = Path(tempfile.mkdtemp())
    settings = {
        "PATH": os.pathsep.join(
            [str(parts.firecracker.parent), os.path.dirname(sys.executable), os.environ["PATH"]]
        ),
        "SNAPSTORE_STORE": str(folder / "store"),
        "KERNEL": str(parts.kernel),
        "INITRD": str(parts.initrd),
        "ROOTFS": str(parts.disk),
        "BOOT_SECONDS": str(2 * kvm.SLOWDOWN),
    }
    subprocess.run(["bash", "-exc", examples("bash")], cwd=folder, env=os.environ | settings, check=True)
    with Store(str(folder / "store")) as store:
        depths = {branch.name: len(store.log(branch.name)) for branch in store.list()}
    return depths, {console.parent.name: console.read_text() for console in folder.glob("*/console")}


@pytest.mark.long
@pytest.mark.firecracker
@pytest.mark.timeout(1800)
@pytest.mark.usefixtures("fuse", "userfaultfd")
def test_the_shell_session(tmp_path):
    depths, consoles = kvm.run(follow_guide, build_parts(tmp_path), timeout_s=1700)
    assert depths == {"vm": 3, "left": 5, "right": 4}
    assert "<up:0>" in consoles["first"]
    assert len(consoles) == 5 and not any("Kernel panic" in text for text in consoles.values())


@pytest.mark.slow
@pytest.mark.usefixtures("fuse")
def test_the_python_example(store, tmp_path, monkeypatch):
    save(store, "vm", {"mem": b"mem", "state": b"state", "disk": b"a whole disk"})
    monkeypatch.chdir(tmp_path)
    exec(examples("python"), {"location": store.location})
    assert restored(store, "edited", "disk") == b"changed disk"
