"""Making files and folders in another account's store, cache or spool without locking that account out.

Whatever root makes goes to the owner of the folder that it is made in.
"""

import os
from contextlib import suppress


def create(path: str, flags: int, mode: int) -> int:
    """Open a file, making it if it is absent. Return its descriptor."""
    while True:
        if not flags & os.O_EXCL:
            with suppress(FileNotFoundError):
                return os.open(path, flags | os.O_NOFOLLOW)
        try:
            fd = os.open(path, flags | os.O_CREAT | os.O_EXCL, mode)
        except FileExistsError:
            if flags & os.O_EXCL:
                raise
        else:
            _hand_over(fd, path)
            return fd


def make_folders(path: str, mode: int = 0o777) -> None:
    """As `os.makedirs` with `exist_ok`."""
    if not os.path.isdir(path):
        make_folders(os.path.dirname(path))
        make_one_folder(path, mode)


def make_one_folder(path: str, mode: int = 0o777) -> None:
    with suppress(FileExistsError):
        os.mkdir(path, mode)
        if not os.geteuid():
            fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            _hand_over(fd, path)
            os.close(fd)


def _hand_over(fd: int, path: str) -> None:
    if os.geteuid():
        return
    # Some file systems have no owners, and root in a user namespace cannot name them all.
    with suppress(OSError):
        folder = os.stat(os.path.dirname(path))
        if folder.st_uid:
            os.fchown(fd, folder.st_uid, folder.st_gid)
