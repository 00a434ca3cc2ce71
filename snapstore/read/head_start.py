"""Requests that an open makes on speculation, while its pin is still being checked.

All that they fetch is immutable and is checked when it is used. No page is served until the pin holds.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from snapstore.errors import SnapstoreError
from snapstore.formats import names
from snapstore.formats.guide import Guide, MapRange
from snapstore.formats.hint import Hint
from snapstore.formats.snapshot import Manifest
from snapstore.host import Job
from snapstore.read.bundles import PARTS_AHEAD, in_turn
from snapstore.read.hints import first_hint, hint_holders, read_hint
from snapstore.read.pages import Pages
from snapstore.refs.node import Node

_LARGE_PACK_PAGES = 1024
_NEWEST_PACKS = 2


class HeadStart:
    def __init__(self, node: Node, pages: Pages, *, with_hint: bool) -> None:
        self._node = node
        self._pages = pages
        self._with_hint = with_hint
        self._own: Job[Hint | None] | None = None
        self._hint: Hint | None = None
        self._thread: threading.Thread | None = None
        self.has_own_hint = False

    def after_resolving(self, snapshot: str) -> None:
        if self._with_hint:
            self._own = self._node.objects.start(partial(read_hint, self._node, snapshot))

    def after_reading(self, chain: Sequence[Manifest]) -> None:
        if self._with_hint:
            self._pages.bundles.settled.clear()
        self._thread = threading.Thread(target=self._run, args=(chain,), name="head-start", daemon=True)
        self._thread.start()

    def take_hint(self) -> Hint | None:
        """Return the hint that it found, once: a later caller should see any that was saved since."""
        if self._thread:
            self._thread.join()
        hint, self._hint = self._hint, None
        return hint

    def _run(self, chain: Sequence[Manifest]) -> None:
        bundles = self._pages.bundles
        try:
            with suppress(SnapstoreError):
                hint = self._own.result() if self._own else None
                self.has_own_hint = hint is not None
                self._fetch_bundles(hint)
                if chain[-1].guide:
                    self._follow(chain[-1].guide, bundled=bool(hint and hint.bundles))
                if self._with_hint and hint is None:
                    hint = first_hint(self._node, hint_holders(chain)[1:])
                    self._fetch_bundles(hint)
                self._hint = hint
                if hint:
                    bundles.use(hint.bundles)
        finally:
            bundles.settled.set()

    def _fetch_bundles(self, hint: Hint | None) -> None:
        bundles = self._pages.bundles.named(hint.bundles) if hint else []
        parts = in_turn([(bundle, part) for bundle in bundles for part in range(bundle.part_count)])
        for bundle, part in parts[:PARTS_AHEAD]:
            self._start(bundle.bring, part)

    def _follow(self, guide: Guide, *, bundled: bool) -> None:
        """A snapshot's own bundles hold its maps, and what it needs of its small packs."""
        pages = self._pages
        for place, (pack, count) in enumerate(guide.packs.items()):
            if bundled and count < _LARGE_PACK_PAGES and place >= _NEWEST_PACKS:
                continue
            if (
                pack in guide.maps
                and not (bundled and count >= _LARGE_PACK_PAGES)
                and not pages.store.local_table(pack)
            ):
                self._start(self._fetch_maps, pack, guide.maps[pack])
            self._start(pages.introduce, pages.numbers.number(pack))

    def _fetch_maps(self, pack: str, found: MapRange) -> None:
        self._pages.store.fetch(names.data_name(pack, found.generation), found.start, found.stop)

    def _start(self, request: Callable[..., object], *arguments: object) -> None:
        """Nobody asks for the result. Whoever needs these bytes meets any failure again."""
        self._node.host.submit("transfer", request, *arguments)
