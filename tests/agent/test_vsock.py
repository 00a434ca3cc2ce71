"""Streams on real Firecracker, which resets vsock whenever it takes a snapshot."""

import pytest

from lifecycle.images.initrd import write_agent_initrd
from tests.agent.vsock_story import BYTES_BETWEEN, SNAPSHOTS, echo_across_snapshots
from tests.support import kvm
from tests.support.guest import guest_parts

pytestmark = [pytest.mark.firecracker, pytest.mark.slow, pytest.mark.long]


def test_streams_lose_and_repeat_no_byte_in_either_direction_across_snapshots(tmp_path):
    parts = guest_parts()
    write_agent_initrd(tmp_path / "initrd", parts.kernel)
    images = parts.kernel.image, tmp_path / "initrd", parts.disk
    sent, echoed = kvm.run(echo_across_snapshots, kvm.firecracker(), *images, timeout_s=550)
    assert len(sent) > (SNAPSHOTS + 1) * BYTES_BETWEEN
    assert echoed == sent
