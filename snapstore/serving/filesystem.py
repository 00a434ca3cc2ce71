"""The FUSE operations. Bytes on this node are served in the loop; any wait moves to a thread."""

import errno
import logging
import os
import stat
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import pyfuse3
from pyfuse3 import EntryAttributes, FileHandleT, FileInfo, FUSEError, InodeT, RequestContext

from snapstore.errors import SnapstoreError, Unavailable
from snapstore.kernel.buffers import Bytes
from snapstore.limits import PAGE
from snapstore.serving.fuse_loop import FuseLoop
from snapstore.serving.layers import ReadBase
from snapstore.serving.source import WouldWait
from snapstore.serving.tree import File, Folder, Node, Tree

_FOREVER_S = 10**7
_THREADS_PER_FILE = 16

_T = TypeVar("_T")
log = logging.getLogger(__name__)


class FileSystem(pyfuse3.Operations):
    """Handles are inode numbers, and those are never reused.

    There is no flush, fsync or getxattr. After one ENOSYS the kernel stops sending them, and still
    writes dirty pages back first; with getxattr, each write would cost a second request.
    """

    supports_dot_lookup = False

    def __init__(self, tree: Tree, loop: FuseLoop, layers: str, on_init: Callable[[], None]) -> None:
        super().__init__()
        self._nodes = tree.nodes
        self._loop = loop
        self._layers = layers
        self._on_init = on_init
        # Threads for each file, so that one VM waiting on the store holds up no other.
        self._threads: WeakKeyDictionary[File, ThreadPoolExecutor] = WeakKeyDictionary()

    def init(self) -> None:
        self._on_init()

    async def lookup(self, parent_inode: InodeT, name: bytes, ctx: RequestContext) -> EntryAttributes:
        if (node := self._folder(parent_inode).children.get(name)) is None:
            raise FUSEError(errno.ENOENT)
        return _attributes(node)

    async def getattr(self, inode: InodeT, ctx: RequestContext) -> EntryAttributes:
        return _attributes(self._node(inode))

    async def setattr(
        self,
        inode: InodeT,
        attr: EntryAttributes,
        fields: pyfuse3.SetattrFields,
        fh: FileHandleT | None,
        ctx: RequestContext,
    ) -> EntryAttributes:
        node = self._node(inode)
        if fields.update_size and attr.st_size != _attributes(node).st_size:
            raise FUSEError(errno.EPERM)
        if fields.update_uid:
            node.uid = attr.st_uid
        if fields.update_gid:
            node.gid = attr.st_gid
        if fields.update_mode:
            node.mode = stat.S_IFMT(node.mode) | attr.st_mode & 0o777
        return _attributes(node)

    async def opendir(self, inode: InodeT, ctx: RequestContext) -> FileHandleT:
        return FileHandleT(inode)

    async def readdir(self, fh: FileHandleT, start_id: int, token: pyfuse3.ReaddirToken) -> None:
        for name, node in sorted(self._folder(fh).children.items(), key=lambda entry: entry[1].inode):
            if node.inode > start_id and not pyfuse3.readdir_reply(
                token, name, _attributes(node), node.inode
            ):
                return

    async def releasedir(self, fh: FileHandleT) -> None:
        pass

    async def statfs(self, ctx: RequestContext) -> pyfuse3.StatvfsData:
        below = os.statvfs(self._layers)
        data = pyfuse3.StatvfsData()
        for name in ("f_bsize", "f_frsize", "f_blocks", "f_bfree", "f_bavail", "f_namemax"):
            setattr(data, name, getattr(below, name))
        return data

    async def open(self, inode: InodeT, flags: int, ctx: RequestContext) -> FileInfo:
        file = self._file(inode)
        if file.overlay is None and flags & os.O_ACCMODE != os.O_RDONLY:
            raise FUSEError(errno.EROFS)
        if flags & os.O_TRUNC:
            raise FUSEError(errno.EPERM)
        return FileInfo(fh=FileHandleT(inode), keep_cache=True)

    async def release(self, fh: FileHandleT) -> None:
        pass

    async def read(self, fh: FileHandleT, off: int, size: int) -> Any:
        file = self._file(fh)
        size = min(size, file.source.size - off)
        if size <= 0:
            return b""

        def attempt(read_base: ReadBase) -> Bytes:
            return file.overlay.read(off, size, read_base) if file.overlay else read_base(off, size)

        try:
            try:
                return attempt(file.base_now)
            except (WouldWait, Unavailable):
                return await self._in_thread(file, lambda: attempt(file.source.read))
        except Exception as error:
            raise _failed("read", file, off, error) from None

    async def write(self, fh: FileHandleT, off: int, buf: bytes) -> int:
        file = self._file(fh)
        if file.overlay is None:
            raise FUSEError(errno.EROFS)
        if off >= file.source.size:
            raise FUSEError(errno.ENOSPC)
        data = buf[: file.source.size - off]
        try:
            try:
                file.overlay.write(off, data, file.base_now)
            except (WouldWait, Unavailable):
                # The thread only fetches: one that outlives its deadline must not write afterwards.
                edges = await self._in_thread(file, lambda: _edge_pages(file, off, len(data)))
                file.overlay.write(off, data, lambda at, size: edges[at // PAGE][at % PAGE :][:size])
        except Exception as error:
            file.overlay.fail(error if isinstance(error, OSError) else SnapstoreError(str(error)))
            raise _failed("write", file, off, error) from None
        return len(data)

    async def _in_thread(self, file: File, work: Callable[[], _T]) -> _T:
        if file not in self._threads:
            self._threads[file] = ThreadPoolExecutor(_THREADS_PER_FILE, "fetch")
        try:
            return await self._loop.result(self._threads[file].submit(work), file.source.deadline_s)
        except TimeoutError:
            raise Unavailable(f"the store gave no answer in {file.source.deadline_s:g} s") from None

    def _node(self, inode: int) -> Node:
        if (node := self._nodes.get(inode)) is None:
            raise FUSEError(errno.ESTALE)
        return node

    def _folder(self, inode: int) -> Folder:
        if not isinstance(node := self._node(inode), Folder):
            raise FUSEError(errno.ENOTDIR)
        return node

    def _file(self, inode: int) -> File:
        if not isinstance(node := self._node(inode), File):
            raise FUSEError(errno.EISDIR)
        return node


def _edge_pages(file: File, offset: int, length: int) -> dict[int, Bytes]:
    pages = {offset // PAGE, (offset + length - 1) // PAGE}
    return {page: file.source.read(page * PAGE, PAGE) for page in pages}


def _failed(verb: str, file: File, offset: int, error: Exception) -> FUSEError:
    """Any exception that left a handler would end the loop, and every VM with it."""
    bug = not isinstance(error, SnapstoreError | OSError)
    log.error("cannot %s %s at byte %d: %s", verb, file.source.name, offset, error, exc_info=bug)
    full = isinstance(error, OSError) and error.errno == errno.ENOSPC
    return FUSEError(errno.ENOSPC if full else errno.EIO)


def _attributes(node: Node) -> EntryAttributes:
    found = EntryAttributes()
    found.st_ino = InodeT(node.inode)
    found.st_mode = pyfuse3.ModeT(node.mode)
    found.st_uid, found.st_gid = node.uid, node.gid
    # The time never moves: the kernel drops a file's page cache when it does.
    found.st_atime_ns = found.st_ctime_ns = found.st_mtime_ns = int(node.time * 1e9)
    found.entry_timeout = found.attr_timeout = _FOREVER_S
    found.st_nlink = 1
    found.st_blksize = PAGE
    if isinstance(node, File):
        found.st_size = node.source.size
        found.st_blocks = -(-node.source.size // 512)
    return found
