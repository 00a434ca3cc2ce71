"""Copying a snapshot to another store. Page ids are keyed by store, so pages are hashed again."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from functools import partial

from snapstore.errors import NotFound
from snapstore.formats.branch import Branch, Line
from snapstore.formats.snapshot import HistoryLink, Manifest, link_of
from snapstore.kernel.buffers import Words
from snapstore.read.compare import changed_pages
from snapstore.read.image import planned
from snapstore.read.maps import Map
from snapstore.read.snapshot import Snapshot
from snapstore.read.view import View
from snapstore.refs.branches import Aborted, check_epoch
from snapstore.refs.handshake import until_not_aborted
from snapstore.refs.node import ConnectedNode
from snapstore.results import Progress
from snapstore.save.publish import Draft, Written, publish
from snapstore.save.sources import MapSource, Source

_PREFETCH_PAGES = 1 << 15


def link_in(target: ConnectedNode, link: HistoryLink) -> HistoryLink:
    """The snapshot's place in the target, where its depth counts only the ancestors that are there."""
    parent = target.snapshots.read(link.parent)[0] if link.parent else None
    return link._replace(depth=link_of(parent).depth + 1 if parent else 0, skips=())


def copy(
    view: View, target: ConnectedNode, name: str, progress: Progress | None, ancestors: Line | None = None
) -> Written:
    """Make the snapshot the branch's head. Its line also retains what `ancestors` does."""

    def allow(branch: Branch) -> None:
        check_epoch(name, branch, None)

    def confirm(branch: Branch) -> Branch:
        if branch.head != view.manifest.link.id:
            raise Aborted(f"branch {name!r} changed during the copy; run it again")
        return branch

    def attempt() -> Written:
        seen = target.branches.read(name)
        link = view.manifest.link
        if seen.branch.head == link.id:
            # Swapped all the same, so that a delete which timed out cannot land after this copy.
            target.branches.update(seen, confirm, fenced=True)
            return Written()
        allow(seen.branch)
        link = link_in(target, link)
        with ExitStack() as stack:
            # If the source has the target's head too, only what changed since is read.
            shared = None
            if seen.branch.head:
                with suppress(NotFound):
                    shared = stack.enter_context(closing(View(view.node, seen.branch.head, view.pages)))
            base = shared.manifest.link.id if shared else None
            draft = Draft(link, view.manifest.labels, base, partial(_sources, view, shared), ancestors)
            return publish(target, seen, draft, allow, progress, may_exist=True)

    written = until_not_aborted(attempt)
    if working_set := Snapshot(view).working_set():
        with Snapshot(View(target, view.manifest.link.id)) as copied:
            copied.save_working_set(working_set)
    return written


def _sources(view: View, shared: View | None, _: Manifest | None) -> dict[str, Source]:
    sources: dict[str, Source] = {}
    for name, image in view.manifest.images.items():
        old = shared.manifest.images.get(name) if shared else None
        page_map = view.map(name)
        if shared and old and old.size == image.size:
            sources[name] = MapSource(
                page_map, partial(changed_pages, shared.map(name), page_map), is_delta=True
            )
        else:
            sources[name] = MapSource(page_map, partial(_stored_pages, page_map), is_delta=False)
    return sources


def _stored_pages(page_map: Map) -> Iterator[Words]:
    for numbers, _ in planned(page_map.scan()):
        yield from (numbers[at : at + _PREFETCH_PAGES] for at in range(0, len(numbers), _PREFETCH_PAGES))
