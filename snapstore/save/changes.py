"""Noticing that a file changed while a save was reading it."""

import fcntl
import os
import signal
import stat
import time

_TICK_NS = 10_000_000
_COARSE_TICK_NS = 2_000_000_000


class Stamp:
    """A file's size and times, taken before any of it is read."""

    def __init__(self, path: str, fd: int) -> None:
        self._path = path
        self._fd = fd
        self._before = os.fstat(fd)

    def change(self) -> str | None:
        """Say how the file has changed since, if it has."""
        before, now = self._before, os.fstat(self._fd)
        if now.st_size != before.st_size:
            return "changed size"
        try:
            if not os.path.samestat(os.stat(self._path), before):
                return "was replaced"
            moved = False
        except OSError:
            moved = True  # What we hold open is still whole.
        # The change time also catches a writer that sets the old time again, but chmod or mv moves it too.
        explained = moved or _attributes(now) != _attributes(before)
        if now.st_mtime_ns != before.st_mtime_ns or (now.st_ctime_ns != before.st_ctime_ns and not explained):
            return "changed"
        return None

    def shows_every_write(self) -> bool:
        """Whether `change` is enough. If not, only reading the file twice shows that it stood still.

        Times miss writes through a memory mapping, writes to a device from below, and writes in the same
        tick of the file system's clock as the last one.
        """
        changed_ns = self._before.st_ctime_ns
        tick_ns = _TICK_NS if changed_ns % 1_000_000_000 else _COARSE_TICK_NS
        is_settled = not 0 <= time.time_ns() - changed_ns < tick_ns
        return stat.S_ISREG(self._before.st_mode) and is_settled and _has_no_writer(self._fd)


def _attributes(status: os.stat_result) -> tuple[int, ...]:
    return status.st_mode, status.st_uid, status.st_gid, status.st_nlink


def _has_no_writer(fd: int) -> bool:
    """The kernel grants a read lease only on a file that nobody has open or mapped for writing."""
    try:
        # A writer that arrives during the lease raises a signal, and the default one would end us.
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError:
        return False
    return True
