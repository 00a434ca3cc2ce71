"""A guest that wrecks itself harms no other, and its agent keeps answering."""

import pytest
from e2b import CommandExitException, NotEnoughSpaceException

from tests.support.service import eventually

pytestmark = [pytest.mark.guest, pytest.mark.slow]


@pytest.fixture
def victim(node):
    with node.create() as created:
        yield created


def test_a_fork_bomb_leaves_the_agent_and_the_neighbour_working(victim, sandbox):
    bomb = victim.commands.run(
        "b() { b | b & }; b; read -r", background=True, stdin=True, timeout=0, shell=["bash", "-c"]
    )
    for _, complaint, _ in bomb:
        if complaint and "fork" in complaint:
            break
    bomb.disconnect()
    assert sandbox.commands.run("echo fine", timeout=240).stdout == "fine\n"
    victim.files.write("note", "written under the bomb")
    assert victim.commands.run("echo root", user="root", timeout=240).stdout == "root\n"
    assert victim.commands.kill(bomb.pid)
    eventually(lambda: int(victim.files.read("/proc/loadavg").split()[3].partition("/")[2]) < 200, 240)
    assert victim.commands.run("cat note", timeout=240).stdout == "written under the bomb"


def test_a_full_disk_is_named_and_survives_a_pause(victim, sandbox):
    fill = "for size in 1G 64M 4M 256K 4K; do while fallocate -l $size /fill.$((n += 1)); do :; done; done"
    victim.commands.run(fill, user="root", timeout=240)
    with pytest.raises(NotEnoughSpaceException, match="No space left"):
        victim.files.write("big", bytes(32 << 20))
    assert sandbox.files.write("big", bytes(1 << 20)).name == "big"
    victim.pause()
    victim.connect()
    victim.commands.run("rm /fill.*", user="root", timeout=240)
    assert victim.files.write("big", bytes(1 << 20)).name == "big"


def test_the_agent_outlives_root_killing_and_deleting_all_it_can(victim):
    victim.commands.run("kill -9 -1; kill -9 1; kill -TERM 1; kill -INT 1; true", user="root")
    with pytest.raises(CommandExitException):
        victim.commands.run("kill -9 0")
    victim.commands.run(
        "rm -rf /run/snapbox /usr/lib/python3* /dev/urandom /etc/ssl", user="root", timeout=240
    )
    victim.pause()
    victim.connect()
    assert victim.commands.run("echo alive").stdout == "alive\n"
