"""Keeping the roster true: an entry for each branch and record that exists, and none for the rest."""

from collections.abc import Collection
from contextlib import suppress
from functools import partial
from string import ascii_lowercase

from snapstore.errors import Damaged
from snapstore.formats import names
from snapstore.refs.branches import Branches
from snapstore.refs.node import ConnectedNode
from snapstore.refs.record_objects import RecordObjects

_RECORDS_AT_A_TIME = 64
"""How many records a routine gc checks. An entry without a record is rare, and costs a listing one read."""
_LISTED_AT_A_TIME = 1000
"""One request. A service's audit log alone keeps records for each sandbox of the last month."""


def enrol_all(node: ConnectedNode) -> None:
    """List every branch and record without the roster, and give each the entry that it lacks."""
    for kind in (node.branches, node.records):
        entries = set(kind.roster.entries())
        node.objects.each(partial(_enrol, kind, entries, {name for name, _ in entries}), kind.scan())


def _enrol(
    kind: Branches | RecordObjects, entries: set[tuple[str, str]], listed: set[str], name: str
) -> None:
    try:
        ticket = kind.ticket_of(name)
    except Damaged:
        # It must stay in sight: a damaged branch stops gc, which could otherwise free what it holds.
        if name not in listed:
            kind.roster.add(name, kind.roster.new_ticket())
        return
    if ticket == "":
        kind.enrol(name)
    elif ticket and (name, ticket) not in entries:
        kind.roster.add(name, ticket)


def missing_entries(node: ConnectedNode) -> list[str]:
    """Return the object names of the entries that branches and records should have, and do not."""
    missing = []
    for kind in (node.branches, node.records):
        found = kind.scan()
        tickets = dict(zip(found, node.objects.each(partial(_ticket_of, kind), found), strict=True))
        entries = set(kind.roster.entries())
        missing += [
            names.entry_name(kind.roster.folder, name, ticket)
            for name, ticket in tickets.items()
            # The second read excuses one that was deleted meanwhile.
            if ticket is not None and (name, ticket) not in entries and _ticket_of(kind, name) == ticket
        ]
    return missing


def _ticket_of(kind: Branches | RecordObjects, name: str) -> str | None:
    with suppress(Damaged):
        return kind.ticket_of(name)
    return None


def clear_branch_entries(node: ConnectedNode, claimed: Collection[tuple[str, str | None]]) -> None:
    """Remove the entries that no branch carries, and abort the forks that wrote them.

    `claimed` are those that a branch was seen to carry. A save's ticket is its marker, and it is left alone.
    """
    entries = [entry for entry in node.branches.roster.entries() if entry not in claimed]
    pending = set(node.handshake.markers()) if entries else set()
    node.objects.each(partial(_clear, node.branches), [entry for entry in entries if entry[1] not in pending])


def clear_record_entries(node: ConnectedNode, *, full: bool) -> None:
    entries = node.records.roster.entries() if full else _some_record_entries(node)
    node.objects.each(partial(_clear, node.records), entries)


def _some_record_entries(node: ConnectedNode) -> list[tuple[str, str]]:
    entries = node.records.roster.entries(limit=_LISTED_AT_A_TIME)
    if len(entries) == _LISTED_AT_A_TIME:
        # One numerous kind of record must not hide those that sort after it.
        letter = ascii_lowercase[node.host.below(len(ascii_lowercase))]
        entries = sorted({*entries, *node.records.roster.entries(letter, _LISTED_AT_A_TIME)})
    return node.host.some(entries, _RECORDS_AT_A_TIME)


def _clear(kind: Branches | RecordObjects, entry: tuple[str, str]) -> None:
    with suppress(Damaged):
        kind.clear_entry(*entry)
