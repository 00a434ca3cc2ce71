"""Giving a pack another data object, for thinning and for repair."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from snapstore.backends.objects import decoded
from snapstore.errors import Conflict, Damaged
from snapstore.formats import names
from snapstore.formats.frames import STORE_LEVEL, FrameCodec, frame_sizes, seal_frames
from snapstore.formats.table import Table, encode_table, renew_table
from snapstore.kernel.buffers import Bytes
from snapstore.kernel.locations import PACK_SHIFT, count_up, set_bits
from snapstore.limits import ID_BYTES
from snapstore.read.pages import Pages
from snapstore.refs.node import Node


def rewrite(
    node: Node,
    old: Table,
    version: str | None,
    live: int,
    thinned: int,
    parts: Iterable[tuple[int, Bytes | None]],
) -> int:
    """Store the `live` slots anew, from (page count, pages or None if lost). Return the new size.

    `version` must have been read before this call, so that `drop_strays` can make the swap fail.
    """
    generation = node.host.random(8).hex()
    codec = FrameCodec(node.objects.sealer, names.data_name(old.pack, generation))
    frames: list[bytes] = []
    frame_pages: list[int] = []
    for count, pages in parts:
        sizes = frame_sizes(count)
        frames += (
            [b""] * len(sizes)
            if pages is None
            else seal_frames(codec, len(frames), memoryview(pages), STORE_LEVEL)
        )
        frame_pages += sizes
    ids = bytearray(live.bit_count() * ID_BYTES)
    old.slots.spread_ids(set_bits(live), count_up(0, live.bit_count()), ids)
    body = encode_table(
        generation, node.host.random(8), thinned, live, frame_pages, list(map(len, frames)), ids
    )
    data = [node.objects.sealer.header, *frames]
    node.backend.put(codec.name, data)
    # After a conflict the new object is left alone: the swap may have landed, its reply lost.
    node.objects.swap(names.PACKS + old.pack, body, version)
    node.backend.delete(old.data_name)
    return sum(map(len, data)) + len(body) + node.objects.sealer.overhead_bytes


def _read(node: Node, pack: str) -> tuple[Table, bytes, str]:
    name = names.PACKS + pack
    body, version = node.objects.read(name, bytes)
    if body is None or version is None:
        raise Damaged(name, "it is missing")
    return decoded(name, partial(Table, pack), body), body, version


def thin(node: Node, pages: Pages, pack: str, needed: int, epoch: int) -> int | None:
    """Drop the slots that the collection of `epoch` doomed. Return the bytes freed, or None if it failed.

    A failure is safe: the catalogue keeps saves away from the pack, and the next collection tries again.
    """
    with suppress(Conflict, Damaged):
        table, body, version = _read(node, pack)
        if table.thinned >= epoch or needed & ~table.live:
            return None
        if needed == table.live:
            node.objects.swap(names.PACKS + pack, renew_table(body, node.host.random(8), epoch), version)
            return 0
        kept = pages.read(set_bits(needed, pages.numbers.number(pack) << PACK_SHIFT), "background")
        before = table.offsets[-1] + len(body) + node.objects.sealer.overhead_bytes
        return before - rewrite(node, table, version, needed, epoch, [(needed.bit_count(), kept)])
    return None


def drop_strays(node: Node, pack: str, listed: Iterable[str]) -> list[str]:
    """Delete those listed data objects that the pack's table does not name, and return them."""
    with suppress(Conflict, Damaged):
        table, body, version = _read(node, pack)
        # One of them may belong to a stalled rewrite, which must not go on to name it.
        node.objects.swap(names.PACKS + pack, renew_table(body, node.host.random(8)), version)
        strays = [name for name in listed if name != table.data_name]
        for name in strays:
            node.backend.delete(name)
        return strays
    return []
