"""Reads records so that a damaged one hides no other."""

import logging

from snapstore.errors import Damaged
from snapstore.results import Record
from snapstore.store import Store

_log = logging.getLogger(__name__)


def readable(store: Store, name: str) -> Record | None:
    try:
        return store.records.get(name)
    except Damaged as error:
        _log.warning("%s", error)
        return None


def all_readable(store: Store, prefix: str) -> list[Record]:
    return store.records.list(prefix, on_damage=lambda _, error: _log.warning("%s", error))
