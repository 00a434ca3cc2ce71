"""A snapshot's guide: what a cold reader can request at once, instead of finding it out step by step.

It is advice. A reader checks all that it fetches, so a guide that has gone stale costs only time.
"""

import struct
from typing import NamedTuple

MOST_PACKS = 64

_HEAD = struct.Struct("<qBB")
_PACK = struct.Struct("<16sH")
_RANGE = struct.Struct("<B8sII")


class MapRange(NamedTuple):
    """The bytes of a pack's data object that hold map pages."""

    generation: str
    start: int
    stop: int


class Guide(NamedTuple):
    packs: dict[str, int]
    """About how many pages the snapshot has in each pack, the most recently written first."""
    maps: dict[str, MapRange]
    """For some of those packs."""
    credit_bytes: int = 0
    """What its descendants may still spend on merging packs."""

    def encode(self) -> bytes:
        places = {pack: place for place, pack in enumerate(self.packs)}
        return b"".join(
            (
                _HEAD.pack(self.credit_bytes, len(self.packs), len(self.maps)),
                *(_PACK.pack(bytes.fromhex(pack), min(pages, 0xFFFF)) for pack, pages in self.packs.items()),
                *(
                    _RANGE.pack(places[pack], bytes.fromhex(found.generation), found.start, found.stop)
                    for pack, found in self.maps.items()
                ),
            )
        )


def decode_guide(body: bytes) -> Guide | None:
    """Return None for no bytes. Bytes past the guide are left to later formats."""
    if not body:
        return None
    try:
        credit_bytes, pack_count, range_count = _HEAD.unpack_from(body)
        packs = [_PACK.unpack_from(body, _HEAD.size + n * _PACK.size) for n in range(pack_count)]
        ranges_at = _HEAD.size + pack_count * _PACK.size
        ranges = [_RANGE.unpack_from(body, ranges_at + n * _RANGE.size) for n in range(range_count)]
    except struct.error:
        raise ValueError("its guide is cut short") from None
    maps = {packs[at][0].hex(): MapRange(generation.hex(), *span) for at, generation, *span in ranges}
    return Guide({pack.hex(): pages for pack, pages in packs}, maps, credit_bytes)
