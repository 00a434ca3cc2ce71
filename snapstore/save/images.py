"""The pipeline of a save: read and hash on all cores, dedup in order, and hand new pages to the packer."""

from collections.abc import Callable, Mapping
from contextlib import closing, suppress

from snapstore.errors import Damaged, InvalidInput
from snapstore.formats.snapshot import ImageMap, Manifest
from snapstore.host import CORES
from snapstore.kernel.buffers import Bytes, Words, filled
from snapstore.kernel.dedup import IdTable
from snapstore.kernel.hashing import hash_pages
from snapstore.kernel.locations import UNKNOWN, distinct, put, words
from snapstore.limits import PAGE
from snapstore.read.maps import Map
from snapstore.read.pages import Pages
from snapstore.refs.node import Node
from snapstore.results import Progress
from snapstore.save.dedup import LEARN_PACKS, Dedup
from snapstore.save.gather import Scattered, scattered
from snapstore.save.maps import MapWriter
from snapstore.save.packer import Packer
from snapstore.save.sources import Batch, Source

_MOST_SEEN = 1_500_000
"""Past this many new pages the table of them starts again, and the index finds the earlier ones."""


def check_deltas(sources: Mapping[str, Source], base: Manifest | None) -> None:
    for name, source in sources.items():
        if base and source.is_delta:
            if name not in base.images:
                raise InvalidInput(
                    f"image {name!r} is a delta, but its parent {base.link.id} has no such image"
                )
            if (size := base.images[name].size) != source.size:
                raise InvalidInput(
                    f"the Diff of {name!r} has {source.size} bytes, but the parent's image has {size}"
                )


class ImageWriter:
    def __init__(self, node: Node, pages: Pages, packer: Packer, dedup: Dedup | None) -> None:
        """With no `dedup` it writes to the spool: all changed pages, and maps of the changes only."""
        self._node = node
        self._pages = pages
        self._packer = packer
        self._dedup = dedup
        self._seen = IdTable()
        self._gathering = False

    def write(
        self,
        sources: Mapping[str, Source],
        base: Manifest | None,
        working_set: Mapping[str, Words] | None,
        progress: Progress | None,
    ) -> dict[str, ImageMap]:
        """With a `working_set`, even an empty one, also gather scattered pages."""
        bases = {
            name: Map(self._pages, base, name)
            for name, source in sources.items()
            if self._dedup and base and name in base.images and base.images[name].size == source.size
        }
        writers = {name: self._map_writer(source, bases.get(name), base) for name, source in sources.items()}
        if working_set is not None:
            deltas = {name: base_map for name, base_map in bases.items() if sources[name].is_delta}
            touched = {name: sources[name].segments() for name in deltas}
            with suppress(Damaged):  # A page that cannot be gathered stays where it is.
                for name, found in scattered(self._pages, deltas, working_set, touched).items():
                    self._gather(bases[name], found, writers[name])
        total, done = PAGE * sum(source.pages for source in sources.values()), 0
        # Disks go before memory, which repeats parts of them, so that shared pages lie in file order.
        for name in sorted(sources, key=lambda name: name.startswith("mem")):
            writer = writers[name]
            hashed = self._node.host.map("compute", self._hash, sources[name].batches(), CORES + 2)
            with closing(hashed):
                for numbers, pages, ids in hashed:
                    writer.set(numbers, self._locate(ids, pages, writer.base_locations(numbers)))
                    if progress:
                        progress(done := done + len(pages), total)
            sources[name].check()
        self._packer.end_frame()
        images = {name: writer.finish() for name, writer in writers.items()}
        self._packer.finish()
        return images

    def _map_writer(self, source: Source, base_map: Map | None, base: Manifest | None) -> MapWriter:
        return MapWriter(
            source.size,
            self._pages.numbers,
            self._store_map_pages,
            base=base_map,
            patch_base=source.is_delta,
            over_parent=source.is_delta and base is not None and self._dedup is None,
            can_share=lambda window: (
                not self._gathering and self._dedup is not None and self._dedup.is_sound(window)
            ),
        )

    def _hash(self, read: Callable[[], Batch]) -> tuple[Words, Bytes, bytes]:
        numbers, pages = read()
        return numbers, pages, hash_pages(self._node.page_key, pages)

    def _locate(self, ids: bytes, pages: Bytes, base_locations: Words | None = None) -> Words:
        locations = filled(len(pages) // PAGE, UNKNOWN)
        dedup = self._dedup
        if dedup and base_locations:
            dedup.match_base(ids, base_locations, locations)
        if self._seen.find(ids, locations) and (not dedup or dedup.match_index(ids, locations)):
            self._packer.place(self._seen, ids, pages, locations)
            if dedup and len(self._packer.private) > 2 * LEARN_PACKS:
                # A long save teaches the index as it goes, so that memory stays bounded.
                self._packer.await_uploads()
                dedup.teach(self._packer.private[:LEARN_PACKS])
                del self._packer.private[:LEARN_PACKS]
            if len(self._seen) > _MOST_SEEN:
                self._seen = IdTable()
        return locations

    def _store_map_pages(self, pages: Bytes) -> Words:
        return self._store_again(pages) if self._gathering else self._locate(self._ids(pages), pages)

    def _store_again(self, pages: Bytes) -> Words:
        locations = filled(len(pages) // PAGE, UNKNOWN)
        self._packer.place(self._seen, self._ids(pages), pages, locations)
        return locations

    def _ids(self, pages: Bytes) -> bytes:
        return hash_pages(self._node.page_key, pages)

    def _gather(self, base: Map, found: Scattered, writer: MapWriter) -> None:
        self._gathering = True
        numbers = distinct(found.pages + found.anchors)
        locations = base.locate(numbers)
        places = {number: place for place, number in enumerate(numbers)}
        copies = self._store_again(self._pages.read(base.locate(found.pages), "demand", keep=False))
        put(locations, words(map(places.__getitem__, found.pages)), copies)
        writer.move(numbers, locations)
