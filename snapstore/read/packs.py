"""Tables and checked frames, from the node's cache or else from the store."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from snapstore.backends.objects import Objects
from snapstore.errors import Damaged, NotFound
from snapstore.formats import names
from snapstore.formats.frames import FrameCodec
from snapstore.formats.table import Table
from snapstore.kernel.buffers import Bytes
from snapstore.limits import MIB
from snapstore.local.cache import Cache
from snapstore.local.lru import Lru


class WouldWait(Exception):
    """Raised, in place of a request to a remote store, for a caller that cannot wait."""


class Packs:
    def __init__(self, objects: Objects, cache: Cache | None, tables: Lru[str, Table]) -> None:
        self._objects = objects
        self._cache = cache
        self._tables = tables
        self._codecs: Lru[str, FrameCodec] = Lru(MIB)
        self._fetching: dict[str, threading.Lock] = {}
        self.remote = objects.backend.remote

    def table(self, pack: str, *, wait: bool = True) -> Table:
        """Return a table that may predate a thinning: its ids are right, but its data may be gone."""
        if table := self._tables.get(pack) or self.cached_table(pack):
            return table
        if self.remote and not wait:
            raise WouldWait
        # Faults and prefetch often want the same table at once, and one request serves them all.
        with self._fetching.setdefault(pack, threading.Lock()):
            try:
                return self._tables.get(pack) or self.current_table(pack)
            finally:
                self._fetching.pop(pack, None)

    def cached_table(self, pack: str) -> Table | None:
        if self._cache:
            with suppress(Damaged):
                return self._remember(pack, self._cache.read(names.PACKS + pack))
        return None

    def current_table(self, pack: str) -> Table:
        name = names.PACKS + pack
        if not (found := self._objects.fetch(name)):
            raise Damaged(name, "it is missing")
        table = self._remember(pack, found[0])
        if self._cache:
            self._cache.write(name, [found[0]])
        return table

    def _remember(self, pack: str, stored: bytes) -> Table:
        table = self._objects.open(names.PACKS + pack, partial(Table, pack), stored)
        self._tables.put(pack, table, table.memory_bytes)
        return table

    def codec(self, table: Table) -> FrameCodec:
        codec = self._codecs.get(table.data_name)
        if codec is None:
            codec = FrameCodec(self._objects.sealer, table.data_name)
            self._codecs.put(table.data_name, codec, 1024)
        return codec

    def frames(
        self, table: Table, frames: Sequence[int], ahead_bytes: int = 0, *, wait: bool = True
    ) -> list[Bytes]:
        """Return some frames, in rising order and still compressed, with at most one request."""
        found = self.cached_frames(table, frames)
        if missing := [frame for frame in frames if frame not in found]:
            if self.remote and not wait:
                raise WouldWait
            start = table.offsets[missing[0]]
            stop = max(table.offsets[missing[-1] + 1], min(start + ahead_bytes, table.offsets[-1]))
            try:
                span = (
                    self._objects.backend.get(table.data_name, start, stop - start) if stop > start else b""
                )
            except NotFound:
                raise Damaged(table.data_name, "it is missing") from None
            found |= self.intact(table, missing, span, start)
            if bad := [frame for frame in missing if frame not in found]:
                raise Damaged(table.data_name, f"frame {bad[0]} is lost or fails its check")
            if self._cache:
                self._cache.write(table.data_name, [span], start)
        return [found[frame] for frame in frames]

    def cached_frames(self, table: Table, frames: Sequence[int]) -> dict[int, Bytes]:
        if not self._cache or not frames:
            return {}
        start, stop = table.offsets[frames[0]], table.offsets[frames[-1] + 1]
        return self.intact(table, frames, self._cache.read(table.data_name, start, stop - start), start)

    def intact(self, table: Table, frames: Sequence[int], span: bytes, start: int) -> dict[int, Bytes]:
        """Return those frames that pass their check, of a span of the data object from `start`."""
        if not span:
            return {}
        check, view, offsets = self.codec(table).check, memoryview(span), table.offsets
        checked = (
            (frame, check(frame, view[offsets[frame] - start : offsets[frame + 1] - start]))
            for frame in frames
        )
        return {frame: compressed for frame, compressed in checked if compressed}
