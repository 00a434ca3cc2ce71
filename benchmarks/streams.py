"""How much the service's memory grows during a 256 MiB upload, download or command output.

    python -m benchmarks.streams [--mib 256]

Each transfer goes through the published SDK to a real guest. Growth is the service's peak resident size
in a row (VmHWM) minus the smallest size that it had before this row or any earlier one.
Automatic checkpoints are off, so that they fall in no row by chance; the last row takes one on purpose.
"""

import argparse
import hashlib
import io
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from e2b import Sandbox

from lifecycle.client import Checkpoint
from tests.support.service import Service, seeded_store

TARGET_MIB = 64
STALL_S = 5
FILE = "/home/user/large"


def _resident_mib(pid: int, field: str) -> float:
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(status[field].split()[0]) / 1024


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise SystemExit(f"{what} came out wrong")


def _transfers(node: Service, sandbox: Sandbox, content: bytes) -> dict[str, Callable[[], None]]:
    def upload(**options: bool) -> None:
        sandbox.files.write(FILE, io.BytesIO(content), **options)
        _require(sandbox.files.get_info(FILE).size == len(content), "the upload")

    def download(stall_s: float) -> None:
        digest = hashlib.sha256()
        pieces = sandbox.files.read(FILE, format="stream")
        time.sleep(stall_s)
        for piece in pieces:
            digest.update(piece)
        _require(digest.digest() == hashlib.sha256(content).digest(), "the download")

    def output(stall_s: float) -> None:
        command = f"head -c {len(content)} /dev/zero"
        handle = sandbox.commands.run(command, background=True, timeout=0, retain_output=False)
        time.sleep(stall_s)
        _require(sum(len(text or "") for text, _, _ in handle) == len(content), "the output")

    def upload_across_checkpoint() -> None:
        def pieces() -> Iterator[bytes]:
            for start in range(0, len(content), 1 << 20):
                if start >> 20 == len(content) * 3 // 4 >> 20:
                    checkpoints.append(pool.submit(node.client.checkpoint, sandbox.sandbox_id))
                yield content[start : start + (1 << 20)]

        checkpoints: list[Future[Checkpoint]] = []
        with ThreadPoolExecutor() as pool:
            sandbox.files.write(FILE, pieces())
        _require(checkpoints[0].result().durable, "the checkpoint")

    return {
        "upload, octet stream": lambda: upload(use_octet_stream=True),
        "upload, multipart": lambda: upload(use_octet_stream=False),
        "download": lambda: download(0),
        f"download, reader stalls {STALL_S} s": lambda: download(STALL_S),
        "command output": lambda: output(0),
        f"command output, reader stalls {STALL_S} s": lambda: output(STALL_S),
        "upload, with a checkpoint": upload_across_checkpoint,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mib", type=int, default=256)
    size_mib = parser.parse_args().mib
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    with (
        tempfile.TemporaryDirectory() as folder,
        Service(
            seeded_store(Path(folder, "store")), Path(folder, "node"), "--checkpoint-interval", "0"
        ) as node,
        node.create() as sandbox,
    ):
        sandbox.commands.run("true")
        before_mib = _resident_mib(node.pid, "VmRSS")
        print(f"{size_mib} MiB each; the service starts at {before_mib:.0f} MiB")
        print(f"{'measure':<36}{'growth':>12}{'target':>12}{'seconds':>10}")
        for name, transfer in _transfers(node, sandbox, os.urandom(size_mib << 20)).items():
            before_mib = min(before_mib, _resident_mib(node.pid, "VmRSS"))
            Path(f"/proc/{node.pid}/clear_refs").write_text("5")
            started = time.monotonic()
            transfer()
            seconds = time.monotonic() - started
            growth = f"{_resident_mib(node.pid, 'VmHWM') - before_mib:.1f} MiB"
            print(f"{name:<36}{growth:>12}{f'< {TARGET_MIB} MiB':>12}{seconds:>10.1f}", flush=True)


if __name__ == "__main__":
    main()
