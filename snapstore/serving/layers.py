"""The copy-on-write layers over one image. No FUSE, and no store: the base is a function."""

import errno
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from snapstore.errors import NoSpace, SnapstoreError
from snapstore.kernel.buffers import Bytes
from snapstore.limits import PAGE
from snapstore.results import Delta, Patch
from snapstore.sparse import copy_ranges, write_all

ReadBase = Callable[[int, int], Bytes]

MAX_UNSAVED_LAYERS = 256
_CHUNK_PAGES = 512
_WHOLE_CHUNK = (1 << _CHUNK_PAGES) - 1


def _set_bits(mask: int) -> Iterator[tuple[int, int]]:
    """The (first, count) of each run of ones."""
    position = 0
    while mask:
        skipped = (mask & -mask).bit_length() - 1
        mask >>= skipped
        count = (~mask & (mask + 1)).bit_length() - 1
        yield position + skipped, count
        mask >>= count
        position += skipped + count


class Layer:
    """Whole pages, at their own offsets in a sparse file."""

    def __init__(self, path: Path, size: int) -> None:
        self.path = path
        self.size = size
        self.generation: int | None = None
        """The freeze that closed it to writes."""
        self.saved = False
        # A bitmap in chunks, so that nothing about a layer grows with the image.
        self._chunks: dict[int, int] = {}
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            os.ftruncate(self.descriptor, size)
        except OSError:
            self.remove()
            raise

    def holds(self, first: int, count: int) -> int:
        """A mask whose bit N says whether page `first + N` is here."""
        chunk, shift = divmod(first, _CHUNK_PAGES)
        mask = self._chunks.get(chunk, 0) >> shift
        for position in range(_CHUNK_PAGES - shift, count, _CHUNK_PAGES):
            chunk += 1
            mask |= self._chunks.get(chunk, 0) << position
        return mask & ((1 << count) - 1)

    def write(self, offset: int, data: Bytes) -> None:
        write_all(self.descriptor, data, offset)
        chunk, shift = divmod(offset // PAGE, _CHUNK_PAGES)
        mask = ((1 << -(-len(data) // PAGE)) - 1) << shift
        while mask:
            self._chunks[chunk] = self._chunks.get(chunk, 0) | mask & _WHOLE_CHUNK
            mask >>= _CHUNK_PAGES
            chunk += 1

    def ranges(self) -> list[tuple[int, int]]:
        found: list[tuple[int, int]] = []
        for chunk, mask in sorted(self._chunks.items()):
            for first, count in _set_bits(mask):
                start = (chunk * _CHUNK_PAGES + first) * PAGE
                end = min(start + count * PAGE, self.size)
                if found and sum(found[-1]) == start:
                    start = found.pop()[0]
                found.append((start, end - start))
        return found

    def absorb(self, newer: "Layer") -> None:
        """Take in a layer that lies directly above, and so hides these pages from readers meanwhile."""
        copy_ranges(newer.descriptor, self.descriptor, newer.ranges())
        for chunk, mask in newer._chunks.items():
            self._chunks[chunk] = self._chunks.get(chunk, 0) | mask
        self.generation = newer.generation

    def remove(self) -> None:
        os.close(self.descriptor)
        self.path.unlink(missing_ok=True)


class Overlay:
    """A writable image: saved layers, then frozen ones, then the open one, over a base that never changes.

    `read_base` may raise to say that it would have to wait. Nothing has changed then, and the call
    can be made again. It is never called under the lock, so a slow store does not hold up a freeze.
    """

    def __init__(self, stem: Path, size: int) -> None:
        self.size = size
        self._stem = stem
        self._serial = 0
        self._layers: list[Layer] = []
        self._failure: OSError | SnapstoreError | None = None
        self._closed = False
        self._lock = threading.Lock()
        self._merging = threading.Lock()

    def read(self, offset: int, length: int, read_base: ReadBase) -> Bytes:
        end = min(offset + length, self.size)
        if end <= offset:
            return b""
        first = offset // PAGE
        count = (end - 1) // PAGE + 1 - first
        missing = (1 << count) - 1

        def spans(mask: int) -> Iterator[tuple[int, int]]:
            for page, pages in _set_bits(mask):
                start = max((first + page) * PAGE, offset)
                yield start, min((first + page + pages) * PAGE, end) - start

        pieces: list[tuple[int, Bytes]] = []
        with self._lock:
            self._check_open()
            for layer in reversed(self._layers):
                if held := layer.holds(first, count) & missing:
                    missing ^= held
                    pieces += [(at, os.pread(layer.descriptor, size, at)) for at, size in spans(held)]
        if not pieces:
            return read_base(offset, end - offset)
        pieces += [(at, read_base(at, size)) for at, size in spans(missing)]
        pieces.sort(key=lambda piece: piece[0])
        data = b"".join(piece for _, piece in pieces)
        if len(data) != end - offset:
            raise OSError(errno.EIO, f"a layer of {self._stem} was cut short")
        return data

    def write(self, offset: int, data: Bytes, read_base: ReadBase) -> None:
        """Write bytes that lie inside the image. Concurrent writes to one page are the caller's to order."""
        end = offset + len(data)
        before = offset % PAGE
        after = min(-end % PAGE, self.size - end)
        if before or after:
            head = self.read(offset - before, before, read_base)
            data = b"".join((head, data, self.read(end, after, read_base)))
        with self._lock:
            self._check_open()
            if not self._layers or self._layers[-1].generation is not None:
                self._serial += 1
                self._layers.append(Layer(Path(f"{self._stem}.{self._serial}"), self.size))
            self._layers[-1].write(offset - before, data)

    def fail(self, error: OSError | SnapstoreError) -> None:
        """Note a lost write. The kernel does not send it again, so no later freeze can be trusted."""
        self._failure = self._failure or error

    def check(self) -> None:
        """Raise if a freeze now would be wrong or would pass the limit."""
        if self._failure is not None:
            full = isinstance(self._failure, OSError) and self._failure.errno in (errno.ENOSPC, errno.EDQUOT)
            raise (NoSpace if full else SnapstoreError)(f"a write to the mount was lost: {self._failure}")
        if sum(not layer.saved for layer in self._layers) > MAX_UNSAVED_LAYERS:
            raise NoSpace(f"{MAX_UNSAVED_LAYERS} frozen layers are neither saved nor abandoned")

    def freeze(self, generation: int) -> None:
        with self._lock:
            if self._layers and self._layers[-1].generation is None:
                self._layers[-1].generation = generation

    def delta(self, generation: int, with_saved: bool = False) -> Delta:
        """The writes up to that freeze."""
        with self._merging:
            layers = [layer for layer in self._frozen_by(generation) if with_saved or not layer.saved]
            return Delta(self.size, [Patch(str(layer.path), layer.ranges()) for layer in layers])

    def mark_saved(self, generation: int) -> None:
        with self._merging:
            for layer in self._frozen_by(generation):
                layer.saved = True

    def merge(self, generation: int) -> None:
        """Fold frozen layers into one saved and one unsaved. Deltas handed out before become void."""
        with self._merging:
            below = None
            for layer in self._frozen_by(generation):
                if below is None or below.saved != layer.saved:
                    below = layer
                    continue
                below.absorb(layer)
                with self._lock:
                    self._layers.remove(layer)
                layer.remove()

    def close(self) -> None:
        """Stop serving. The files stay."""
        with self._merging, self._lock:
            self._closed = True
            while self._layers:
                os.close(self._layers.pop().descriptor)

    def _frozen_by(self, generation: int) -> list[Layer]:
        with self._lock:
            return [it for it in self._layers if it.generation is not None and it.generation <= generation]

    def _check_open(self) -> None:
        if self._closed:
            raise OSError(errno.ESTALE, "the view is closed")
