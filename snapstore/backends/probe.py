"""Find out whether a server really keeps the promises that branches and collection rest on."""

import contextlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor

from snapstore.backends.protocol import Backend
from snapstore.errors import Conflict, NotFound, SnapstoreError, Unsupported

RACES = 8
"""Races of two, all at once: SeaweedFS makes each further loser on one object wait seconds longer."""


def probe(backend: Backend) -> None:
    """Raise `Unsupported` unless conditional writes hold, also in a race. Leave nothing behind."""
    stem = f"probe/{os.urandom(8).hex()}-"
    # Read first: some servers create a missing bucket on the first write to it.
    with contextlib.suppress(NotFound):
        backend.get(stem, 0, 1)
    names = [f"{stem}{number}" for number in range(2 + RACES)]
    try:
        _check_conditions(backend, names[0], names[1])
        _check_races(backend, names[2:])
        if {listed.name for listed in backend.list(stem)} != {names[0], *names[2:]}:
            raise _refusal(backend, "its listings miss objects that were just written")
    except BaseException:
        with contextlib.suppress(SnapstoreError):
            _remove(backend, names)
        raise
    _remove(backend, names)


def _check_conditions(backend: Backend, name: str, missing: str) -> None:
    first = _attempt(backend, name, None)
    if first is None:
        raise _refusal(backend, "it fails If-None-Match for an object that does not exist")
    if _attempt(backend, name, None):
        raise _refusal(backend, "it ignores If-None-Match, and overwrote an object")
    second = _attempt(backend, name, first)
    if second is None:
        raise _refusal(backend, "it fails If-Match for an object's current version")
    if _attempt(backend, name, first):
        raise _refusal(backend, "it ignores If-Match, and accepted a stale version")
    if _attempt(backend, missing, second):
        raise _refusal(backend, "it accepts If-Match for an object that does not exist")
    if backend.get_versioned(name, 64)[1] != second:
        raise _refusal(backend, "a read does not give the last conditional write")


def _check_races(backend: Backend, names: list[str]) -> None:
    """Half of the races are to create an object, and half to replace one."""
    versions = [_attempt(backend, name, None) if number % 2 else None for number, name in enumerate(names)]
    starts = [threading.Barrier(2) for _ in names]

    def race(number: int) -> bool:
        starts[number].wait(timeout=60)
        return _attempt(backend, names[number], versions[number]) is not None

    with ThreadPoolExecutor(2 * len(names)) as pool:
        racers = [number for number in range(len(names)) for _ in range(2)]
        won = list(pool.map(race, racers))
    if any(first == second for first, second in zip(won[::2], won[1::2], strict=True)):
        raise _refusal(backend, "of two racing conditional writes, both or neither won")


def _attempt(backend: Backend, name: str, expected: str | None) -> str | None:
    try:
        return backend.swap(name, os.urandom(16), expected)
    except Conflict:
        return None


def _remove(backend: Backend, names: list[str]) -> None:
    for name in names:
        backend.delete(name)


def _refusal(backend: Backend, cause: str) -> Unsupported:
    return Unsupported(
        f"the server of {backend.location} cannot hold a store, which needs conditional PUT: {cause}"
    )
