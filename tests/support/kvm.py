"""Run a test's body where Firecracker works: here if KVM does, or else on an emulated machine."""

import os
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
EMULATED = bool(os.environ.get("WITH_KVM"))
SLOWDOWN = 15 if EMULATED else 1


def _skip(reason):
    # Importing pytest takes many seconds on the emulated machine.
    import pytest

    pytest.skip(reason)


def firecracker():
    fetched = Path.home() / ".cache/snapstore-dev/firecracker/firecracker"
    path = Path(os.environ.get("SNAPSTORE_FIRECRACKER") or shutil.which("firecracker") or fetched)
    if not os.access(path, os.X_OK):
        _skip(f"{path} is missing: run scripts/get-firecracker, or set SNAPSTORE_FIRECRACKER")
    return path.absolute()


def jailer():
    path = firecracker().with_name("jailer")
    if not os.access(path, os.X_OK):
        _skip(f"{path} is missing: it belongs beside Firecracker")
    return path


def works():
    """/dev/kvm can open on hosts where no guest gets through its boot, so the processor's flags count too."""
    flags = re.search(r"\b(vmx|svm)\b", Path("/proc/cpuinfo").read_text())
    return bool(flags) and os.access("/dev/kvm", os.R_OK | os.W_OK)


def run(function, *args, timeout_s=900, ports=()):
    """Return `function(*args)`, or raise what it raises. All three cross by pickle.

    `ports` of this host's loopback stay reachable at the same addresses.
    """
    binary = firecracker()
    if works():
        return function(*args)
    search = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    for program in ("qemu-system-x86_64", "busybox", "cpio", "depmod", "mke2fs", "apt-get"):
        if not shutil.which(program, path=search):
            _skip("without KVM this needs Debian's qemu-system-x86, busybox-static, cpio, kmod and e2fsprogs")
    # Compiling inside is slow, and what is compiled there is lost.
    sources = [PROJECT / name for name in ("snapstore", "gateway", "lifecycle", "tests/support")]
    subprocess.run([sys.executable, "-m", "compileall", "-qq", *sources], check=False)
    with tempfile.TemporaryDirectory(prefix="kvm-") as folder:
        Path(folder, "call").write_bytes(pickle.dumps((function, args)))
        settings = {
            "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in [PROJECT, *sys.path]),
            "SNAPSTORE_FIRECRACKER": str(binary),
            "WITH_KVM_TIMEOUT_S": str(timeout_s),
            "WITH_KVM_PORTS": " ".join(map(str, ports)),
        }
        command = [PROJECT / "scripts/with-kvm", sys.executable, "-u", "-m", __name__, folder]
        with subprocess.Popen(command, cwd=folder, env=os.environ | settings) as machine:
            try:
                machine.wait()
            finally:
                machine.terminate()
        if not Path(folder, "outcome").exists():
            raise RuntimeError(f"the emulated machine ended with status {machine.returncode} and no result")
        result, error = pickle.loads(Path(folder, "outcome").read_bytes())
    if error is not None:
        raise error
    return result


def _inside(folder):
    for name in ("SNAPSTORE_CACHE", "SNAPSTORE_SPOOL", "XDG_STATE_HOME"):
        os.environ[name] = tempfile.mkdtemp()
    try:
        function, args = pickle.loads((folder / "call").read_bytes())
        outcome = pickle.dumps((function(*args), None))
    except BaseException as error:
        trace = traceback.format_exc()
        try:
            error.add_note(f"On the emulated machine:\n{trace}")
            outcome = pickle.dumps((None, error))
            pickle.loads(outcome)
        except Exception:
            outcome = pickle.dumps((None, RuntimeError(trace)))
    (folder / "outcome").write_bytes(outcome)
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    _inside(Path(sys.argv[1]))
