"""File operations. As in envd they run as root; the user decides the home directory and the owner."""

from __future__ import annotations

import contextlib
import errno
import grp
import os
import pwd
import stat
import time

from . import frames, loop, users
from .frames import Message
from .session import Refusal, Stream

METADATA_PREFIX = "user.e2b."

_reading: dict[int, os.stat_result] = {}


def printable(name: str) -> str:
    """JSON cannot carry a name that is not UTF-8."""
    return name if name.isascii() else os.fsencode(name).decode(errors="replace")


class Describer:
    """Makes envd's entries, looking each owner up once."""

    def __init__(self) -> None:
        self._owners: dict[tuple[int, int], tuple[str, str]] = {}

    def entry(self, path: str) -> Message:
        status = os.lstat(path)
        seconds, nanoseconds = divmod(status.st_mtime_ns, 10**9)
        modified = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(min(max(seconds, -(2**31)), 2**37)))
        owner, group = self._owner(status.st_uid, status.st_gid)
        entry: Message = {
            "name": printable(os.path.basename(path) or "/"),
            "path": printable(path),
            "size": status.st_size,
            "permissions": stat.filemode(status.st_mode),
            "owner": owner,
            "group": group,
            "modifiedTime": f"{modified}.{nanoseconds:09}Z",
        }
        mode = status.st_mode
        if stat.S_ISLNK(mode):
            entry.update(isSymlink=True, symlinkTarget=printable(os.path.realpath(path)))
            with contextlib.suppress(OSError):
                mode = os.stat(path).st_mode
        kind = "DIRECTORY" if stat.S_ISDIR(mode) else "SYMLINK" if stat.S_ISLNK(mode) else "FILE"
        entry.update(type=f"FILE_TYPE_{kind}", mode=mode & 0o777)
        with contextlib.suppress(OSError):
            entry["metadata"] = {
                printable(name[len(METADATA_PREFIX) :]): os.getxattr(path, name).decode(errors="replace")
                for name in metadata_names(path)
            }
        return entry

    def _owner(self, uid: int, gid: int) -> tuple[str, str]:
        if (uid, gid) not in self._owners:
            owner, group = str(uid), str(gid)
            with contextlib.suppress(KeyError):
                owner = printable(pwd.getpwuid(uid).pw_name)
            with contextlib.suppress(KeyError):
                group = printable(grp.getgrgid(gid).gr_name)
            self._owners[uid, gid] = owner, group
        return self._owners[uid, gid]


def attribute_names(file: str | int) -> list[str]:
    try:
        return os.listxattr(file)
    except OSError:
        return []


def metadata_names(file: str | int) -> list[str]:
    return [name for name in attribute_names(file) if name.startswith(METADATA_PREFIX)]


def _path(request: Message) -> str:
    return users.resolve(request["path"], users.account(request))


def make_folders(path: str, user: pwd.struct_passwd) -> None:
    missing = []
    while not os.path.lexists(path):
        missing.append(path)
        path = os.path.dirname(path)
    if not os.path.isdir(path):
        raise Refusal("invalid_argument", f"{path} is not a directory")
    for folder in reversed(missing):
        os.mkdir(folder, 0o755)
        os.chown(folder, user.pw_uid, user.pw_gid, follow_symlinks=False)


def regular_status(path: str) -> os.stat_result | None:
    """None for a missing file. A FIFO or a device could stall the agent's only thread, or never end."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(status.st_mode):
        kind = "a directory" if stat.S_ISDIR(status.st_mode) else "not a regular file"
        raise Refusal("invalid_argument", f"{path} is {kind}")
    return status


def open_regular(path: str, flags: int) -> int:
    regular_status(path)
    return os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY, 0o644)


def spoil_reads(status: os.stat_result) -> None:
    """Fail the downloads of a file that is about to be written in place, or they would mix two contents."""
    for fd in [fd for fd, read in _reading.items() if os.path.samestat(read, status)]:
        del _reading[fd]


async def read(stream: Stream, request: Message) -> None:
    path = _path(request)
    fd = open_regular(path, os.O_RDONLY)
    try:
        _reading[fd] = os.fstat(fd)
        await stream.note({})
        while fd in _reading:
            data = os.read(fd, frames.CHUNK_BYTES)
            if not data:
                return
            await stream.send(data)
            await loop.turn
        raise Refusal("data_loss", f"an upload replaced {path} while it was being read")
    except OSError as error:
        error.filename = path
        raise
    finally:
        _reading.pop(fd, None)
        os.close(fd)


async def describe(stream: Stream, request: Message) -> Message:
    try:
        return {"entry": Describer().entry(_path(request))}
    except NotADirectoryError as error:
        raise Refusal("not_found", f"{error.filename}: {error.strerror}") from None


async def make_folder(stream: Stream, request: Message) -> Message:
    user = users.account(request)
    path = users.resolve(request["path"], user)
    if os.path.isdir(path):
        raise Refusal("already_exists", f"{path} already exists")
    if os.path.lexists(path):
        raise Refusal("invalid_argument", f"{path} exists and is not a directory")
    make_folders(path, user)
    return {"entry": Describer().entry(path)}


async def move(stream: Stream, request: Message) -> Message:
    user = users.account(request)
    source, destination = users.resolve(request["source"], user), users.resolve(request["destination"], user)
    os.lstat(source)  # Make no folders for a source that is missing.
    make_folders(os.path.dirname(destination), user)
    try:
        os.rename(source, destination)
    except OSError as error:
        error.filename = f"cannot move {source} to {destination}"
        if error.errno == errno.EXDEV:
            error.strerror = "they are on different file systems; run mv instead"
        raise
    return {"entry": Describer().entry(destination)}


async def remove(stream: Stream, request: Message) -> Message:
    pending = [(_path(request), False)]
    if not pending[0][0].strip("/"):
        raise Refusal("invalid_argument", "the root directory cannot be removed")
    while pending:
        path, emptied = pending.pop()
        with contextlib.suppress(FileNotFoundError):
            if emptied:
                os.rmdir(path)
            elif stat.S_ISDIR(os.lstat(path).st_mode):
                pending.append((path, True))
                pending += [(os.path.join(path, name), False) for name in os.listdir(path)]
            else:
                os.unlink(path)
        if len(pending) % 64 == 63:
            await loop.turn
    return {}


async def list_folder(stream: Stream, request: Message) -> None:
    """Send the JSON answer piece by piece: a tree may be larger than memory."""
    describer = Describer()
    pending = _children(_path(request), 1)
    pieces, separator = [b'{"entries":['], b""
    while pending:
        path, depth = pending.pop()
        entry = {
            "name": printable(os.path.basename(path)),
            "path": printable(path),
            "type": "FILE_TYPE_DIRECTORY",
        }
        try:
            entry = describer.entry(path)
            if depth < request["depth"] and entry["permissions"][0] == "d":
                pending += _children(path, depth + 1)
        except (FileNotFoundError, NotADirectoryError, ProcessLookupError):
            continue  # It has gone since its folder was listed.
        except OSError as error:
            # A user's FUSE mount is closed even to root, and so is one whose server has died.
            if error.errno not in (errno.EACCES, errno.ENOTCONN):
                raise
        pieces.append(separator + frames.dump(entry))
        separator = b","
        if len(pieces) == 64:
            await stream.send(b"".join(pieces))
            pieces.clear()
            await loop.turn
    await stream.send(b"".join(pieces) + b"]}")


def _children(folder: str, depth: int) -> list[tuple[str, int]]:
    return [(os.path.join(folder, name), depth) for name in sorted(os.listdir(folder), reverse=True)]
