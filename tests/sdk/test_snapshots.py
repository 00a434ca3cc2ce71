"""What the agent and its streams do across checkpoints, pauses, forks and rollbacks."""

import threading
import time

import pytest
from e2b import SandboxException

from tests.support.service import eventually

pytestmark = [pytest.mark.guest, pytest.mark.slow]

_COUNT_UNTIL_TOLD = (
    "n=0; until [ -e /dev/shm/enough ]; do seq $n $((n + 19999)); n=$((n + 20000)); done; echo $n >&2"
)


def test_streaming_output_loses_and_repeats_no_byte_across_checkpoints(node, sandbox):
    counter = sandbox.commands.run(_COUNT_UNTIL_TOLD, background=True, timeout=0)
    pieces, results = [], []
    reader = threading.Thread(target=lambda: results.append(counter.wait(on_stdout=pieces.append)))
    reader.start()
    for _ in range(3):
        eventually(lambda seen=len(pieces): len(pieces) > seen)  # noqa: B008 - the count before
        node.client.checkpoint(sandbox.sandbox_id)
    sandbox.files.write("/dev/shm/enough", "")
    reader.join()
    (result,) = results
    assert result.stdout == "".join(f"{n}\n" for n in range(int(result.stderr)))


def test_an_upload_carries_on_across_a_checkpoint(node, sandbox):
    def pieces():
        yield b"a" * 500_000
        eventually(lambda: sandbox.files.exists("incoming"))  # The folder is made as the upload begins.
        node.client.checkpoint(sandbox.sandbox_id)
        yield b"b" * 500_000

    sandbox.files.write("incoming/upload", pieces())
    assert sandbox.files.read("incoming/upload") == "a" * 500_000 + "b" * 500_000


def test_a_resume_sets_the_clock_and_keeps_commands_and_watchers(sandbox, folder):
    cat = sandbox.commands.run("cat", background=True, stdin=True, timeout=0)
    watch = sandbox.files.watch_dir(folder)
    sandbox.commands.run("date -s 2001-01-01", user="root")
    sandbox.pause()
    with pytest.raises(SandboxException):
        cat.wait()
    before = time.time()
    sandbox.connect()
    assert before - 1 <= float(sandbox.commands.run("date +%s.%N").stdout) <= time.time() + 1
    cat = sandbox.commands.connect(cat.pid)
    cat.send_stdin("still here")
    cat.close_stdin()
    assert cat.wait().stdout == "still here"
    sandbox.files.make_dir(f"{folder}/new")
    assert eventually(watch.get_new_events)[0].name == "new"


def test_a_rollback_into_the_middle_of_a_flood_starts_clean(node, sandbox):
    flood = sandbox.commands.run("yes", background=True, timeout=0)
    next(iter(flood))
    node.client.checkpoint(sandbox.sandbox_id, "flooding")
    flood.disconnect()
    assert sandbox.commands.kill(flood.pid)
    node.client.rollback(sandbox.sandbox_id, "flooding")
    assert sandbox.commands.run("echo clean").stdout == "clean\n"
    assert sandbox.commands.kill(flood.pid)


def test_forks_draw_different_random_numbers_from_the_start(node, sandbox):
    """Reading this file starts no process, whose timing could tell the children apart by luck."""
    draw = "/proc/sys/kernel/random/uuid"
    sandbox.files.read(draw)
    one, other = (node.connect(child.id) for child in node.client.fork(sandbox.sandbox_id, 2))
    with one, other:
        assert one.files.read(draw) != other.files.read(draw)


def test_the_gateways_certificate_is_trusted_once(sandbox):
    certificate = sandbox.files.read("/usr/local/share/ca-certificates/snapbox.crt")
    assert certificate.startswith("-----BEGIN CERTIFICATE-----")
    assert sandbox.commands.run('cat "$REQUESTS_CA_BUNDLE"').stdout.count(certificate) == 1
