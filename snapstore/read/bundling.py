"""Writing a bundle for a working set, where its pages would otherwise be costly to fetch."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, takewhile

from snapstore.errors import Damaged
from snapstore.formats import names
from snapstore.formats.bundle import encode_index
from snapstore.formats.frames import BUNDLE_LEVEL, FrameCodec, seal_frames
from snapstore.formats.guide import MOST_PACKS
from snapstore.formats.hint import MOST_BUNDLES, BundleName
from snapstore.host import Pool
from snapstore.kernel.buffers import Words
from snapstore.kernel.locations import (
    count_up,
    groups,
    joined,
    keep_stored,
    packs_of,
    sort,
    words,
)
from snapstore.limits import FRAME_PAGES, KIB, MAX_BUNDLE_PAGES, MIB, PAGE, SEGMENT_SHIFT
from snapstore.read.maps import Map
from snapstore.read.pages import Pages, plan
from snapstore.read.view import View

_REQUEST_BYTES = 96 * KIB
"""A request costs about as much time as fetching this much more."""
_TOLERATED_BYTES = 2 * MIB
_CHECKPOINTS_BETWEEN = 32
_MOST_MAP_PAGES = 1024
_BATCH_PAGES = 1024
_FIRST_PART_BYTES = 96 * KIB
_PART_BYTES = MIB
_MOST_PARTS = 64


def is_scattered(pages: Pages, locations: Words) -> bool:
    """Say whether fetching these pages from their packs costs much more than their own bytes."""
    excess_bytes = _REQUEST_BYTES * len(packs_of(locations))  # Each pack's table is a request too.
    tolerated_bytes = max(_TOLERATED_BYTES, len(locations) * PAGE // 16)
    if excess_bytes <= tolerated_bytes:
        pool: Pool | None = "transfer" if pages.store.remote else None
        for span in pages.spans(locations[:], locations[:], pool, as_if_remote=True):
            frames, offsets = plan(span.table, span.locations)[0], span.table.offsets
            held = sum(span.table.frame_pages[frames[0] : frames[-1] + 1])
            unwanted_share = 1 - len(groups(span.locations, 0)) / held
            excess_bytes += _REQUEST_BYTES + int(
                unwanted_share * (offsets[frames[-1] + 1] - offsets[frames[0]])
            )
    return excess_bytes > tolerated_bytes


def bundle(
    view: View,
    touched: Mapping[str, Words],
    inherited: Sequence[BundleName],
) -> list[BundleName]:
    """Return the bundles for a working set: those inherited that still serve, and maybe a new one."""
    if not any(touched.values()):
        return []
    pages = view.pages
    hot = _hot_locations(pages, {name: view.map(name) for name in view.manifest.images}, touched)
    kept, missing = [], dict.fromkeys(hot)
    for old in (usable := pages.bundles.use(inherited)):
        held = opened[0].originals if (opened := old.open()) else words()
        if held and 2 * sum(location in missing for location in held) >= len(held):
            kept.append((old.named, held))
    if kept and _is_recent(view, usable[-1].named):
        return [old.named for old in usable]
    full = sum(len(held) == MAX_BUNDLE_PAGES for _, held in kept) == MOST_BUNDLES
    if full or not is_scattered(pages, _without(hot, kept)):
        return [named for named, _ in kept]
    del kept[MOST_BUNDLES - 1 :]
    new = _write(view, _without(hot, kept)[:MAX_BUNDLE_PAGES], _outlines(view, [named for named, _ in kept]))
    return [*(named for named, _ in kept), new]


def _is_recent(view: View, named: BundleName) -> bool:
    """A guest that is often resumed would otherwise store its hot pages again after every few checkpoints."""
    with suppress(Damaged):
        written_at = view.node.snapshots.link(str(names.id_in(named.name))).depth
        return 0 < view.manifest.link.depth - written_at < _CHECKPOINTS_BETWEEN
    return False


def _without(locations: Words, bundles: Sequence[tuple[BundleName, Words]]) -> Words:
    held = set(joined(some for _, some in bundles))
    return words(location for location in locations if location not in held)


def _hot_locations(pages: Pages, maps: Mapping[str, Map], touched: Mapping[str, Words]) -> Words:
    """Return map pages, then the touched pages in order, each location once."""
    map_pages = joined(
        page_map.window(index) for page_map in maps.values() for index in page_map.own_occupied()
    )
    if len(map_pages) > _MOST_MAP_PAGES:
        map_pages = joined(
            maps[name].window(index)
            for name, some in touched.items()
            for index in groups(words(sorted(some)), SEGMENT_SHIFT)
        )
    locations, moments = words(), words()
    for name, in_order in touched.items():
        numbers, ranks = in_order[:], count_up(0, len(in_order))
        sort(numbers, ranks)
        locations += maps[name].locate(numbers)
        # Each image has an order of its own, so they are taken to run side by side.
        moments += words((rank << 32) // len(ranks) for rank in ranks)
    keep_stored(locations, moments)
    sort(moments, locations)
    return pages.unstaged(words(dict.fromkeys(map_pages + locations)))


def _outlines(view: View, others: Sequence[BundleName]) -> dict[str, bytes]:
    """Return those of the snapshot's packs that the other bundles lack."""
    pages, guide = view.pages, view.chain[-1].guide
    if guide:
        packs = list(guide.packs)
    else:
        packs = list(map(pages.numbers.pack, range(1, min(len(pages.numbers), MOST_PACKS) + 1)))
    known = {
        pack for it in pages.bundles.named(others) if (opened := it.open()) for pack in opened[0].outlines
    }

    def outline(pack: str) -> bytes:
        with suppress(Damaged):
            return (
                pages.store.local_table(pack) or pages.bundles.outline(pack) or pages.store.table(pack)
            ).outline
        return b""

    packs = [pack for pack in packs if pack not in known]
    return {
        pack: found
        for pack, found in zip(packs, view.node.objects.each(outline, packs), strict=True)
        if found
    }


def _write(view: View, originals: Words, outlines: Mapping[str, bytes]) -> BundleName:
    node, pages = view.node, view.pages
    name = names.bundle_name(view.manifest.link.id, node.host.random(16).hex())
    codec = FrameCodec(node.objects.sealer, name)
    frames: list[bytes] = []
    for at in range(0, len(originals), _BATCH_PAGES):
        data = pages.read(originals[at : at + _BATCH_PAGES], "background", keep=False)
        frames += seal_frames(codec, at // FRAME_PAGES, memoryview(data), BUNDLE_LEVEL)
    index = node.objects.sealer.seal(
        name, encode_index(pages.numbers, originals, list(map(len, frames)), outlines)
    )
    node.backend.put(name, [index, *frames])
    if node.object_cache:
        node.object_cache.write(name, [index, *frames])
    roots = set(joined(view.map(image).root for image in view.manifest.images))
    map_frames = -(-len(list(takewhile(roots.__contains__, originals))) // FRAME_PAGES)
    return BundleName(name, _part_ends(list(accumulate(map(len, frames), initial=len(index))), map_frames))


def _part_ends(offsets: Sequence[int], map_frames: int) -> tuple[int, ...]:
    """The first part has all the maps. The next are short, so that the VM can start early."""
    ends, step = [offsets[0]], _FIRST_PART_BYTES
    while ends[-1] < offsets[-1]:
        frames = max(map_frames, bisect_left(offsets, ends[-1] + step))
        ends.append(offsets[min(frames, len(offsets) - 1)])
        step = min(step * 3 // 2, max(_PART_BYTES, offsets[-1] // _MOST_PARTS))
    return tuple(ends)
