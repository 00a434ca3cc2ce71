"""Templates from container images, on QEMU: the step cache, and the memory that an import takes."""

import gzip
import hashlib
import os
import re
import subprocess
import tarfile
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from benchmarks.report import Table, chosen_rows, seconds, size
from benchmarks.sandbox import QUIET
from lifecycle.cli.demo import folder_bytes
from lifecycle.images.debian import BASE_PACKAGES, debian_tarball
from lifecycle.images.interpreter import LENT_PACKAGES, lent_tarball, python_tarball
from lifecycle.images.kernel import debian_kernel
from tests.support.containers import Layout, Registry, busybox_layer
from tests.support.service import Service, seeded_store

DOCKERFILE = """\
FROM {image}
RUN useradd --create-home app
USER app
WORKDIR /home/app/project
RUN git init --quiet && python3 -c 'import json; print("a step ran")'
COPY data .
"""
LARGE_IMAGE_GIB = 4
_FILE_BYTES = 256 << 20


def _build(node: Service, name: str, *options: object) -> tuple[float, list[str]]:
    """Times the whole command, and returns the lines that it showed."""
    started = time.perf_counter()
    command = [*node.command, "template", "build", name, "--url", node.url, *map(str, options)]
    done = subprocess.run(command, env=node.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return time.perf_counter() - started, done.stderr.splitlines()


def cache(table: Table, folder: Path) -> None:
    layout = Layout(folder / "layout")
    source = layout.name(layout.image([debian_tarball(BASE_PACKAGES).read_bytes()]))
    store, options = seeded_store(folder / "store", templates=()), ("--dockerfile", folder / "app/Dockerfile")
    (folder / "app").mkdir()
    with Registry(folder / "registry") as registry:
        (folder / "app/Dockerfile").write_text(DOCKERFILE.format(image=registry.push(source, "debian:12")))
        flags = (*QUIET, "--registry", f"http://{registry.host}")
        with (
            Service(store, folder / "one", *flags, env=registry.logged_in) as one,
            Service(store, folder / "two", *flags, env=registry.logged_in) as two,
        ):
            (folder / "app/data").write_bytes(os.urandom(1 << 20))
            first_s, _ = _build(one, "first", *options)
            first_bytes = folder_bytes(folder / "store")
            again_s, lines = _build(two, "first", *options)
            ran = [line for line in lines if not line.endswith("(cached)")]
            before_bytes = folder_bytes(folder / "store")
            (folder / "app/data").write_bytes(os.urandom(1 << 20))
            other_s, _ = _build(one, "other", *options)
            added_bytes = folder_bytes(folder / "store") - before_bytes
    speed, share = first_s / again_s, added_bytes / first_bytes
    peer = f"{seconds(first_s)} (first build)"
    table.add(
        "An unchanged rebuild on another node", seconds(again_s), peer, speed, "at least 10", speed >= 10
    )
    table.add("Steps that it ran", str(len(ran)), target="none", met=not ran)
    table.add("A build whose last step copies another 1 MiB file", seconds(other_s), peer, first_s / other_s)
    peer = f"{size(first_bytes)} (first build)"
    table.add("Bytes that it added", size(added_bytes), peer, share, "under 0.05", share < 0.05)


def _noise_layer(layout: Layout, number: int) -> dict[str, object]:
    """1 GiB that neither compresses nor repeats, written without holding it in memory."""
    stream = Cipher(algorithms.AES(os.urandom(16)), modes.CTR(bytes(16))).encryptor()
    plain, path = hashlib.sha256(), layout.path / "partial"
    with gzip.open(path, "wb", compresslevel=0) as file:

        def write(data: bytes) -> None:
            plain.update(data)
            file.write(data)

        for part in range((1 << 30) // _FILE_BYTES):
            entry = tarfile.TarInfo(f"noise/{number}-{part}")
            entry.size = _FILE_BYTES
            write(entry.tobuf())
            for _ in range(_FILE_BYTES >> 20):
                write(stream.update(bytes(1 << 20)))
        write(bytes(1024))
    with path.open("rb") as packed:
        digest = f"sha256:{hashlib.file_digest(packed, 'sha256').hexdigest()}"
    layer = {
        "mediaType": "application/vnd.oci.image.layer.v1.tar+gzip",
        "digest": digest,
        "size": path.stat().st_size,
    }
    path.rename(layout.blob(layer))
    return {**layer, "diff_id": f"sha256:{plain.hexdigest()}"}


def _resident_bytes(pid: int) -> Counter[str]:
    """Of a process and all below it: the service's own, the tools that it runs, and not the guest."""
    found: Counter[str] = Counter()
    try:
        command = Path(f"/proc/{pid}/cmdline").read_text()
        resident = re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
        children = [
            word for task in Path(f"/proc/{pid}/task").glob("*/children") for word in task.read_text().split()
        ]
    except OSError:
        return found
    program = Path(command.partition("\0")[0]).name
    if resident and not program.startswith("qemu"):
        found["service" if program.startswith("python") and "unpack.py" not in command else "tools"] = (
            int(resident[1]) << 10
        )
    # A child that has not yet started its own program still shows its parent's memory.
    started = (child for child in children if _command_of(child) != command)
    return sum((_resident_bytes(int(child)) for child in started), found)


def _command_of(pid: str) -> str:
    try:
        return Path(f"/proc/{pid}/cmdline").read_text()
    except OSError:
        return ""


def memory(table: Table, folder: Path) -> None:
    layout = Layout(folder / "layout")
    source = layout.name(
        layout.image([busybox_layer(), *(_noise_layer(layout, n) for n in range(LARGE_IMAGE_GIB))])
    )
    peaks: Counter[str] = Counter()
    ended = threading.Event()
    with Service(seeded_store(folder / "store", templates=()), folder / "node", *QUIET) as node:

        def watch() -> None:
            nonlocal peaks
            while not ended.wait(0.1):
                peaks |= _resident_bytes(node.pid)

        time.sleep(2)
        idle_bytes = _resident_bytes(node.pid)["service"]
        (watcher := threading.Thread(target=watch)).start()
        try:
            _build(node, "large", "--image", source, "--memory", "256")
        finally:
            ended.set()
            watcher.join()
    grown_bytes = peaks["service"] - idle_bytes
    measure = f"Growth of the service's memory while it imports {LARGE_IMAGE_GIB} GiB"
    table.add(
        measure,
        size(grown_bytes),
        f"{size(idle_bytes)} (idle)",
        None,
        "under 100 MiB",
        grown_bytes < 100 << 20,
    )
    table.add("Peak memory of skopeo, umoci and mke2fs meanwhile", size(peaks["tools"]))


def main() -> None:
    rows, table = chosen_rows({"cache": cache, "memory": memory}, __doc__), Table("Templates from images")
    # A node makes these once in its life, so they are no part of a first build's time.
    debian_kernel(), python_tarball(), lent_tarball(list(LENT_PACKAGES))
    for row in rows:
        with tempfile.TemporaryDirectory() as folder:
            row(table, Path(folder))
    table.print()


if __name__ == "__main__":
    main()
