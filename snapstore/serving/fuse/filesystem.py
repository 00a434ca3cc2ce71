"""The mount's names and attributes. C answers reads and writes, and passes on those that must wait."""

import errno
import os
import signal
import stat
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from snapstore.errors import Unsupported
from snapstore.kernel.buffers import ffi, lib
from snapstore.serving.fuse.inodes import File, Folder, Inode
from snapstore.serving.fuse.parking import Parking

_CALLBACKS = ("started", "lookup", "attributes", "entry", "open", "closed", "parked")


class FileSystem:
    """The one mount of a process. Inode numbers are never reused."""

    def __init__(self, nodes: Mapping[int, Inode], started: Callable[[], None]) -> None:
        self._nodes = nodes
        self._started = started  # Called from C, like the methods in _CALLBACKS.
        self._open_files: dict[int, File] = {}
        """An open file is kept after its view closes, because the kernel may still send requests for it."""
        self._open_counts: Counter[int] = Counter()
        self._opening = threading.Lock()
        self._parking = Parking()
        # Held while libfuse's session is used from outside its loop.
        self._session = threading.Lock()
        self._loop_ended = threading.Event()
        self._unmounted = threading.Event()

    def mount(self, at: Path, options: list[str], space: Path) -> None:
        """The mount reports the free space of the folder `space`."""
        callbacks = ffi.new("ps_fuse_callbacks *")
        for name in _CALLBACKS:
            # An exception in a callback is printed, and fails only that request.
            on_error = {} if name in ("started", "closed", "parked") else {"error": errno.EIO}
            ffi.def_extern(f"fuse_{name}", **on_error)(getattr(self, f"_{name}"))
            setattr(callbacks, name, getattr(lib, f"fuse_{name}"))
        arguments = map(os.fsencode, (str(at), ",".join(options), str(space)))
        if not (lib.ps_fuse_load() and lib.ps_fuse_mount(callbacks, *arguments)):
            raise Unsupported(f"the kernel refused a FUSE mount on {at}")

    def serve(self) -> None:
        """Answer the kernel until anyone unmounts the file system. Call this on the main thread."""
        signal.signal(signal.SIGUSR1, lambda *_: None)
        lib.ps_fuse_run()
        self._loop_ended.set()
        self._parking.fail_all()
        with self._session:
            lib.ps_fuse_unmount()
            self._unmounted.set()

    def unmount(self) -> None:
        lib.ps_fuse_stop()
        # Only a signal wakes libfuse's loop, and one that comes just before it sleeps is lost.
        while not self._loop_ended.is_set():
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)
            self._loop_ended.wait(0.02)
        self._unmounted.wait()

    def forget(self, name: str) -> None:
        """Make the kernel drop a view's folder and its page cache now, not when memory runs short."""
        with self._session:
            if not self._loop_ended.is_set():
                lib.ps_fuse_forget(name.encode())

    def _lookup(self, folder: int, name: Any, found: Any) -> int:
        if not isinstance(node := self._nodes.get(folder), Folder):
            return errno.ESTALE
        child = node.children.get(ffi.string(name))
        return _describe(child, found) if child else errno.ENOENT

    def _attributes(self, inode: int, fields: int, wanted: Any) -> int:
        if (node := self._nodes.get(inode)) is None:
            return errno.ESTALE
        if fields & lib.PS_SET_SIZE and wanted.size != node.size:
            return errno.EPERM
        if fields & lib.PS_SET_UID:
            node.uid = wanted.uid
        if fields & lib.PS_SET_GID:
            node.gid = wanted.gid
        if fields & lib.PS_SET_MODE:
            node.mode = stat.S_IFMT(node.mode) | wanted.mode & 0o777
        return _describe(node, wanted)

    def _entry(self, folder: int, after: int, name: Any, found: Any) -> int:
        if not isinstance(node := self._nodes.get(folder), Folder):
            return errno.ESTALE
        if not (entry := node.after(after)):
            return errno.ENOENT
        text, child = entry
        ffi.buffer(name, lib.PS_NAME)[:] = text.ljust(lib.PS_NAME, b"\0")
        return _describe(child, found)

    def _open(self, inode: int, flags: int, handle: Any) -> int:
        if not isinstance(file := self._nodes.get(inode), File):
            return errno.ESTALE
        if file.overlay is None and flags & os.O_ACCMODE != os.O_RDONLY:
            return errno.EROFS
        if flags & os.O_TRUNC:
            return errno.EPERM
        with self._opening:
            self._open_files[inode] = file
            self._open_counts[inode] += 1
        handle[0] = file.handle
        return 0

    def _closed(self, inode: int) -> None:
        with self._opening:
            self._open_counts[inode] -= 1
            if not self._open_counts[inode]:
                del self._open_counts[inode], self._open_files[inode]

    def _parked(self, inode: int, request: Any, error: int) -> None:
        self._parking.park(self._open_files[inode], request, error)


def _describe(node: Inode, found: Any) -> int:
    found[0] = (node.inode, node.size, int(node.time * 1e9), node.mode, node.uid, node.gid)
    return 0
