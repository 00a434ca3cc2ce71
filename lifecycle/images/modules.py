"""Picks the kernel modules that a guest loads before it has a root disk."""

import gzip
import io
import lzma
import re
import tarfile
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import IO, Any

import pyzstd

from lifecycle.images.errors import ImageError

WANTED = (
    "virtio_mmio",
    "virtio_blk",
    "virtio_net",
    "virtio_console",
    "vmw_vsock_virtio_transport",
    "crc32c_generic",
    "ext4",
    "overlay",
    "fuse",
)
"""One that is not found is taken to be built in."""
_MAX_BYTES = 64 << 20
_MAX_MODULES = 64
_FILE = re.compile(r"(?:^|/)lib/modules/([^/]+)/(?:.*/)?([\w-]+)\.ko(\.gz|\.xz|\.zst)?$")

Modules = Mapping[str, tuple[str | None, Callable[[], IO[bytes] | None]]]
"""By name: the suffix that tells its compression, and a way to open it."""


def in_tarball(archive: tarfile.TarFile, release: str) -> Modules:
    files = {member.name: partial(archive.extractfile, member) for member in archive if member.isfile()}
    return _index(files, release)


def on_host(release: str) -> Modules:
    paths = Path("/lib/modules", release).rglob("*.ko*")
    return _index({str(path): partial(io.FileIO, path) for path in paths}, release)


def write_modules(modules: Modules, folder: Path) -> None:
    """Writes the wanted modules and all that they need, under names that sort in the order of loading."""
    seen: set[str] = set()
    order: list[str] = []

    def take(name: str) -> None:
        if name in seen or name not in modules:
            return
        seen.add(name)
        if len(seen) > _MAX_MODULES:
            raise ImageError(f"the kernel needs more than {_MAX_MODULES} modules to reach its disk")
        data = _read(name, *modules[name])
        needs = re.search(rb"\0depends=([\w,-]*)\0", data)
        for other in needs[1].decode().replace("-", "_").split(",") if needs else ():
            take(other)
        (folder / f"{len(order):02}-{name}.ko").write_bytes(data)
        order.append(name)

    for name in WANTED:
        take(name)


def _index(files: Mapping[str, Callable[[], IO[bytes] | None]], release: str) -> Modules:
    found = ((_FILE.search(path), opener) for path, opener in files.items())
    return {m[2].replace("-", "_"): (m[3], opener) for m, opener in found if m and m[1] == release}


def _read(name: str, suffix: str | None, opener: Callable[[], IO[bytes] | None]) -> bytes:
    decoders: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".xz": lzma.open, ".zst": pyzstd.open}
    try:
        with opener() or io.BytesIO() as file:
            data: bytes = (decoders[suffix](file) if suffix else file).read(_MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error, lzma.LZMAError, pyzstd.ZstdError) as error:
        raise ImageError(f"cannot read the kernel module {name}: {error}") from None
    if len(data) > _MAX_BYTES:
        raise ImageError(f"the kernel module {name} is larger than {_MAX_BYTES >> 20} MiB")
    return data
