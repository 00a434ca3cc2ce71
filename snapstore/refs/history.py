"""Reading a branch's history, and releasing parts of it."""

from collections.abc import Collection, Iterable, Iterator
from functools import partial
from itertools import islice

from snapstore.errors import Conflict, Damaged, InvalidInput, NotFound
from snapstore.formats.branch import Branch, Line, merge_holds
from snapstore.formats.snapshot import Link, Manifest
from snapstore.local.spool import Staged
from snapstore.refs.branches import Seen, check_epoch, line_of
from snapstore.refs.node import Node
from snapstore.results import BranchInfo, LogEntry


def describe_branches(stored: Iterable[Seen], staged: Iterable[Staged]) -> list[BranchInfo]:
    found = {
        name: BranchInfo(name, branch.head, branch.time, branch.owner, branch.epoch, False)
        for name, branch, _ in stored
        if branch.line
    }
    for entry in staged:
        name = entry.manifest.branch
        before = found.get(name, BranchInfo(name, None, 0, None, 0, True))
        found[name] = before._replace(head=entry.id, time=entry.manifest.link.time, staged=True)
    return [found[name] for name in sorted(found)]


def log(node: Node, name: str, limit: int | None) -> list[LogEntry]:
    staged = node.spool.entries(name)
    branch = node.branches.read(name).branch
    if not staged:
        line_of(name, branch)
    links: dict[str, Link] = {}
    retained, abandoned = set(), set()
    for line in branch.lines:
        # An abandoned line is followed to where it joins another, and as far as it holds anything.
        for depth, link in islice(node.snapshots.walk(line), limit):
            if link.id not in links:
                links[link.id] = link
                if line is not branch.line:
                    abandoned.add(link.id)
            elif depth < line.holds[0][0]:
                break
            if line.retains(depth):
                retained.add(link.id)

    def describe(link: Link) -> LogEntry:
        found = node.snapshots.read(link.id)[0]
        labels = found.labels if isinstance(found, Manifest) else {}
        kept = link.id in retained and isinstance(found, Manifest)
        return LogEntry(link.id, link.parent, link.time, labels, kept, False, link.id in abandoned)

    def describe_if_retained(link: Link) -> LogEntry:
        if link.id in retained:
            return describe(link)
        return LogEntry(link.id, link.parent, link.time, {}, False, False, link.id in abandoned)

    spooled = [
        LogEntry(
            entry.id,
            entry.manifest.link.parent,
            entry.manifest.link.time,
            entry.manifest.labels,
            True,
            True,
            False,
        )
        for entry in reversed(staged)
        if entry.id not in links
    ]
    ordered = _newest_first(links)[:limit]
    return [*spooled, *node.objects.each(describe_if_retained, ordered)][:limit]


def _newest_first(links: dict[str, Link]) -> list[Link]:
    """Sort by time, but never a parent before its child, whatever the savers' clocks said."""
    times: dict[str | None, float] = {}
    for link in sorted(links.values(), key=lambda link: link.depth):
        times[link.id] = max(link.time, times.get(link.parent, 0))
    return sorted(links.values(), key=lambda link: (times[link.id], link.depth, link.id), reverse=True)


def _held(node: Node, line: Line) -> Iterator[tuple[int, Link]]:
    if line.holds:
        yield from (step for step in node.snapshots.walk(line, line.holds[0][0]) if line.retains(step[0]))


def _with_lines(branch: Branch, lines: list[Line]) -> Branch:
    return branch._replace(line=lines[0], abandoned=tuple(line for line in lines[1:] if line.holds))


def forget(
    node: Node,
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
            held = [list(_held(node, line)) for line in branch.lines]
        except Damaged:
            if not only_head:
                raise
            # The way out of a history that cannot be read.
            return _with_lines(branch, [Line.to(head, branch.lines[0].depth)])
        links = {link.id: link for steps in held for _, link in steps}
        # The head counts first even when a rollback has made it older than what was abandoned.
        ordered = [head, *(link.id for link in _newest_first(links) if link.id != head)]
        kept = {head, *keep, *ordered[: keep_last or 0]}
        if keep_within_s is not None:
            kept |= {link.id for link in links.values() if link.time >= node.host.time() - keep_within_s}
        released[:] = [snapshot for snapshot in ordered if snapshot not in kept]
        lines = [
            line._replace(
                holds=merge_holds(((depth, depth) for depth, link in steps if link.id in kept), line.depth)
            )
            for line, steps in zip(branch.lines, held, strict=True)
        ]
        return _with_lines(branch, lines)

    node.branches.update(node.branches.read(name), change)
    return released


def delete_snapshot(node: Node, snapshot: str, epoch: int | None) -> None:
    """Have every branch release one snapshot."""
    depth = node.snapshots.live(snapshot).link.depth
    if node.pins.lasting(snapshot):
        raise Conflict(f"snapshot {snapshot} is pinned; unpin it first")

    def without_it(name: str, branch: Branch) -> Branch:
        if branch.head == snapshot:
            raise Conflict(f"snapshot {snapshot} is the head of branch {name!r}; roll that back or delete it")
        lines = [
            line.without(depth)
            if line.retains(depth)
            and any(link.id == snapshot for _, link in node.snapshots.walk(line, depth))
            else line
            for line in branch.lines
        ]
        if tuple(lines) == branch.lines:
            return branch
        check_epoch(name, branch, epoch if branch.owner is not None else None)
        return _with_lines(branch, lines)

    # Every refusal comes before the first change.
    holders = [seen for seen in node.branches.all() if without_it(seen.name, seen.branch) != seen.branch]
    if not holders:
        raise NotFound(f"no branch holds snapshot {snapshot}; the next gc removes it")
    for seen in holders:
        node.branches.update(seen, partial(without_it, seen.name))
