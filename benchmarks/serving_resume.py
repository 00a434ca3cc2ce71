"""The rows of `benchmarks.serving` that use a far bucket."""

import contextlib
import os
import shutil
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyzstd

from benchmarks.report import Table, elapsed, seconds, size
from benchmarks.serving_guest import CHECKPOINTS, IMAGES, Stage, checkpoints, stage
from benchmarks.serving_replay import Replayer
from snapstore import Store
from snapstore.backends.opening import open_backend
from snapstore.serving import PageServer
from snapstore.serving.memory import MemoryServer
from tests.support.proxy import Proxy
from tests.support.s3 import S3Server

REPEATS = 3
_PART_BYTES = 8 << 20


@contextlib.contextmanager
def _far_bucket() -> Iterator[tuple[str, str, Proxy]]:
    """The guest's store in a bucket, a place for other objects, and the proxy that now leads to both."""
    with S3Server() as server, Proxy.far(server.endpoint) as proxy:
        os.environ.update(server.environment())
        url = server.fresh_url()
        source, target = open_backend(str(checkpoints())), open_backend(url)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda it: target.put(it.name, [source.get(it.name, 0, it.size)]), source.list("")))
        plain = server.fresh_url()
        for image in IMAGES:
            open_backend(plain).put(image, [(stage("shallow").folder / f"{image}.zst").read_bytes()])
        with Store(url) as store:
            store.save("other", {"empty": _empty_file()})
        os.environ.update(server.environment(proxy.endpoint))
        os.sync()
        yield url, plain, proxy


def _empty_file() -> Path:
    path = Path(os.environ["XDG_STATE_HOME"]).with_name("empty")
    path.touch()
    return path


def _download(plain: str, folder: Path) -> float:
    """Both images at once, each in parallel parts that are decoded as they come, into sparse files."""
    backend = open_backend(plain)
    sizes = {found.name: found.size for found in backend.list("")}
    zeros = bytes(128 << 10)

    def fetch(image: str) -> None:
        decoder = pyzstd.ZstdDecompressor()
        with ThreadPoolExecutor(2) as pool, open(folder / image, "wb", buffering=0) as file:
            for part in pool.map(
                lambda at: backend.get(image, at, _PART_BYTES), range(0, sizes[image], _PART_BYTES)
            ):
                while not decoder.eof and (part or not decoder.needs_input):
                    block, part = decoder.decompress(part, len(zeros)), b""
                    file.seek(len(block), os.SEEK_CUR) if block == zeros else file.write(block)
            file.truncate()

    with ThreadPoolExecutor(2) as pool:
        taken_s = elapsed(lambda: list(pool.map(fetch, IMAGES)))
    for image in IMAGES:
        (folder / image).unlink()
    return taken_s


def _resume(
    url: str,
    guest: Stage,
    run: str,
    folder: Path,
    *,
    userfaultfd: bool = False,
    record: bool = False,
    prefetch: bool = True,
) -> float:
    """Seconds from a node that holds nothing of the snapshot until the trace is served."""
    replayer = Replayer(folder, guest.folder / "mem", guest.folder / "disk", guest.folder / run)
    node = Path(tempfile.mkdtemp(dir=folder))
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, node)
        server = stack.enter_context(PageServer(url, node / "server", cache=node / "cache"))
        store = stack.enter_context(Store(url, cache=node / "cache"))
        # Like the peer's, these clients are made before the clock starts.
        server.attach("other", prefetch=False, record_s=0).close()
        store.resolve("other")
        started = time.perf_counter()
        with ThreadPoolExecutor(1) as pool:
            opening = pool.submit(store.open, guest.rev) if userfaultfd else None
            view = server.attach(
                guest.rev, writable=["disk"], prefetch=prefetch, record_s=600 if record else 0
            )
        words: tuple[object, ...] = ("file", view.path("mem"))
        if opening:
            snapshot = stack.enter_context(opening.result())
            handler = stack.enter_context(MemoryServer(snapshot, node / "socket", record_s=0))
            threading.Thread(target=handler.serve_forever, daemon=True).start()
            words = ("uffd", node / "socket", view.sizes["mem"])
        view.path("state").read_bytes()
        with replayer.holding(*words, disk=view.path("disk")):
            taken_s = time.perf_counter() - started
        view.wait_prefetched()
        view.close()
    return taken_s


def cold_resumes(table: Table, folder: Path) -> None:
    shallow, deep = stage("shallow"), stage("deep")
    with _far_bucket() as (url, plain, proxy):

        def measure(guest: Stage, **options: bool) -> float:
            return statistics.median(
                _resume(url, guest, "measured", folder, **options) for _ in range(REPEATS)
            )

        peer = statistics.median(_download(plain, folder) for _ in range(REPEATS))
        unhinted = _resume(url, shallow, "measured", folder, prefetch=False)
        proxy.take()
        mount = measure(shallow)
        traffic = proxy.take()
        userfaultfd = measure(shallow, userfaultfd=True)
        first_deep = measure(deep)
        _resume(url, deep, "recorded", folder, record=True)
        later = measure(deep)
    for name, ours in (("mount", mount), ("userfaultfd", userfaultfd)):
        text = f"Cold node, far bucket: trace served, memory by {name}; peer: `zstd -3` images"
        table.add(text, seconds(ours), seconds(peer), peer / ours, "5 times as fast", peer >= 5 * ours)
    table.add("The same by mount, with no working set", seconds(unhinted), seconds(peer), peer / unhinted)
    text = f"The same resume after {CHECKPOINTS} checkpoints; peer: after 1"
    table.add(text, seconds(later), seconds(mount), later / mount, "within 1.5", later <= 1.5 * mount)
    text = "The same, with only the working set that it inherits from checkpoint 1"
    table.add(text, seconds(first_deep), seconds(mount), first_deep / mount)
    packed = sum((shallow.folder / f"{image}.zst").stat().st_size for image in IMAGES)
    table.note(
        f"A resume by mount fetched {size(traffic.received_bytes / REPEATS)} in {traffic.count // REPEATS} "
        f"requests; the `zstd -3` images are {size(packed)}."
    )


def round_trips(table: Table, folder: Path) -> None:
    with _far_bucket() as (url, _, proxy):
        for rev, depth in (("shallow", 1), ("deep", CHECKPOINTS)):
            with PageServer(url, folder / "server", cache=folder / rev) as server:
                proxy.take()
                with open(
                    server.attach(rev, prefetch=False, record_s=0).path("mem"), "rb", buffering=0
                ) as file:
                    # The kernel's first page: not a zero page, which would need no fetch.
                    if not any(os.pread(file.fileno(), 4096, 16 << 20)):
                        raise RuntimeError("the page read is a zero page")
                trips = proxy.take().round_trips
            text = f"Round trips before the first page, cold, pinning included, at depth {depth}"
            table.add(text, str(trips), target="at most 8", met=trips <= 8)
