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

_METADATA_PREFIX = "user.e2b."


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
                printable(name[len(_METADATA_PREFIX) :]): os.getxattr(path, name).decode(errors="replace")
                for name in _metadata_names(path)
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


def _metadata_names(file: str | int) -> list[str]:
    try:
        return [name for name in os.listxattr(file) if name.startswith(_METADATA_PREFIX)]
    except OSError:
        return []


def _path(request: Message) -> str:
    return users.resolve(request["path"], users.account(request))


def _make_folders(path: str, user: pwd.struct_passwd) -> None:
    missing = []
    while not os.path.lexists(path):
        missing.append(path)
        path = os.path.dirname(path)
    for folder in reversed(missing):
        os.mkdir(folder, 0o755)
        os.chown(folder, user.pw_uid, user.pw_gid, follow_symlinks=False)


def _open_regular(path: str, flags: int) -> int:
    """A FIFO or a device could stall the agent's only thread, or never end."""
    with contextlib.suppress(FileNotFoundError):
        mode = os.stat(path).st_mode
        if not stat.S_ISREG(mode):
            kind = "a directory" if stat.S_ISDIR(mode) else "not a regular file"
            raise Refusal("invalid_argument", f"{path} is {kind}")
    return os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY, 0o644)


async def read(stream: Stream, request: Message) -> None:
    fd = _open_regular(_path(request), os.O_RDONLY)
    try:
        await stream.note({})
        while data := os.read(fd, frames.CHUNK_BYTES):
            await stream.send(data)
            await loop.turn
    finally:
        os.close(fd)


async def write(stream: Stream, request: Message) -> Message:
    user = users.account(request)
    path = users.resolve(request["path"], user)
    _make_folders(os.path.dirname(path), user)
    fd = _open_regular(path, os.O_WRONLY | os.O_CREAT)
    try:
        # The old content goes last, so that a refusal of the metadata leaves it whole.
        _set_metadata(fd, request.get("metadata") or {})
        status = os.fstat(fd)
        if status.st_size:
            os.ftruncate(fd, 0)
        if (status.st_uid, status.st_gid) != (user.pw_uid, user.pw_gid):
            os.fchown(fd, user.pw_uid, user.pw_gid)
        if request.get("mode") is not None:
            os.fchmod(fd, request["mode"])
        while data := await stream.receive():
            while data:
                data = data[os.write(fd, data) :]
    except OSError as error:
        error.filename = path
        raise
    finally:
        os.close(fd)
    return {"path": printable(path)}


def _set_metadata(fd: int, metadata: dict[str, str]) -> None:
    for name in _metadata_names(fd):
        os.removexattr(fd, name)
    try:
        for key, value in metadata.items():
            os.setxattr(fd, _METADATA_PREFIX + key, value.encode())
    except OSError as error:
        if error.errno not in (errno.ENOTSUP, errno.ERANGE, errno.E2BIG):
            raise
        raise Refusal("invalid_argument", f"cannot store the metadata: {error.strerror}") from None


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
    _make_folders(path, user)
    return {"entry": Describer().entry(path)}


async def move(stream: Stream, request: Message) -> Message:
    user = users.account(request)
    source, destination = users.resolve(request["source"], user), users.resolve(request["destination"], user)
    os.lstat(source)  # Make no folders for a source that is missing.
    _make_folders(os.path.dirname(destination), user)
    os.rename(source, destination)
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
        try:
            entry = describer.entry(path)
            if depth < request["depth"] and entry["permissions"][0] == "d":
                pending += _children(path, depth + 1)
        except (FileNotFoundError, NotADirectoryError, ProcessLookupError):
            continue  # It has gone since its folder was listed.
        pieces.append(separator + frames.dump(entry))
        separator = b","
        if len(pieces) == 64:
            await stream.send(b"".join(pieces))
            pieces.clear()
            await loop.turn
    await stream.send(b"".join(pieces) + b"]}")


def _children(folder: str, depth: int) -> list[tuple[str, int]]:
    return [(os.path.join(folder, name), depth) for name in sorted(os.listdir(folder), reverse=True)]
