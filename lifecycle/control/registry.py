"""Typed records in the store, read and swapped without blocking the event loop."""

import asyncio
import logging
import re
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from lifecycle.control.records import ID_PATTERN, Sandbox, Versioned
from lifecycle.errors import Missing
from snapstore.errors import Conflict, Damaged, NotFound, Unavailable, Unsupported
from snapstore.store import Store

log = logging.getLogger(__name__)

READ_PATIENCE_S = 10
"""The engine retries for longer than the SDK waits. A read is safe to abandon; a write is not."""

T = TypeVar("T")
R = TypeVar("R", bound=Versioned)


async def read(call: Callable[[], T], patience_s: float = READ_PATIENCE_S) -> T:
    try:
        return await asyncio.wait_for(asyncio.to_thread(call), patience_s)
    except TimeoutError:
        raise Unavailable(f"the store did not answer within {patience_s:g} s") from None


class Stored(NamedTuple, Generic[R]):
    record: R
    version: str


class Registry(Generic[R]):
    """The records of one type, under one prefix."""

    def __init__(self, store: Store, prefix: str, model: type[R]) -> None:
        self._records = store.records
        self._prefix = prefix
        self._model = model

    async def get(self, name: str) -> Stored[R] | None:
        found = await read(lambda: self._records.get(self._prefix + name))
        return None if found is None else Stored(self._model.decode(found.name, found.value), found.version)

    async def put(self, name: str, record: R, expect: str | None) -> Stored[R]:
        version = await asyncio.to_thread(
            self._records.put, self._prefix + name, record.encode(), expect=expect
        )
        return Stored(record, version)

    async def delete(self, name: str, expect: str) -> bool:
        """False if the record has changed or gone meanwhile."""
        try:
            await asyncio.to_thread(self._records.delete, self._prefix + name, expect=expect)
        except (Conflict, NotFound):
            return False
        return True

    async def names(self) -> set[str]:
        names = await read(lambda: self._records.names(self._prefix), 5 * READ_PATIENCE_S)
        return {name.removeprefix(self._prefix) for name in names}

    async def all(self) -> dict[str, Stored[R]]:
        """One unreadable record must not hide the rest, so it is logged and left out."""
        found = {}
        for name, value, version in await read(lambda: self._records.list(self._prefix), 5 * READ_PATIENCE_S):
            try:
                found[name.removeprefix(self._prefix)] = Stored(self._model.decode(name, value), version)
            except (Damaged, Unsupported) as error:
                log.error("%s", error)
        return found


class Sandboxes(Registry[Sandbox]):
    def __init__(self, store: Store) -> None:
        super().__init__(store, "sandboxes/", Sandbox)

    async def load(self, sandbox_id: str) -> Stored[Sandbox]:
        stored = await self.get(sandbox_id) if re.fullmatch(ID_PATTERN, sandbox_id) else None
        if stored is None or stored.record.gone:
            raise Missing(f"Sandbox {sandbox_id[:64]} was not found")
        return stored

    async def swap(self, stored: Stored[Sandbox], change: Callable[[Sandbox], None]) -> Stored[Sandbox]:
        record = stored.record.model_copy(deep=True)
        change(record)
        return await self.put(record.id, record, stored.version)
