"""The ledger: what a collection found, so that the next reads only what has changed since."""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from snapstore.formats import fields, names
from snapstore.formats.snapshot import Manifest
from snapstore.limits import GIB

SUFFIX = ".ledger"
_MOST_TEXT_BYTES = GIB


class Summary(NamedTuple):
    """What gc needs of a snapshot, besides its maps."""

    writer: str
    parent: str | None
    depth: int
    hints: tuple[str, ...]

    @classmethod
    def of(cls, manifest: Manifest) -> "Summary":
        return cls(manifest.writer, manifest.link.parent, manifest.link.depth, manifest.hints)


class Holder(NamedTuple):
    """A branch."""

    ticket: str
    retained: frozenset[str]


class HintSummary(NamedTuple):
    size: int
    bundles: tuple[str, ...]


class Ledger(NamedTuple):
    """With an empty one, gc reads all that is alive."""

    snapshots: Mapping[str, Summary] = {}
    uses: Mapping[str, int] = {}
    """For each pack, how many roots and segments of those snapshots name it."""
    waste: Mapping[str, int] = {}
    """The most bytes that thinning could free, for the packs that may have any."""
    branches: Mapping[str, Holder] = {}
    hints: Mapping[str, HintSummary] = {}

    def encode(self) -> bytes:
        places: dict[str, int] = {}

        def numbered(ids: Iterable[str]) -> list[int]:
            return [places.setdefault(one, len(places)) for one in ids]

        numbered(self.snapshots)
        body = {
            "snapshots": [
                [it.writer, numbered(filter(None, [it.parent])), it.depth, numbered(it.hints)]
                for it in self.snapshots.values()
            ],
            "packs": {pack: [uses, self.waste.get(pack, 0)] for pack, uses in self.uses.items()},
            "branches": {
                name: [it.ticket, numbered(sorted(it.retained))] for name, it in self.branches.items()
            },
            "hints": dict(self.hints),
            "ids": list(places),
        }
        return zlib.compress(fields.dump(body), 1)

    @classmethod
    def decode(cls, body: bytes) -> "Ledger":
        try:
            found = fields.load(zlib.decompressobj().decompress(body, _MOST_TEXT_BYTES))
        except zlib.error as error:
            raise ValueError(error) from None
        ids = [fields.hex_id(one) for one in found["ids"]]

        def named(places: Any) -> tuple[str, ...]:
            return tuple(ids[fields.count(place)] for place in places)

        def items(key: str) -> Iterable[tuple[str, Any]]:
            return fields.typed(found[key], dict).items()

        return cls(
            {
                ids[place]: Summary(
                    fields.hex_id(writer, names.MARKER_DIGITS),
                    next(iter(named(parent)), None),
                    fields.count(depth),
                    named(hints),
                )
                for place, (writer, parent, depth, hints) in enumerate(found["snapshots"])
            },
            {fields.hex_id(pack): fields.count(uses) for pack, (uses, _) in items("packs")},
            {pack: fields.count(waste) for pack, (_, waste) in items("packs") if waste},
            {
                name: Holder(fields.typed(ticket, str), frozenset(named(retained)))
                for name, (ticket, retained) in items("branches")
            },
            {
                snapshot: HintSummary(fields.count(size), tuple(fields.typed(it, str) for it in bundles))
                for snapshot, (size, bundles) in items("hints")
            },
        )
