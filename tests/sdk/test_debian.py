"""Work that succeeds on any Debian succeeds in `base`."""

import pytest
from e2b import CommandExitException, NotEnoughSpaceException

from tests.sdk.wheel import WHEEL_NAME, wheel

pytestmark = [pytest.mark.guest, pytest.mark.slow]


@pytest.mark.parametrize(
    ("user", "command", "printed"),
    [
        ("user", "echo é | wc -m", "2"),
        ("user", "logname", "user"),
        ("root", "logname", "root"),
        ("user", "grep -cw $(hostname) /etc/hosts", "1"),
        ("user", "wc -c </etc/machine-id", "33"),
        ("user", "set -e; echo done; exit 0", "done"),
        ("user", "exec 3<>/dev/fuse 4<>/dev/net/tun; which fusermount3", "/usr/bin/fusermount3"),
        ("user", "getent services https | cut -c-5; ping -c1 localhost >/dev/null", "https"),
        ("user", "echo x | xz | xz -d | bzip2 | bzip2 -d", "x"),
        ("user", "ls /usr/lib/python3*/ | grep -c EXTERNALLY; [[ $PATH = ~/.local/bin:* ]]", "0"),
        ("root", "ip tuntap add t0 mode tun && cat /sys/class/net/t0/type", "65534"),
        ("root", "truncate -s 1M image && losetup --find --show image", "/dev/loop0"),
        ("root", "mkdir l u w m; :>l/f; mount -t overlay -o lowerdir=l,upperdir=u,workdir=w o m; ls m", "f"),
        ("root", "modprobe veth && ip link add v0 type veth peer name v1 && echo made", "made"),
    ],
)
def test_ordinary_commands(sandbox, folder, user, command, printed):
    done = sandbox.commands.run(command, user=user, cwd=folder, timeout=240)
    assert (done.stdout, done.stderr) == (printed + "\n", "")


@pytest.mark.long
def test_pip_installs_for_the_user(sandbox):
    sandbox.files.write(WHEEL_NAME, wheel())
    assert sandbox.commands.run(f"pip install -q ./{WHEEL_NAME} && tiny", timeout=600).stdout == "tiny\n"


@pytest.mark.long
def test_a_command_that_runs_out_of_memory_says_so(sandbox):
    with pytest.raises(CommandExitException) as failure:
        sandbox.commands.run("exec tail /dev/zero", timeout=600)
    assert "ran out of memory" in failure.value.error


def test_uploads_to_unusual_files(sandbox, folder):
    def run(command):
        return sandbox.commands.run(command, user="root", cwd=folder, timeout=240).stdout

    sandbox.files.write("/proc/sys/vm/swappiness", "33", user="root")
    run("echo old | tee source bound owned; chmod 4750 owned; mount --bind source bound")
    sandbox.files.write_files([{"path": f"{folder}/{name}", "data": "new "} for name in ("bound", "owned")])
    assert run("cat /proc/sys/vm/swappiness source; stat -c '%U %a' owned") == "33\nnew user 750\n"

    run("mkdir small; mount -t tmpfs -o size=64k small small; cd small; echo old | tee a b; ln b c")
    for name, size in (("a", 100_000), ("b", 40_000)):
        with pytest.raises(NotEnoughSpaceException):
            sandbox.files.write(f"{folder}/small/{name}", bytes(size))
    assert run("cat small/*") == "old\n" * 3


def test_a_dead_fuse_mount_does_not_spoil_the_listing_of_its_folder(sandbox, folder):
    mount = "mount -i -t fuse -o fd=3,rootmode=40000,user_id=1000,group_id=1000 gone mounted 3<>/dev/fuse"
    sandbox.commands.run(f"mkdir mounted; :>other; {mount}", user="root", cwd=folder, timeout=240)
    assert [entry.name for entry in sandbox.files.list(folder, depth=2)] == ["mounted", "other"]
