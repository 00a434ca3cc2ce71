"""An open snapshot: pinned, and read as it is needed."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from itertools import accumulate, pairwise
from typing import Self

from snapstore.errors import Damaged, InvalidInput, NotFound, SnapstoreError
from snapstore.formats import names
from snapstore.formats.collection import State
from snapstore.formats.hint import encode_hint
from snapstore.formats.snapshot import Manifest
from snapstore.kernel.buffers import Words
from snapstore.kernel.locations import count_up, distinct, joined, take
from snapstore.limits import MAX_WORKING_SET_PAGES, PAGE
from snapstore.read.hints import first_working_set
from snapstore.read.image import Image, inside, located, planned
from snapstore.read.maps import Map
from snapstore.read.packs import Packs
from snapstore.read.pages import Pages
from snapstore.refs.node import Node
from snapstore.refs.pins import Lease
from snapstore.refs.revs import resolve
from snapstore.results import ImageInfo, SnapshotInfo


def describe(manifest: Manifest, stored_pages: Mapping[str, int] | None = None) -> SnapshotInfo:
    """`stored_pages` is given for a staged snapshot, whose manifest counts only its own."""
    images = {
        name: ImageInfo(
            image.size, min(image.size, PAGE * (stored_pages[name] if stored_pages else image.stored_pages))
        )
        for name, image in manifest.images.items()
    }
    link = manifest.link
    return SnapshotInfo(
        link.id, link.parent, link.time, dict(manifest.labels), images, stored_pages is not None
    )


class View:
    """The maps of a snapshot that is kept from collection until `close`."""

    def __init__(self, node: Node, rev: str, pages: Pages | None = None) -> None:
        self.node = node
        self.pages = pages or Pages(node)
        self._held = ExitStack()
        self._lease: Lease | None = None
        self._maps: dict[str, Map] = {}
        try:
            self.chain = self._hold(rev)
        except BaseException:
            self.close()
            raise
        self.manifest = self.chain[0]
        self.staged = self._lease is None

    def _hold(self, rev: str) -> list[Manifest]:
        """Return the snapshot and, if it is staged, its ancestors down to one that is in the store."""
        node = self.node
        state_before = node.objects.start(self._read_state)
        snapshot: str | None = resolve(node, rev).id
        chain = []
        while snapshot and (staged := node.spool.find(snapshot)):
            parent = staged.manifest.link.parent
            if not node.spool.hold(snapshot, parent, self._held):
                break
            self.pages.add_spooled(
                staged.manifest.writer, Packs(node.spool.objects(snapshot, parent), None, node.tables)
            )
            chain.append(staged.manifest)
            snapshot = parent
        if snapshot and chain:
            # A staged snapshot's pin on its base lasts as long as its folder is held.
            chain.append(node.snapshots.live(snapshot))
        elif snapshot:
            self._lease = Lease(node.handshake, snapshot, state_before.result())
            self._held.callback(self._lease.close)
            chain.append(self._lease.manifest)
        return chain

    def _read_state(self) -> tuple[State, str | None] | None:
        with suppress(Damaged):
            return self.node.handshake.read()
        return None

    def map(self, image: str) -> Map:
        if image not in self.manifest.images:
            has = ", ".join(map(repr, self.manifest.images))
            raise NotFound(f"snapshot {self.manifest.link.id} has no image {image!r}; it has {has}")
        if image not in self._maps:
            layers = []
            for manifest in self.chain:
                layers.append(manifest)
                if not manifest.images[image].over_parent:
                    break
            page_map = None
            for manifest in reversed(layers):
                page_map = Map(self.pages, manifest, image, page_map)
            if page_map:
                self._maps[image] = page_map
        return self._maps[image]

    def explain(self, error: Damaged) -> SnapstoreError:
        return self._lease.explain(error) if self._lease else error

    def close(self) -> None:
        self._held.close()


class Snapshot:
    """What `Store.open` returns. Close it, or use it in a `with`, to release its pin."""

    def __init__(self, view: View) -> None:
        self._view = view
        self.id = view.manifest.link.id

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._view.close()

    @property
    def info(self) -> SnapshotInfo:
        view = self._view
        if not view.staged:
            return describe(view.manifest)
        counts = {
            name: sum(len(some) for some, _ in planned(view.map(name).scan()))
            for name in view.manifest.images
        }
        return describe(view.manifest, counts)

    def image(self, name: str) -> Image:
        return Image(name, self._view.map(name), self._view.explain)

    def working_set(self) -> dict[str, Words]:
        """Return the page numbers last saved for this snapshot, or else for its nearest ancestor."""
        chain, images = self._view.chain, self._view.manifest.images
        candidates = [*(manifest.link.id for manifest in (*chain[:2], chain[-1])), *chain[-1].hints]
        found = first_working_set(self._view.node, list(dict.fromkeys(candidates)))
        return {name: inside(pages, images[name].size) for name, pages in found.items() if name in images}

    def save_working_set(self, pages: Mapping[str, Iterable[int]]) -> None:
        """Replace the hint of which pages a VM resumed from here will touch. Children inherit it."""
        numbers = {name: inside(some, self._view.map(name).size) for name, some in pages.items()}
        if sum(map(len, numbers.values())) > MAX_WORKING_SET_PAGES:
            raise InvalidInput(f"a working set has at most {MAX_WORKING_SET_PAGES} pages")
        self._view.node.objects.put(names.HINTS + self.id, encode_hint(numbers))

    def prefetch(
        self, pages: Mapping[str, Iterable[int]], arrived: Callable[[str, Words], None] | None = None
    ) -> None:
        """Bring pages from a bucket into the node's cache, in few, large, parallel requests.

        `arrived(image, page numbers)` is called on other threads for the pages of each request.
        """
        view, images = self._view, list(pages)
        try:
            maps = [(view.map(name), some) for name, some in pages.items()]
            found = view.node.objects.each(lambda pair: located(*pair), maps)
            numbers = joined(some for some, _ in found)
            ends = list(accumulate(len(some) for some, _ in found))

            def announce(places: Words) -> None:
                places = distinct(places)
                cuts = pairwise([0, *(bisect_left(places, end) for end in ends)])
                for image, (start, stop) in zip(images, cuts, strict=True):
                    if arrived and start < stop:
                        arrived(image, take(numbers, places[start:stop]))

            view.pages.prefetch(joined(some for _, some in found), count_up(0, len(numbers)), announce)
        except Damaged as error:
            raise view.explain(error) from None
