"""A save straight to the store."""

from snapstore.errors import Conflict
from snapstore.formats.branch import Branch
from snapstore.formats.snapshot import Link
from snapstore.refs.branches import check_epoch
from snapstore.refs.handshake import until_not_aborted
from snapstore.refs.moves import inherited_line
from snapstore.refs.node import Node
from snapstore.results import Progress
from snapstore.save.publish import Draft, Written, publish
from snapstore.save.request import Request


def check_unmoved(name: str, branch: Branch, head: str | None, epoch: int | None) -> None:
    check_epoch(name, branch, epoch)
    if branch.head != head:
        raise Conflict(
            f"another writer moved branch {name!r} to {branch.head or 'nothing'}; this save is not on it"
        )


def save(node: Node, request: Request, progress: Progress | None) -> tuple[Link, Written]:
    name = request.branch
    seen = node.branches.read(name)
    head = seen.branch.head
    check_epoch(name, seen.branch, request.epoch)
    parent = request.choose_parent(node, head)
    inherited = inherited_line(node, parent) if parent and not head else None
    line = inherited or seen.branch.line
    reads = [seen]

    def allow(branch: Branch) -> None:
        check_unmoved(name, branch, head, request.epoch)

    def attempt() -> tuple[Link, Written]:
        current = reads.pop() if reads else node.branches.read(name)
        allow(current.branch)
        base = line.head if line else None
        link = Link(node.host.random(16).hex(), base, line.depth + 1 if line else 0, node.host.time())
        return link, publish(
            node, current, Draft(link, request.labels, base, request.sources, inherited), allow, progress
        )

    return until_not_aborted(attempt)
