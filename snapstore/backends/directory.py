"""A store in a local folder: an object is a file, written aside and renamed into place."""

import errno
import fcntl
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import xxhash

from snapstore import accounts
from snapstore.backends.protocol import Bytes, Listed
from snapstore.backends.space import Reserve
from snapstore.errors import Conflict, Denied, NoSpace, NotAStore, NotFound, SnapstoreError, Unavailable
from snapstore.formats import names
from snapstore.formats.names import SCRATCH
from snapstore.limits import MAX_OBJECT_BYTES

_MOST_PARTS = 1024
_MOST_STUB_BYTES = 176
_making_folders = threading.RLock()
"""A new folder takes the owner of its parent, so the parent must have been handed over first."""


def describe(error: OSError, doing: str) -> SnapstoreError:
    """Turn a failed file operation into the error that names its cause."""
    message = f"cannot {doing}: {error.strerror or error}"
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return NoSpace(message)
    if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
        return Denied(message)
    return Unavailable(message)


def sync_folder(path: str) -> None:
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def make_folder(path: str, mode: int = 0o777) -> None:
    """Make a folder and its parents so that they outlast a power cut."""
    if not os.path.isdir(path):
        parent = os.path.dirname(path)
        with _making_folders:
            make_folder(parent)
            accounts.make_one_folder(path, mode)
        sync_folder(parent)


class DirectoryBackend:
    remote = False

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.location = self.folder = os.path.realpath(os.path.expanduser(path))
        self._reserve = Reserve(self.location)

    def get(self, name: str, offset: int, length: int) -> bytes:
        try:
            fd = os.open(f"{self.location}/{name}", os.O_RDONLY)
            try:
                length = min(length, os.fstat(fd).st_size - offset)
                data = os.pread(fd, length, offset) if length > 0 else b""
                while len(data) < length and (more := os.pread(fd, length - len(data), offset + len(data))):
                    data += more
                return data
            finally:
                os.close(fd)
        except FileNotFoundError:
            raise NotFound(f"{self.location} has no {name}") from None
        except (NotADirectoryError, IsADirectoryError):
            raise NotAStore(f"{self.location} is not a snapstore store") from None
        except OSError as error:
            raise describe(error, f"read {self.location}/{name}") from error

    def get_versioned(self, name: str, limit: int) -> tuple[bytes, str]:
        data = self.get(name, 0, max(limit, MAX_OBJECT_BYTES))
        return data[:limit], xxhash.xxh3_128_hexdigest(data)

    def put(self, name: str, parts: Sequence[Bytes]) -> None:
        self._write(name, parts, conditional=False, expected=None)

    def swap(self, name: str, data: bytes, expected: str | None) -> str:
        self._write(name, [data], conditional=True, expected=expected)
        return xxhash.xxh3_128_hexdigest(data)

    def list(self, prefix: str) -> Iterator[Listed]:
        try:
            return iter(sorted(self._walk(prefix[: prefix.rfind("/") + 1], prefix)))
        except OSError as error:
            raise describe(error, f"list {self.location}/{prefix}") from error

    def delete(self, name: str) -> None:
        path = f"{self.location}/{name}"
        try:
            with suppress(FileNotFoundError):
                os.unlink(path)
        except OSError as error:
            raise describe(error, f"delete {path}") from error

    def close(self) -> None:
        if self._reserve.lent_bytes:
            self._reserve.fill()

    def _walk(self, folder: str, prefix: str) -> Iterator[Listed]:
        with (
            suppress(FileNotFoundError, NotADirectoryError),
            os.scandir(f"{self.location}/{folder}") as found,
        ):
            for entry in found:
                name = folder + entry.name
                if not name.startswith(prefix):
                    continue
                try:
                    if entry.is_dir():
                        yield from self._walk(name + "/", prefix)
                    else:
                        yield Listed(name, entry.stat().st_size)
                except FileNotFoundError:
                    pass
                except OSError:
                    # Such as `lost+found`, or a loop of links. Ours must be listed whole or not at all.
                    if names.is_ours(name) or names.is_our_folder(name + "/"):
                        raise

    def _write(self, name: str, parts: Sequence[Bytes], *, conditional: bool, expected: str | None) -> None:
        frees_space = _helps_to_free_space(name, parts, expected)
        if not frees_space:
            self._reserve.fill()
        try:
            self._write_once(name, parts, conditional, expected)
        except NoSpace:
            if not frees_space:
                raise
            self._reserve.lend()
            self._write_once(name, parts, conditional, expected)
        if name == names.CONFIG:
            self._reserve.fill()

    def _write_once(self, name: str, parts: Sequence[Bytes], conditional: bool, expected: str | None) -> None:
        path = f"{self.location}/{name}"
        folder = os.path.dirname(path)
        try:
            if not os.path.isdir(self.location):
                # A new store is its maker's, even root's in another's folder: it will hold guests' memory.
                make_folder(os.path.dirname(self.location))
                os.makedirs(self.location, 0o700, exist_ok=True)
                sync_folder(os.path.dirname(self.location))
            make_folder(folder)
            # gc clears the scratch folder of what crashed writers left, and may take a live file too.
            for attempts_left in (2, 1, 0):
                with self._aside(parts) as aside:
                    try:
                        if conditional:
                            self._rename_if(aside, name, expected)
                        else:
                            os.rename(aside, path)
                        break
                    except FileNotFoundError:
                        if not attempts_left:
                            raise
            sync_folder(folder)
        except OSError as error:
            raise describe(error, f"write {path}") from error

    @contextmanager
    def _aside(self, parts: Sequence[Bytes]) -> Iterator[str]:
        make_folder(f"{self.location}/{SCRATCH[:-1]}")
        path = f"{self.location}/{SCRATCH}{os.urandom(12).hex()}"
        try:
            with open(accounts.create(path, os.O_WRONLY | os.O_EXCL, 0o666), "wb", buffering=0) as file:
                for start in range(0, len(parts), _MOST_PARTS):
                    _write_all(file.fileno(), parts[start : start + _MOST_PARTS])
                os.fsync(file.fileno())
            yield path
        finally:
            with suppress(OSError):
                os.unlink(path)

    def _rename_if(self, aside: str, name: str, expected: str | None) -> None:
        # The kernel drops the lock when its holder dies, so a crash needs no clean-up.
        lock = os.open(f"{self.location}/{SCRATCH}", os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                version = self.get_versioned(name, 0)[1]
            except NotFound:
                version = None
            if version != expected:
                raise Conflict(f"{name} was changed by another writer")
            os.rename(aside, f"{self.location}/{name}")
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # A forked child would otherwise keep it.
            os.close(lock)


def _helps_to_free_space(name: str, parts: Sequence[Bytes], expected: str | None) -> bool:
    """Replacing an object, as `forget` and `delete` do, telling gc of that, and the objects that gc makes."""
    if name.startswith(names.DATA):
        return not name.endswith("." + "0" * 16)  # A save writes a pack's first generation.
    if name.startswith(names.SNAPSHOTS):
        return sum(map(len, parts)) <= _MOST_STUB_BYTES
    for_gc = name == names.STATE or name.startswith((names.CATALOGUES, names.LIVE + names.CHANGES))
    return for_gc or expected is not None


def _write_all(fd: int, parts: Sequence[Bytes]) -> None:
    written = os.writev(fd, parts)
    if written < sum(map(len, parts)):
        rest = memoryview(b"".join(parts))[written:]
        while rest:
            rest = rest[os.write(fd, rest) :]
