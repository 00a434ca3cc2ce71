"""The list of checkpoints in a sandbox's record: finding, labelling and retention. No I/O."""

import time
from collections.abc import Sequence

from lifecycle.control.records import Checkpoint, Sandbox
from lifecycle.errors import BadRequest, Missing

MAX_HELD = 1000
"""Checkpoints of one sandbox that have a label or a retention of their own."""
MIN_PREFIX = 6


def find(sandbox_id: str, entries: Sequence[Checkpoint], name: str) -> Checkpoint:
    """By label, id or unique prefix of an id."""
    for entry in reversed(entries):
        if name in (entry.label, entry.id):
            return entry
    matches = [entry for entry in entries if len(name) >= MIN_PREFIX and entry.id.startswith(name)]
    if len(matches) > 1:
        raise BadRequest(f"{name!r} begins the ids of {len(matches)} checkpoints; give more of it")
    if not matches:
        raise Missing(f"sandbox {sandbox_id} has no checkpoint with the label or id {name!r}")
    return matches[0]


def check_room(entries: Sequence[Checkpoint], label: str | None) -> None:
    if sum(_held(entry) and (label is None or entry.label != label) for entry in entries) >= MAX_HELD:
        raise BadRequest(f"a sandbox keeps at most {MAX_HELD} labelled checkpoints; delete one first")


def add(record: Sandbox, entry: Checkpoint) -> None:
    """Make `entry` the head. A label names one checkpoint, so it moves here."""
    for other in record.checkpoints:
        if entry.label is not None and other.label == entry.label:
            other.label = other.expires_at = None
    others = [other for other in record.checkpoints if other.id != entry.id]
    record.checkpoints = [*others, entry.model_copy()]
    record.head = entry.id


def remove(record: Sandbox, checkpoint_id: str) -> None:
    """The head only loses its label: the sandbox stands on it."""
    if checkpoint_id == record.head:
        head = record.checkpoint(checkpoint_id)
        head.label = head.expires_at = None
    else:
        record.checkpoints = [entry for entry in record.checkpoints if entry.id != checkpoint_id]


def expired(record: Sandbox) -> list[Checkpoint]:
    now = time.time()
    return [entry for entry in record.checkpoints if entry.expires_at is not None and entry.expires_at <= now]


def trim(record: Sandbox, keep: int) -> None:
    """Automatic checkpoints are counted apart, so that they never push out one that a caller made."""
    for entry in expired(record):
        remove(record, entry.id)
    for automatic in (True, False):
        loose = [e for e in record.checkpoints if not _held(e) and (e.kind == "automatic") == automatic]
        for entry in loose[:-keep]:
            remove(record, entry.id)


def _held(entry: Checkpoint) -> bool:
    return entry.label is not None or entry.expires_at is not None
