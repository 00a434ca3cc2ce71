"""Snapshots, and the stubs that forgotten ones leave."""

import struct
from typing import NamedTuple

from snapstore.formats import fields, names
from snapstore.formats.guide import Guide, decode_guide
from snapstore.limits import MAX_IMAGE_BYTES, MAX_IMAGES

_STUB = struct.Struct("<c8s16sQQ")
STUB_BYTES = _STUB.size
"""Every stub has this size and every snapshot is longer, so a listing tells them apart."""

MOST_HINTS = 3


class Link(NamedTuple):
    """A snapshot's place in history, which is all that its stub keeps."""

    id: str
    parent: str | None
    depth: int
    """How many ancestors it has in this store. A copy may name a parent and still have none."""
    time: float

    def encode_stub(self, nonce: bytes) -> bytes:
        parent = bytes.fromhex(self.parent or "")
        return _STUB.pack(b"-", nonce, parent, self.depth, fields.milliseconds(self.time))


class ImageMap(NamedTuple):
    size: int
    stored_pages: int
    root: bytes
    """The locations of the pages that hold the map's segments, as runs."""
    over_parent: bool = False
    """Only in the spool: what the map leaves out is the parent's, not zeros."""


class Manifest(NamedTuple):
    """The stored form of a snapshot."""

    link: Link
    writer: str
    """The marker under which it was written. A stub can be replaced, under another marker."""
    branch: str
    labels: dict[str, str]
    hints: tuple[str, ...]
    """Ancestors whose working set it inherits, the best first."""
    images: dict[str, ImageMap]
    guide: Guide | None = None

    def encode(self) -> bytes:
        head = {
            "parent": self.link.parent,
            "depth": self.link.depth,
            "time": fields.milliseconds(self.link.time),
            "writer": self.writer,
            "branch": self.branch,
            "labels": self.labels,
            "hints": self.hints,
            "images": [
                [name, image.size, image.stored_pages, len(image.root), image.over_parent]
                for name, image in self.images.items()
            ],
        }
        roots = (image.root for image in self.images.values())
        return b"".join((fields.dump(head), b"\n", *roots, self.guide.encode() if self.guide else b""))


def decode_snapshot(snapshot_id: str, body: bytes) -> Manifest | Link:
    if len(body) == STUB_BYTES and body.startswith(b"-"):
        _, _, parent, depth, time = _STUB.unpack(body)
        return Link(
            snapshot_id, parent.hex() if any(parent) else None, fields.count(depth), fields.seconds(time)
        )
    text, _, roots = body.partition(b"\n")
    head = fields.load(text)
    if (
        len(fields.typed(head["images"], list)) > MAX_IMAGES
        or len(fields.typed(head["hints"], list)) > MOST_HINTS
    ):
        raise ValueError("it names too many images or hints")
    images = {}
    for name, size, stored_pages, root_bytes, over_parent in head["images"]:
        root, roots = roots[: fields.count(root_bytes, len(roots))], roots[root_bytes:]
        images[names.check_image(fields.typed(name, str))] = ImageMap(
            fields.count(size, MAX_IMAGE_BYTES),
            fields.count(stored_pages),
            root,
            fields.typed(over_parent, bool),
        )
    return Manifest(
        Link(
            snapshot_id,
            fields.optional_id(head["parent"]),
            fields.count(head["depth"]),
            fields.seconds(head["time"]),
        ),
        fields.hex_id(head["writer"], names.MARKER_DIGITS),
        names.check_branch(fields.typed(head["branch"], str)),
        {key: fields.typed(value, str) for key, value in fields.typed(head["labels"], dict).items()},
        tuple(map(fields.hex_id, head["hints"])),
        images,
        decode_guide(roots),
    )


def link_of(found: Manifest | Link) -> Link:
    return found.link if isinstance(found, Manifest) else found
