"""Cold resumes from a real bucket: round trips, the fill behind faults, and leaving while it is down."""

import os
import subprocess
import time

import pytest

from snapstore.serving import PageServer
from tests.serving.commands import eventually
from tests.serving.images import MIB, PAGE, noise, save, save_diff, wrong_pages

pytestmark = [pytest.mark.slow, pytest.mark.s3, pytest.mark.usefixtures("fuse")]

DATA = noise(36 * MIB)


def read_pages(path, numbers):
    with open(path, "rb", buffering=0) as file:
        return [os.pread(file.fileno(), PAGE, number * PAGE) for number in numbers]


def fetched_bytes(requests):
    return sum(request.received for request in requests if "/data/" in request.path)


def test_the_first_page_takes_four_round_trips_at_any_depth(bucket, s3_proxy, tmp_path):
    save(bucket, "vm", {"mem": DATA[: 2 * MIB]})
    for depth in (0, 11):
        for step in range(depth):
            save_diff(bucket, "vm", 2 * MIB, {100 + step: noise(PAGE, 1 + step)})
        with PageServer(bucket.location, tmp_path / "server", cache=tmp_path / f"cache{depth}") as server:
            # So slow that requests made together overlap even on a busy machine.
            s3_proxy.shape(delay_s=0.4)
            s3_proxy.take()
            view = server.attach("vm", prefetch=False, record_s=0)
            assert read_pages(view.path("mem"), [7]) == [DATA[7 * PAGE :][:PAGE]]
            assert s3_proxy.take().round_trips == 4
            s3_proxy.shape(delay_s=0)


def test_the_rest_follows_the_faults_and_is_fetched_once(bucket, s3_proxy, tmp_path):
    save(bucket, "vm", {"mem": DATA})
    with PageServer(bucket.location, tmp_path / "server") as server, server.attach("vm", record_s=0) as view:
        s3_proxy.take()
        read_pages(view.path("mem"), [5, 3000])
        cache = tmp_path / "snapstore_cache"
        eventually(lambda: sum(file.stat().st_blocks for file in cache.glob("*/data-*")) * 512 > len(DATA))
        assert wrong_pages(view.path("mem").read_bytes(), DATA) == []
        requests = s3_proxy.take().requests
    assert 0.9 * len(DATA) < fetched_bytes(requests) < 1.2 * len(DATA)
    assert len(requests) < 50


@pytest.mark.parametrize(
    ("options", "touched", "cache_size", "most_bytes"),
    [
        ({}, [5], "1G", MIB),
        ({"fill": False}, [5, 3000, 6000], "1G", 2 * MIB),
        ({}, [5, 1000], MIB, 24 * MIB),
    ],
    ids=["one block", "no fill", "a tiny cache"],
)
def test_the_fill_holds_back(bucket, s3_proxy, tmp_path, options, touched, cache_size, most_bytes):
    save(bucket, "vm", {"mem": DATA})
    with PageServer(bucket.location, tmp_path / "server", cache_size=cache_size) as server:
        s3_proxy.take()
        view = server.attach("vm", record_s=0, **options)
        assert read_pages(view.path("mem"), touched) == [DATA[n * PAGE :][:PAGE] for n in touched]
        view.wait_prefetched()
        time.sleep(0.5)  # Time for a fill that should not start.
    assert fetched_bytes(s3_proxy.take().requests) < most_bytes


def test_a_snapshot_never_resumed_prefetches_what_was_written_last(bucket, s3_proxy, tmp_path):
    written = {number: noise(PAGE, number) for number in range(1, 4000, 40)}
    save(bucket, "vm", {"mem": DATA})
    save_diff(bucket, "vm", len(DATA), written)
    with PageServer(bucket.location, tmp_path / "server", deadline_s=2) as server:
        view = server.attach("vm", record_s=0)
        cache = tmp_path / "snapstore_cache"
        eventually(lambda: sum(file.stat().st_blocks for file in cache.glob("*/data-*")) * 512 > 100 * PAGE)
        s3_proxy.inject("403", method="GET", times=None)
        assert read_pages(view.path("mem"), written) == list(written.values())
        s3_proxy.heal()


def test_a_mount_ends_soon_and_says_why_while_the_bucket_is_down(bucket, s3_proxy, commands, tmp_path):
    save(bucket, "vm", {"mem": DATA[:MIB]})
    mount = commands.start(
        bucket.location,
        "mount",
        "vm",
        tmp_path / "at",
        "--no-fill",
        "--deadline",
        3600,
        SNAPSTORE_S3_PATIENCE="3600",
    )
    s3_proxy.take()
    s3_proxy.inject("503", times=None)
    with subprocess.Popen(["cat", tmp_path / "at/mem"], stdout=subprocess.DEVNULL) as reader:
        eventually(lambda: s3_proxy.take().count)
        assert mount.stop() == 0
        assert reader.wait() == 1
    assert "it waited for the store until the unmount" in mount.errors
    assert f"waiting for {bucket.location}" in mount.errors and "the pin will lapse" in mount.errors
    s3_proxy.heal()
