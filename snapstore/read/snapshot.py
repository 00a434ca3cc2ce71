"""An open snapshot: pinned, and read as it is needed."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Self

from snapstore.errors import Damaged, InvalidInput
from snapstore.formats import names
from snapstore.formats.hint import BundleName, Hint
from snapstore.formats.snapshot import Manifest
from snapstore.host import abandon
from snapstore.kernel.buffers import Words
from snapstore.kernel.locations import count_up, distinct, joined, packs_of, take, without, words
from snapstore.limits import MAX_WORKING_SET_PAGES, PAGE, page_count
from snapstore.read.bundles import PARTS_AHEAD, in_turn
from snapstore.read.hints import first_hint, hint_holders
from snapstore.read.image import Image, inside, located, planned
from snapstore.read.view import View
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


class Snapshot:
    """What `Store.open` returns. Close it, or use it in a `with`, to release its pin."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._bundles: Sequence[BundleName] | None = None
        """Those of the hint that was last read."""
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
        view, images = self._view, self._view.manifest.images
        hint = view.head_start.take_hint() if view.head_start else None
        hint = hint or first_hint(view.node, hint_holders(view.chain))
        self._bundles = hint.bundles
        return {
            name: inside(pages, images[name].size) for name, pages in hint.pages.items() if name in images
        }

    def save_working_set(self, pages: Mapping[str, Iterable[int]]) -> None:
        """Replace the hint of which pages a VM resumed from here will touch. Children inherit it.

        Give each image's pages in the order in which they are needed. If they lie scattered, they are also
        stored again together, in that order.
        """
        from snapstore.read.bundling import bundle

        view = self._view
        given = {name: list(dict.fromkeys(some)) for name, some in pages.items()}
        numbers = {name: inside(some, view.map(name).size) for name, some in given.items()}
        if sum(map(len, numbers.values())) > MAX_WORKING_SET_PAGES:
            raise InvalidInput(f"a working set has at most {MAX_WORKING_SET_PAGES} pages")
        ends = {name: page_count(view.map(name).size) for name in given}
        in_order = {name: words(page for page in some if page < ends[name]) for name, some in given.items()}
        if self._bundles is None:
            self.working_set()
        bundles: Sequence[BundleName] = ()
        with suppress(Damaged):  # `verify` and the reader of such a page will say so.
            bundles = bundle(view, in_order, self._bundles or ())
        view.node.objects.put(names.HINTS + self.id, Hint(numbers, bundles).encode())
        self._bundles = bundles

    def prefetch(
        self, pages: Mapping[str, Iterable[int]], arrived: Callable[[str, Words], None] | None = None
    ) -> None:
        """Bring pages from a bucket into the node's cache, in few, large, parallel requests.

        `arrived(image, page numbers)` is called on other threads for the pages of each request.
        """
        view, images = self._view, list(pages)
        try:
            view.pages.bundles.use(self._bundles or ())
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

            locations = joined(some for _, some in found)
            if view.node.backend.remote:
                self._bring(locations, announce)
            else:
                for number in packs_of(without(locations, view.pages.reader.copies(locations))):
                    view.pages.introduce(number)
        except Damaged as error:
            raise view.explain(error) from None

    def _bring(self, locations: Words, announce: Callable[[Words], None]) -> None:
        """Take from bundles what they hold, and the rest from packs at the same time."""
        pages, host = self._view.pages, self._view.node.host
        places = count_up(0, len(locations))
        parts = {(bundle, part): some for bundle, part, some in pages.bundles.parts(locations, places)}
        copies, refused = pages.reader.copies(locations), words()

        def from_bundles() -> None:
            order = in_turn(list(parts))
            for key, _ in zip(
                order, host.map("transfer", lambda it: it[0].bring(it[1]), order, PARTS_AHEAD), strict=True
            ):
                (announce if key[0].open() else refused.extend)(parts[key])

        job = host.submit("demand", from_bundles)
        try:
            pages.prefetch(without(locations, copies), without(places, copies), announce)
            job.result()
        finally:
            abandon([job])
        pages.prefetch(take(locations, refused), refused, announce)


def view_of(snapshot: Snapshot) -> View:
    """For the engine's own servers. It is no method, since those are promised to callers."""
    return snapshot._view
