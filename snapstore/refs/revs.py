"""From a REV as people type it to a snapshot."""

from typing import NamedTuple

from snapstore.errors import Damaged, InvalidInput, NotFound
from snapstore.formats import fields, names
from snapstore.formats.branch import Branch
from snapstore.refs.branches import Seen
from snapstore.refs.node import ConnectedNode

_SHORTEST_PREFIX = 4


class Resolved(NamedTuple):
    id: str
    branch: Branch | None
    """The stored branch through which it was found, if it was."""


def resolve(node: ConnectedNode, rev: str, seen: Seen | None = None) -> Resolved:
    """A full id is returned unchecked, which saves a request: whoever uses it reads it anyway.

    `seen` is the branch that it names, if that was read at a time when nothing was staged.
    """
    start, *steps = rev.split("~")
    if not start or not all(
        step == "" or (step.isascii() and step.isdigit() and len(step) < 10) for step in steps
    ):
        raise InvalidInput(f"{rev!r} is not a REV; write a branch or a snapshot id, then maybe ~N")
    snapshot, branch = _find(node, start, seen)
    for taken in range(sum(int(step or 1) for step in steps)):
        staged = node.spool.find(snapshot)
        try:
            link = staged.manifest.link if staged else node.snapshots.link(snapshot)
        except Damaged:
            if not taken and branch is None:
                node.snapshots.live(snapshot)
            raise
        if link.parent is None or not link.depth:
            raise NotFound(f"there is no {rev!r}: {start!r} has only {taken} ancestors")
        snapshot = link.parent
    return Resolved(snapshot, branch)


def _find(node: ConnectedNode, name: str, seen: Seen | None) -> Resolved:
    if names.is_id(name.lower()):
        return Resolved(name.lower(), None)
    names.check_branch(name)
    # The spool comes first: a flush moves the branch before it retires its entry.
    if staged := node.spool.entries(name):
        return Resolved(staged[-1].id, None)
    branch = (seen or node.branches.read(name)).branch
    if branch.line:
        return Resolved(branch.line.head, branch)
    return Resolved(complete_id(node, name), None)


def complete_id(node: ConnectedNode, name: str) -> str:
    """For a name that is no branch's."""
    matches = []
    if _SHORTEST_PREFIX <= len(name) < names.ID_DIGITS and fields.is_hex(prefix := name.lower()):
        spooled = [entry.id for entry in node.spool.entries() if entry.id.startswith(prefix)]
        matches = sorted({*spooled, *node.snapshots.ids(prefix, stubs=True)})
    if len(matches) > 1:
        raise InvalidInput(f"{name!r} is ambiguous: it starts {', '.join(matches[:5])}")
    if not matches:
        raise NotFound(f"there is no branch or snapshot {name!r}")
    return matches[0]
