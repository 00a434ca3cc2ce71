"""Releasing parts of a branch's history."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial

from snapstore.errors import Conflict, Damaged, InvalidInput, NotFound
from snapstore.formats.branch import Branch, Line
from snapstore.formats.holds import intersect, merge_holds, subtract
from snapstore.formats.snapshot import HistoryLink
from snapstore.refs.branches import check_epoch, line_of
from snapstore.refs.history import newest_first
from snapstore.refs.node import ConnectedNode
from snapstore.refs.remembered import Remembered


def _with_lines(node: ConnectedNode, branch: Branch, lines: Sequence[Line]) -> Branch:
    """Set the branch's lines, each in its old place. An abandoned line goes once it adds nothing."""
    main, ancestor = lines[0], node.snapshots.ancestor
    by_deepest: dict[str | None, Line] = {}
    abandoned = []
    for line, before in zip(lines[1:], branch.abandoned, strict=False):
        if not line.holds:
            continue
        if (depth := line.holds[-1][1]) != before.holds[-1][1]:
            deepest = ancestor(line.head, line.depth, depth)
            other = main if deepest == ancestor(main.head, main.depth, depth) else by_deepest.get(deepest)
            if deepest and other and not subtract(line.holds, other.holds):
                continue
            by_deepest[deepest] = line
        abandoned.append(line)
    return branch._replace(line=main, abandoned=tuple(abandoned))


def forget(
    node: ConnectedNode,
    name: str,
    keep_last: int | None,
    keep_within_s: float | None,
    keep: Collection[str],
    epoch: int | None,
) -> list[str]:
    if keep_last is None and keep_within_s is None and not keep:
        raise InvalidInput("forget needs to be told what to keep: a number of snapshots, or an age")
    if keep_last is not None and keep_last < 0:
        raise InvalidInput(f"cannot keep the last {keep_last} snapshots")
    released: list[str] = []

    def change(branch: Branch) -> Branch:
        head = line_of(name, branch).head
        check_epoch(name, branch, epoch)
        only_head = (keep_last or 1) == 1 and keep_within_s is None and not keep
        try:
            stretches = node.snapshots.spread(branch.lines)
        except Damaged:
            if not only_head:
                raise
            # The way out of a history that cannot be read.
            return _with_lines(node, branch, [Line.to(head, branch.lines[0].depth)])
        links = {link.id: link for stretch in stretches for _, link in stretch.steps}
        # The head counts first even when a rollback has made it older than what was abandoned.
        ordered = [head, *(link.id for link in newest_first(links) if link.id != head)]
        kept = {head, *keep, *ordered[: keep_last or 0]}
        if keep_within_s is not None:
            kept |= {link.id for link in links.values() if link.time >= node.host.time() - keep_within_s}
        released[:] = [snapshot for snapshot in ordered if snapshot not in kept]
        lines: list[Line] = []
        for line, (steps, joins, shared) in zip(branch.lines, stretches, strict=True):
            own = [(depth, depth) for depth, link in steps if link.id in kept]
            inherited = intersect(shared, lines[joins].holds) if shared else ()
            lines.append(line._replace(holds=merge_holds([*own, *inherited], line.depth)))
        return _with_lines(node, branch, lines)

    node.branches.retain_less(node.branches.read(name), change)
    return released


def _without(node: ConnectedNode, lines: Sequence[Line], link: HistoryLink) -> tuple[Line, ...]:
    return tuple(
        line.without(link.depth)
        if line.retains(link.depth) and node.snapshots.ancestor(line.head, line.depth, link.depth) == link.id
        else line
        for line in lines
    )


def drop(
    node: ConnectedNode,
    name: str,
    snapshots: Collection[str],
    epoch: int | None,
    deferring: Remembered | None,
) -> list[str]:
    """Release just these, at a cost that does not grow with what the branch retains.

    Given what its owner remembers, change only that. The owner's next save then writes it.
    """
    released: list[str] = []

    def link_of(snapshot: str) -> HistoryLink | None:
        with suppress(Damaged):
            return node.snapshots.link(snapshot)
        node.snapshots.read(snapshot)  # This raises for one that is damaged, and not for one that never was.
        return None

    links = [link for link in node.objects.each(link_of, snapshots) if link]

    def change(branch: Branch) -> Branch:
        head, lines = line_of(name, branch).head, branch.lines
        check_epoch(name, branch, epoch)
        released.clear()
        for link in links:
            if link.id != head and (fewer := _without(node, lines, link)) != lines:
                released.append(link.id)
                lines = fewer
        return _with_lines(node, branch, lines)

    if deferring:
        node.branches.owned.put(name, change(deferring.branch), deferring.version, deferring.own_saves)
    else:
        node.branches.retain_less(node.branches.read(name), change)
    return released


def delete_snapshot(node: ConnectedNode, snapshot: str, epoch: int | None) -> None:
    """Have every branch release one snapshot."""
    link = node.snapshots.live(snapshot).link
    if node.pins.lasting(snapshot):
        raise Conflict(f"snapshot {snapshot} is pinned; unpin it first")

    def without_it(name: str, branch: Branch) -> Branch:
        if branch.head == snapshot:
            raise Conflict(f"snapshot {snapshot} is the head of branch {name!r}; roll that back or delete it")
        lines = _without(node, branch.lines, link)
        if lines == branch.lines:
            return branch
        check_epoch(name, branch, epoch if branch.owner is not None else None)
        return _with_lines(node, branch, lines)

    # Every refusal comes before the first change.
    holders = [seen for seen in node.branches.all() if without_it(seen.name, seen.branch) != seen.branch]
    if not holders:
        raise NotFound(f"no branch holds snapshot {snapshot}; the next gc removes it")
    for seen in holders:
        node.branches.retain_less(seen, partial(without_it, seen.name))
