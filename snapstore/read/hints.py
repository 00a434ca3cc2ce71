"""Finding a snapshot's working set without walking its history."""

from collections.abc import Sequence

from snapstore.errors import Damaged
from snapstore.formats import names
from snapstore.formats.hint import decode_hint
from snapstore.formats.snapshot import MOST_HINTS, Manifest
from snapstore.kernel.buffers import Words
from snapstore.refs.node import Node


def first_working_set(node: Node, snapshots: Sequence[str]) -> dict[str, Words]:
    def read(snapshot: str) -> dict[str, Words] | None:
        try:
            return node.objects.read(names.HINTS + snapshot, decode_hint)[0]
        except Damaged:
            return None  # Going without costs only time.

    return next((found for found in node.objects.each(read, snapshots) if found is not None), {})


def inherited_hints(node: Node, parent: Manifest) -> tuple[str, ...]:
    """Name a child's two nearest ancestors, and the nearest beyond them that has a working set.

    The two are named unseen, since a working set is often saved after the next checkpoint.
    """
    hints = (parent.link.id, *parent.hints)
    if len(hints) <= MOST_HINTS:
        return hints
    *near, leaving, beyond = hints
    return (*near, leaving if node.objects.exists(names.HINTS + leaving) else beyond)
