"""Snapshot objects and the history that they form."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from snapstore.backends.objects import Objects
from snapstore.errors import Conflict, Damaged, NotFound
from snapstore.formats import names
from snapstore.formats.branch import Line
from snapstore.formats.snapshot import STUB_BYTES, Link, Manifest, decode_snapshot, link_of
from snapstore.limits import MIB
from snapstore.local.cache import Cache
from snapstore.local.lru import Lru

UNREADABLE = ""
"""Stands for the writer of a snapshot that is damaged."""


class Snapshots:
    def __init__(self, objects: Objects, cache: Cache | None) -> None:
        self._objects = objects
        self._cache = cache
        self._links: Lru[str, Link] = Lru(32 * MIB)

    def read(self, snapshot: str) -> tuple[Manifest | Link | None, str | None]:
        """Return a snapshot, its stub or None, with the version."""
        found, version = self._objects.read(names.SNAPSHOTS + snapshot, partial(decode_snapshot, snapshot))
        if found:
            self._links.put(snapshot, link_of(found), 400)
        return found, version

    def live(self, snapshot: str) -> Manifest:
        found, _ = self.read(snapshot)
        if found is None:
            raise NotFound(f"there is no snapshot {snapshot}")
        if not isinstance(found, Manifest):
            raise NotFound(f"snapshot {snapshot} was forgotten, and gc has removed its pages")
        return found

    def link(self, snapshot: str) -> Link:
        """Return the place in history of a snapshot that something refers to."""
        found = self._links.get(snapshot) or self.read(snapshot)[0]
        if found is None:
            raise Damaged(names.SNAPSHOTS + snapshot, "it is missing")
        return link_of(found)

    def write(self, manifest: Manifest, expected: str | None) -> int:
        """Create a snapshot, or replace its stub. Return its size."""
        name = names.SNAPSHOTS + manifest.link.id
        stored = self._objects.sealer.seal(name, manifest.encode())
        self._objects.backend.swap(name, stored, expected)
        if self._cache:
            self._cache.write(name, [stored])  # Only `repair` reads it back.
        return len(stored)

    def ids(self, prefix: str = "", *, stubs: bool = False) -> list[str]:
        listed = self._objects.backend.list(names.SNAPSHOTS + prefix)
        wanted = (found for found in listed if stubs or not self._objects.has_body_size(found, STUB_BYTES))
        return [
            snapshot for found in wanted if names.is_id(snapshot := found.name.removeprefix(names.SNAPSHOTS))
        ]

    def walk(self, line: Line, shallowest: int = 0) -> Iterator[tuple[int, Link]]:
        """Yield (depth, link) from the head back to the depth `shallowest`."""
        snapshot: str | None = line.head
        for depth in range(line.depth, shallowest - 1, -1):
            if snapshot is None:
                return
            link = self.link(snapshot)
            yield depth, link
            snapshot = link.parent if link.depth else None

    def retained(self, line: Line) -> Iterator[str]:
        if line.holds:
            yield from (link.id for depth, link in self.walk(line, line.holds[0][0]) if line.retains(depth))

    def stub(self, snapshot: str, writer: str) -> None:
        """Reduce a doomed snapshot to its stub, unless that stub has been replaced since."""
        name = names.SNAPSHOTS + snapshot
        if not (found := self._objects.fetch(name)):
            return
        try:
            manifest = self._objects.open(name, partial(decode_snapshot, snapshot), found[0])
            link = manifest.link if isinstance(manifest, Manifest) and manifest.writer == writer else None
        except Damaged:
            link = Link(snapshot, None, 0, 0)
        if link:
            with suppress(Conflict):
                self._objects.swap(name, link.encode_stub(self._objects.host.random(8)), found[1])

    def fence(self, link: Link) -> None:
        """Make a pending write of this snapshot fail, however late it arrives."""
        with suppress(Conflict, Damaged):
            found, version = self.read(link.id)
            if not isinstance(found, Manifest):
                # If this swap loses, the version has changed all the same.
                stub = (found or link).encode_stub(self._objects.host.random(8))
                self._objects.swap(names.SNAPSHOTS + link.id, stub, version)
