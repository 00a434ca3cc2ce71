"""The folders and files that a mount shows."""

import os
from bisect import bisect_right
from dataclasses import dataclass, field

from snapstore.kernel.buffers import ffi, lib, owned
from snapstore.serving.pages.layers import Overlay
from snapstore.serving.pages.source import ServedImage
from snapstore.serving.pages.working_set import Touches

ROOT_INODE = 1


@dataclass(eq=False, kw_only=True)
class Inode:
    inode: int
    mode: int
    uid: int = field(default_factory=os.geteuid)
    gid: int = field(default_factory=os.getegid)
    size: int = 0
    time: float = 0


@dataclass(eq=False, kw_only=True)
class Folder(Inode):
    children: dict[bytes, Inode] = field(default_factory=dict)
    _listing: list[tuple[int, bytes, Inode]] = field(default_factory=list)
    """The children by inode number. It is replaced, never changed, so that listing needs no lock."""

    def add(self, name: bytes, child: Inode) -> None:
        self.children[name] = child
        self._listing = sorted([*self._listing, (child.inode, name, child)])

    def remove(self, name: bytes) -> None:
        del self.children[name]
        self._listing = [entry for entry in self._listing if entry[1] != name]

    def after(self, inode: int) -> tuple[bytes, Inode] | None:
        """Return the child with the next higher inode number, and its name."""
        listing = self._listing
        at = bisect_right(listing, inode, key=lambda entry: entry[0])
        return listing[at][1:] if at < len(listing) else None


@dataclass(eq=False, kw_only=True)
class File(Inode):
    source: ServedImage
    touches: Touches
    overlay: Overlay | None = None
    closed: bool = False

    def __post_init__(self) -> None:
        self.size = self.source.size
        layers = self.overlay.handle if self.overlay else ffi.NULL
        handle = lib.ps_file_new(self.source.reader.handle, self.size, layers, self.touches.handle)
        self.handle = owned(handle, lib.ps_file_free)

    def close(self) -> None:
        """Stop serving the file. A process that still has it open gets ESTALE."""
        self.closed = True
        lib.ps_file_close(self.handle)
