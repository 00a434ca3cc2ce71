"""Guest kernels: Debian's or the user's own, as a bzImage and as the ELF file inside it."""

import hashlib
import lzma
import re
import struct
import tarfile
import zlib
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import pyzstd

from lifecycle.images import modules
from lifecycle.images.cache import cached
from lifecycle.images.debian import SUITE, bootstrap
from lifecycle.images.errors import ImageError
from lifecycle.images.programs import Progress, find_program, quiet, run_program

_ELF = b"\x7fELF"
_PT_INTERP = 3
_MAX_BYTES = 1 << 30
# Runs the depmod that came with the kernel, on its own libraries, so that the host needs none.
_INDEX_MODULES = (
    '--extract-hook=cd "$1" && rm -rf lib/modules/*/kernel/{hardware} && libraries=lib/x86_64-linux-gnu'
    " && env -u LD_PRELOAD $libraries/ld-linux-x86-64.so.2 --library-path $libraries:usr/$libraries"
    ' --argv0 depmod bin/kmod -b . "$(ls lib/modules)"'
)
_HARDWARE = (
    "arch/x86/kvm",
    "drivers/infiniband",
    "drivers/net/ethernet",
    "drivers/nvme",
    "drivers/scsi",
    "drivers/target",
)
"""Large drivers for devices that no guest has."""


class Kernel(NamedTuple):
    image: Path
    modules: tuple[Path, ...]
    """In the order in which they must be loaded."""
    busybox: Path
    module_tree: Path | None = None
    """A tarball of /lib/modules, from which the guest loads other modules when it needs them."""


def debian_kernel(progress: Progress = quiet) -> Kernel:
    hook = _INDEX_MODULES.format(hardware=" lib/modules/*/kernel/".join(_HARDWARE))

    def build(folder: Path) -> None:
        progress(f"Fetching the kernel of Debian {SUITE}")
        tarball = folder / "packages.tar"
        # Without root, mmdebstrap packs the result with the tar that it has extracted.
        packages = "linux-image-cloud-amd64,busybox-static,tar"
        bootstrap(["--variant=extract", f"--include={packages}", hook], tarball, quiet)
        with tarfile.open(tarball) as archive:
            _take_parts(archive, folder)
        tarball.unlink()

    folder = cached("kernel", [SUITE, modules.WANTED, hook], build)
    early = tuple(sorted(folder.glob("*.ko")))
    return Kernel(folder / "vmlinuz", early, folder / "busybox", folder / "modules.tar")


def own_kernel(image: Path, tarball: Path | None, folder: Path) -> Kernel:
    """The user's kernel. Its modules, if the tarball or this host has any, are put in `folder`."""
    try:
        if image.stat().st_size > _MAX_BYTES:
            raise ImageError(f"the kernel {image} is larger than {_MAX_BYTES >> 20} MiB")
        data = image.read_bytes()
    except OSError as error:
        raise ImageError(f"cannot read the kernel {image}: {error.strerror}") from None
    if not data.startswith(_ELF) and not _is_bzimage(data):
        raise ImageError(f"{image} is neither a bzImage nor an ELF kernel")
    busybox = Path(find_program("busybox", "busybox-static"))
    if not _is_static(busybox):
        raise ImageError(f"{busybox} is linked dynamically: install the package busybox-static")
    if release := _release(data):
        try:
            with tarfile.open(tarball) if tarball else nullcontext() as archive:
                carried = modules.in_tarball(archive, release) if archive else None
                modules.write_modules(carried or modules.on_host(release), folder)
        except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise ImageError(f"{tarball} is not a usable root file system tarball: {error}") from None
    return Kernel(image, tuple(sorted(folder.glob("*.ko"))), busybox)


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
        try:
            _decompress(data[start : start + length], folder / "vmlinux")
        except (zlib.error, lzma.LZMAError, pyzstd.ZstdError) as error:
            raise ImageError(f"cannot decompress the kernel: {error}") from None

    return cached("elf", hashlib.sha256(data).hexdigest(), build) / "vmlinux"


def _decompress(payload: bytes, output: Path) -> None:
    # Every kind but gzip is followed by four bytes that give the decoded length.
    if payload.startswith(b"\x1f\x8b"):
        output.write_bytes(zlib.decompress(payload, wbits=31))
    elif payload.startswith(b"\xfd7zXZ"):
        output.write_bytes(lzma.decompress(payload[:-4]))
    elif payload.startswith(b"\x28\xb5\x2f\xfd"):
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


def _release(kernel: bytes) -> str | None:
    """What `uname -r` will say, which names the folder of its modules."""
    if kernel.startswith(_ELF):
        found = re.search(rb"Linux version (\d[\w.+~-]{0,63}) ", kernel)
    else:
        start = struct.unpack_from("<H", kernel, 0x20E)[0] + 0x200
        found = re.match(rb"(\d[\w.+~-]{0,63}) ", kernel[start : start + 65])
    return found[1].decode() if found else None


def _take_parts(archive: tarfile.TarFile, folder: Path) -> None:
    def read(pattern: str) -> bytes:
        for member in archive:
            if member.isfile() and re.search(pattern, member.name) and (file := archive.extractfile(member)):
                return file.read()
        raise ImageError(f"Debian's kernel packages hold nothing like {pattern}")

    kernel = read(r"/boot/vmlinuz-")
    (folder / "vmlinuz").write_bytes(kernel)
    (folder / "busybox").write_bytes(read(r"/bin/busybox$"))
    modules.write_modules(modules.in_tarball(archive, _release(kernel) or ""), folder)
    with tarfile.open(folder / "modules.tar", "w") as tree:
        for member in archive:
            if member.isfile() and member.name.startswith("./lib/modules/"):
                tree.addfile(member, archive.extractfile(member))
