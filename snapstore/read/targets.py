"""Where restored images go."""

import os
import select
import stat
from contextlib import suppress
from typing import TYPE_CHECKING

from snapstore.backends.directory import describe, sync_folder
from snapstore.errors import InvalidInput
from snapstore.limits import MIB
from snapstore.results import Progress

if TYPE_CHECKING:
    from snapstore.read.image import Image

_ACL = "system.posix_acl_access"
_STREAM_BYTES = 16 * MIB


class Output:
    """A file with no name until it is complete, so that not even a kill leaves a part of it."""

    def __init__(self, path: str, size: int) -> None:
        self.path = os.path.realpath(path)
        self._folder = os.path.dirname(self.path)
        self._aside = f"{self._folder}/.snapstore-{os.urandom(8).hex()}"
        self._named = False
        old = None
        with suppress(FileNotFoundError):
            if not stat.S_ISREG((old := os.stat(self.path)).st_mode):
                raise InvalidInput(f"cannot restore to {path}: it exists and is not a regular file")
        try:
            if not os.path.isdir("/proc/self/fd"):
                raise OSError("a nameless file is named through /proc")
            self.fd = os.open(self._folder, os.O_TMPFILE | os.O_WRONLY, 0o666)
        except OSError:
            self.fd = os.open(self._aside, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            self._named = True
        try:
            os.ftruncate(self.fd, size)
            if old is not None:
                self._take_rights(old)
        except (OSError, InvalidInput):
            self.close()
            raise

    def _take_rights(self, old: os.stat_result) -> None:
        """Whoever could use the file that is replaced can use the new one."""
        for owner in (-1, old.st_uid):  # Anyone may keep a group of theirs. Only root may keep the owner.
            with suppress(OSError):
                os.fchown(self.fd, owner, old.st_gid)
        new = os.fstat(self.fd)
        shared = old.st_mode | (old.st_mode >> 3 if new.st_gid == old.st_gid else 0)
        if new.st_uid != old.st_uid and not shared & stat.S_IROTH:
            raise InvalidInput(
                f"cannot restore to {self.path}: its owner is another account, which would lose it"
            )
        os.fchmod(self.fd, stat.S_IMODE(old.st_mode))
        with suppress(OSError):
            os.setxattr(self.fd, _ACL, os.getxattr(self.path, _ACL))

    def prepare(self) -> None:
        os.fsync(self.fd)
        if not self._named:
            # Only with a folder descriptor does Python call linkat, which can follow the link.
            os.link(f"/proc/self/fd/{self.fd}", self._aside, src_dir_fd=self.fd, follow_symlinks=True)
            self._named = True

    def publish(self) -> None:
        os.rename(self._aside, self.path)
        self._named = False
        sync_folder(self._folder)

    def close(self) -> None:
        os.close(self.fd)
        if self._named:
            with suppress(OSError):
                os.unlink(self._aside)


def stream(image: "Image", fd: int, progress: Progress | None) -> None:
    """Write all of an image in order, zeros too, as a pipe needs."""
    buffer = memoryview(bytearray(min(image.size, _STREAM_BYTES)))
    for offset in range(0, image.size, _STREAM_BYTES):
        left = buffer[: image.readinto(offset, buffer)]
        while left:
            try:
                left = left[os.write(fd, left) :]
            except BlockingIOError:
                select.select([], [fd], [])  # Whoever made the pipe may have left it non-blocking.
            except BrokenPipeError:
                raise
            except OSError as error:
                raise describe(error, f"write image {image.name!r} to standard output") from error
        if progress:
            progress(min(offset + _STREAM_BYTES, image.size), image.size)
