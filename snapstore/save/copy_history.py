"""Copying a snapshot together with the history that its branch retains, oldest first."""

from contextlib import closing
from functools import partial

from snapstore.formats.branch import Branch, Line
from snapstore.formats.snapshot import HistoryLink, Manifest, link_of
from snapstore.read.view import View
from snapstore.refs.branches import check_epoch
from snapstore.refs.moves import inherited_line
from snapstore.refs.node import ConnectedNode
from snapstore.refs.revs import Resolved
from snapstore.results import Progress
from snapstore.save.copy import copy, link_in


def copy_history(
    head: View, found: Resolved, target: ConnectedNode, name: str, progress: Progress | None
) -> int:
    """Return the bytes added. What the target's branch already retains is not read again."""
    source, new_bytes = head.node, 0
    links, retained = _history(source, found)
    branch = target.branches.read(name).branch
    check_epoch(name, branch, None)
    # For each snapshot, the target's line to it or, if it was forgotten, to its nearest retained ancestor.
    lines: dict[str | None, Line | None] = {
        link.id: Line.to(link.id, depth, line.holds)
        for line in branch.lines
        if line.holds
        for depth, link in target.snapshots.walk(line, line.holds[0][0])
        if line.retains(depth)
    }
    for link in links:
        if link.id in lines:
            continue
        existing = target.snapshots.read(link.id)[0]
        placed = link_of(existing) if existing else link_in(target, link)
        # An earlier copy without history has depth 0, and cannot be joined to its ancestors.
        lines[link.id] = ancestors = lines.get(link.parent) if placed.depth else None
        if link.id in retained and isinstance(source.snapshots.read(link.id)[0], Manifest):
            with closing(View(source, link.id)) as view:
                new_bytes += copy(view, target, name, progress, ancestors).new_bytes
            target.branches.retain_less(target.branches.read(name), partial(_without, ancestors, link.id))
            lines[link.id] = Line.to(link.id, placed.depth, ancestors.holds if ancestors else ())
        elif not existing:
            target.snapshots.fence(placed)  # Writes a stub, which joins the snapshots on either side of it.
    return new_bytes + copy(head, target, name, progress, lines.get(found.id)).new_bytes


def _history(source: ConnectedNode, found: Resolved) -> tuple[list[HistoryLink], set[str]]:
    """Return the history with parents before children, and which of it is retained."""
    lines = [inherited_line(source, found)]
    if found.branch and found.branch.head == found.id:
        lines[:0] = found.branch.abandoned
    shallowest = min(line.holds[0][0] for line in lines if line.holds)
    links: dict[str, HistoryLink] = {}
    retained = set()
    for line in lines:
        for depth, link in reversed(list(source.snapshots.walk(line, shallowest))):
            links[link.id] = link
            if line.retains(depth):
                retained.add(link.id)
    return list(links.values()), retained


def _without(continued: Line | None, head: str, branch: Branch) -> Branch:
    """A step over forgotten snapshots marks the line before it as abandoned, though `head` continues it."""
    if branch.head != head:
        return branch
    return branch._replace(abandoned=tuple(line for line in branch.abandoned if line != continued))
