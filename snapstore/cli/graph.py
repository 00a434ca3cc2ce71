"""Histories as one tree: its order, and its drawing."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from snapstore.results import LogEntry


def merge(logs: Iterable[Sequence[LogEntry]]) -> list[LogEntry]:
    """List each snapshot once, newest first, but above its parent whatever the nodes' clocks said."""
    entries: dict[str, LogEntry] = {}
    for log in logs:
        for entry in log:
            seen = entries.get(entry.id, entry)
            entries[entry.id] = entry._replace(
                retained=entry.retained or seen.retained, abandoned=entry.abandoned and seen.abandoned
            )
    children = Counter(entry.parent for entry in entries.values())
    ready = sorted((-entry.time, entry.id) for entry in entries.values() if not children[entry.id])
    ordered = []
    while ready:
        entry = entries[heapq.heappop(ready)[1]]
        ordered.append(entry)
        children[entry.parent] -= 1
        if entry.parent in entries and not children[entry.parent]:
            heapq.heappush(ready, (-entries[entry.parent].time, entry.parent))
    return ordered


def draw(entries: Sequence[LogEntry], lines: Sequence[str]) -> Iterator[str]:
    """Put lanes before each line. A lane holds the id that it leads down to, or None while free."""
    lanes: list[str | None] = []
    for entry, line in zip(entries, lines, strict=True):
        arriving = [lane for lane, wanted in enumerate(lanes) if wanted == entry.id]
        if not arriving:
            lanes.append(None)
            arriving = [lanes.index(None)]
        own, *joining = arriving
        if joining:
            yield _join(lanes, own, joining)
        for lane in joining:
            lanes[lane] = None
        lanes[own] = entry.id
        marks = " ".join("*" if lane == own else "|" if wanted else " " for lane, wanted in enumerate(lanes))
        yield f"{marks.rstrip()} {line}"
        lanes[own] = entry.parent
        while lanes and lanes[-1] is None:
            lanes.pop()


def _join(lanes: Sequence[str | None], own: int, joining: Sequence[int]) -> str:
    row = ""
    for lane, wanted in enumerate(lanes):
        filler = "-" if own <= lane < joining[-1] else " "
        row += ("'" if lane in joining else "|" if wanted else filler) + filler
    return row.rstrip()
