"""Where restored images go."""

import os
import stat
from contextlib import suppress

from snapstore.backends.directory import sync_folder
from snapstore.errors import InvalidInput


class Output:
    """A file with no name until it is complete, so that not even a kill leaves a part of it."""

    def __init__(self, path: str, size: int) -> None:
        self.path = os.path.realpath(path)
        self._folder = os.path.dirname(self.path)
        self._aside = f"{self._folder}/.snapstore-{os.urandom(8).hex()}"
        self._named = False
        mode = None
        with suppress(FileNotFoundError):
            if not stat.S_ISREG(mode := os.stat(self.path).st_mode):
                raise InvalidInput(f"cannot restore to {path}: it exists and is not a regular file")
        try:
            if not os.path.isdir("/proc/self/fd"):
                raise OSError("a nameless file is named through /proc")
            self.fd = os.open(self._folder, os.O_TMPFILE | os.O_WRONLY, 0o666)
        except OSError:
            self.fd = os.open(self._aside, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            self._named = True
        try:
            if mode is not None:
                os.fchmod(self.fd, stat.S_IMODE(mode))
            os.ftruncate(self.fd, size)
        except OSError:
            self.close()
            raise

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
