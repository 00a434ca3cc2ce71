"""Writing a file whole or not at all.

The content gathers in a draft that has no name, so an upload that is cut short leaves nothing behind.
Nothing awaits between the last byte and the moment that the draft takes the file's place, so uploads to
one path cannot mix.
"""

from __future__ import annotations

import contextlib
import errno
import os
import pwd
import stat
import struct

from . import files, libc, users
from .frames import Message
from .session import Refusal, Stream

DRAFT_PREFIX = ".snapbox-upload-"
"""A draft has such a name for an instant, since only a named file can replace another."""

_ASIDE = "/tmp"
_COPY_BYTES = 1 << 20
_AT_FDCWD, _AT_SYMLINK_FOLLOW = -100, 0x400
_UTIME_NOW, _UTIME_OMIT = (1 << 30) - 1, (1 << 30) - 2
_ONLY_MODIFIED_NOW = struct.pack("4q", 0, _UTIME_OMIT, 0, _UTIME_NOW)


async def write(stream: Stream, request: Message) -> Message:
    user = users.account(request)
    path = users.resolve(request["path"], user)
    files.make_folders(os.path.dirname(path), user)
    try:
        files.regular_status(path)
        target = os.path.realpath(path)  # A symbolic link is written through.
        draft, beside = _open_draft(os.path.dirname(target))
        try:
            while data := await stream.receive():
                _write_all(draft, data)
            if not (beside and _replace(draft, target, user, request)):
                _overwrite(draft, path, user, request)
        finally:
            os.close(draft)
    except OSError as error:
        error.filename, error.filename2 = path, None
        raise
    return {"path": files.printable(path)}


def _open_draft(folder: str) -> tuple[int, bool]:
    """Also says whether the draft is in the folder. /proc and most FUSE mounts have no nameless files."""
    try:
        return os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o644), True
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.EPERM, errno.EACCES, errno.EROFS):
            raise
    return os.open(_ASIDE, os.O_TMPFILE | os.O_RDWR, 0o600), False


def _replace(draft: int, target: str, user: pwd.struct_passwd, request: Message) -> bool:
    """Give the draft the file's name. False if the file must keep its inode: it has other names."""
    old = files.regular_status(target)
    if old is not None:
        if old.st_nlink > 1:
            return False
        _inherit(draft, target, old)
    _label(draft, user, request)
    name = target if old is None else f"{os.path.dirname(target)}/{DRAFT_PREFIX}{os.urandom(8).hex()}"
    try:
        source = b"/proc/self/fd/%d" % draft
        libc.call("linkat", _AT_FDCWD, source, _AT_FDCWD, os.fsencode(name), _AT_SYMLINK_FOLLOW)
    except FileExistsError:  # A program in the guest has just made it.
        return False
    if old is not None:
        try:
            os.rename(name, target)
        except OSError as error:
            os.unlink(name)
            if error.errno == errno.EBUSY:  # The file is a mount point.
                return False
            raise
    _announce(target)
    return True


def _inherit(draft: int, target: str, old: os.stat_result) -> None:
    """Take on what writing in place would keep: the owner, the mode, access lists and other attributes."""
    os.fchown(draft, old.st_uid, old.st_gid)
    for name in files.attribute_names(draft):
        with contextlib.suppress(PermissionError):  # A security module's label cannot be removed.
            os.removexattr(draft, name)
    for name in files.attribute_names(target):
        if name != "security.capability":  # Linux drops this one at any write.
            os.setxattr(draft, name, os.getxattr(target, name))
    os.fchmod(draft, stat.S_IMODE(old.st_mode))


def _announce(path: str) -> None:
    """Programs that watch the folder wait for a write and a close, and saw neither under this name."""
    with contextlib.suppress(OSError):
        fd = os.open(path, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        try:
            libc.call("futimens", fd, _ONLY_MODIFIED_NOW)
        finally:
            os.close(fd)


def _overwrite(draft: int, path: str, user: pwd.struct_passwd, request: Message) -> None:
    """Copy the draft into the file. Whatever can be refused comes before the old content goes."""
    size = os.fstat(draft).st_size
    fd = files.open_regular(path, os.O_WRONLY | os.O_CREAT)
    try:
        _reserve(fd, size)
        _label(fd, user, request)
        files.spoil_reads(os.fstat(fd))
        for offset in range(0, size, _COPY_BYTES):
            _write_all(fd, os.pread(draft, _COPY_BYTES, offset))
        if os.fstat(fd).st_size > size:
            os.ftruncate(fd, size)
    finally:
        os.close(fd)


def _reserve(fd: int, size: int) -> None:
    try:
        libc.reserve(fd, size)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            os.ftruncate(fd, os.fstat(fd).st_size)  # Gives back what was reserved before the failure.
            raise


def _label(fd: int, user: pwd.struct_passwd, request: Message) -> None:
    for name in files.metadata_names(fd):
        os.removexattr(fd, name)
    try:
        for key, value in (request.get("metadata") or {}).items():
            os.setxattr(fd, files.METADATA_PREFIX + key, value.encode())
    except OSError as error:
        if error.errno not in (errno.ENOTSUP, errno.ERANGE, errno.E2BIG):
            raise
        cause = "a key is too long" if error.errno == errno.ERANGE else error.strerror
        raise Refusal("invalid_argument", f"cannot store the metadata: {cause}") from None
    status = os.fstat(fd)
    if (status.st_uid, status.st_gid) != (user.pw_uid, user.pw_gid):
        os.fchown(fd, user.pw_uid, user.pw_gid)
    if request.get("mode") is not None:
        os.fchmod(fd, request["mode"])


def _write_all(fd: int, data: bytes) -> None:
    while data:
        data = data[os.write(fd, data) :]
