"""Guest kernels: Debian's or the user's own, as a bzImage and as the ELF file inside it."""

import hashlib
import lzma
import re
import struct
import tarfile
import zlib
from pathlib import Path
from typing import NamedTuple

from lifecycle.images.cache import cached
from lifecycle.images.debian import SUITE, bootstrap
from lifecycle.images.errors import ImageError
from lifecycle.images.programs import Progress, find_program, quiet, run_program

_MODULES = (
    "virtio_mmio",
    "virtio_blk",
    "virtio_net",
    "virtio_console",
    "vmw_vsock_virtio_transport",
    "overlay",
    "fuse",
)
_ELF = b"\x7fELF"
_PT_INTERP = 3


class Kernel(NamedTuple):
    image: Path
    modules: tuple[Path, ...]
    """In the order in which they must be loaded."""
    busybox: Path


def debian_kernel(progress: Progress = quiet) -> Kernel:
    def build(folder: Path) -> None:
        progress(f"Fetching the kernel of Debian {SUITE}")
        tarball = folder / "packages.tar"
        # Without root, mmdebstrap packs the result with the tar that it has extracted.
        packages = "linux-image-cloud-amd64,busybox-static,tar"
        bootstrap(["--variant=extract", f"--include={packages}"], tarball, quiet)
        with tarfile.open(tarball) as archive:
            _take_parts(archive, folder)
        tarball.unlink()

    folder = cached("kernel", [SUITE, _MODULES], build)
    return Kernel(folder / "vmlinuz", tuple(sorted(folder.glob("*.ko"))), folder / "busybox")


def own_kernel(image: Path) -> Kernel:
    """The user's kernel, which must have its virtio drivers and ext4 built in."""
    try:
        with image.open("rb") as file:
            head = file.read(0x250)
    except OSError as error:
        raise ImageError(f"cannot read the kernel {image}: {error.strerror}") from None
    if not head.startswith(_ELF) and not _is_bzimage(head):
        raise ImageError(f"{image} is neither a bzImage nor an ELF kernel")
    busybox = Path(find_program("busybox", "busybox-static"))
    if not _is_static(busybox):
        raise ImageError(f"{busybox} is linked dynamically: install the package busybox-static")
    return Kernel(image, (), busybox)


def elf_kernel(image: Path) -> Path:
    """The uncompressed kernel, which is all that Firecracker boots."""
    data = image.read_bytes()
    if data.startswith(_ELF):
        return image
    if not _is_bzimage(data):
        raise ImageError(f"{image} is neither a bzImage nor an ELF kernel")

    def build(folder: Path) -> None:
        offset, length = struct.unpack_from("<II", data, 0x248)
        start = (data[0x1F1] + 1) * 512 + offset
        _decompress(data[start : start + length], folder / "vmlinux")

    return cached("elf", hashlib.sha256(data).hexdigest(), build) / "vmlinux"


def _decompress(payload: bytes, output: Path) -> None:
    # Every kind but gzip is followed by four bytes that give the decoded length.
    if payload.startswith(b"\x1f\x8b"):
        output.write_bytes(zlib.decompress(payload, wbits=31))
    elif payload.startswith(b"\xfd7zXZ"):
        output.write_bytes(lzma.decompress(payload[:-4]))
    elif payload.startswith(b"\x28\xb5\x2f\xfd"):
        import pyzstd

        output.write_bytes(pyzstd.decompress(payload[:-4]))
    elif payload.startswith(b"\x02\x21\x4c\x18"):
        packed = output.with_suffix(".lz4")
        packed.write_bytes(payload[:-4])
        run_program("lz4", [find_program("lz4", "lz4"), "-dq", "--rm", str(packed), str(output)])
    else:
        raise ImageError("the kernel is compressed with none of gzip, xz, zstd and LZ4: pass its vmlinux")


def _is_bzimage(head: bytes) -> bool:
    return len(head) >= 0x250 and head[0x202:0x206] == b"HdrS"


def _is_static(program: Path) -> bool:
    data = program.read_bytes()
    (table,) = struct.unpack_from("<Q", data, 32)
    entry_bytes, count = struct.unpack_from("<HH", data, 54)
    return all(struct.unpack_from("<I", data, table + i * entry_bytes)[0] != _PT_INTERP for i in range(count))


def _take_parts(archive: tarfile.TarFile, folder: Path) -> None:
    members = {Path(member.name).name: member for member in archive if member.isfile()}

    def read(member: tarfile.TarInfo | None, what: str) -> bytes:
        file = archive.extractfile(member) if member else None
        if file is None:
            raise ImageError(f"Debian's kernel packages hold no {what}")
        return file.read()

    def ending(pattern: str) -> bytes:
        return read(next((m for m in archive if m.isfile() and re.search(pattern, m.name)), None), pattern)

    (folder / "vmlinuz").write_bytes(ending(r"/boot/vmlinuz-"))
    (folder / "busybox").write_bytes(ending(r"/bin/busybox$"))
    taken: list[str] = []

    def take(name: str) -> None:
        if name in taken:
            return
        module = read(members.get(f"{name}.ko"), f"module {name}")
        needs = re.search(rb"\0depends=([^\0]*)\0", module)
        for other in filter(None, needs[1].decode().split(",") if needs else ()):
            take(other)
        (folder / f"{len(taken):02}-{name}.ko").write_bytes(module)
        taken.append(name)

    for name in _MODULES:
        take(name)
