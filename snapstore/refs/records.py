"""Small named values for callers. gc ignores them."""

from collections.abc import Callable, Sequence

from snapstore.backends.objects import Objects
from snapstore.errors import Conflict, Damaged, InvalidInput
from snapstore.formats import names
from snapstore.limits import MAX_RECORD_BYTES
from snapstore.results import Record

_NONCE_BYTES = 16
_LIVE = b"+"
"""A record is a nonce, this byte and its value. A nonce alone is a tombstone."""

_Names = list[str]
_Records = list[Record]


class Records:
    """`Store.records`. Every change is a compare-and-swap on the version that `get` returned."""

    def __init__(self, connect: Callable[[], Objects]) -> None:
        self._connect = connect

    def get(self, name: str) -> Record | None:
        body, version = self._connect().read(_object_name(name), bytes)
        if body is None or version is None or len(body) <= _NONCE_BYTES:
            return None
        return Record(name, body[_NONCE_BYTES + 1 :], version)

    def put(self, name: str, value: bytes, *, expect: str | None) -> str:
        """Write a record and return its version. With `expect=None` it must not exist.

        Raises `Conflict` if it is not as expected. If the store's reply is lost and another writer
        replaces the record at once, that is also raised for a write that did land.
        """
        if len(value) > MAX_RECORD_BYTES:
            raise InvalidInput(f"record {name!r} has {len(value)} bytes; the limit is {MAX_RECORD_BYTES}")
        try:
            return self._swap(name, _LIVE + value, expect)
        except Conflict:
            if expect is not None:
                raise
        body, version = self._connect().read(_object_name(name), bytes)
        if body is None or len(body) > _NONCE_BYTES:
            raise Conflict(f"record {name!r} already exists")
        return self._swap(name, _LIVE + value, version)

    def delete(self, name: str, *, expect: str) -> None:
        # S3 servers cannot all delete conditionally, so a tombstone stays.
        self._swap(name, b"", expect)

    def names(self, prefix: str = "") -> _Names:
        objects = self._connect()
        listed = objects.listed(names.RECORDS + names.quote(prefix))
        live = (found.name for found in listed if not objects.has_body_size(found, _NONCE_BYTES))
        return sorted(filter(None, (names.unquote(name.removeprefix(names.RECORDS)) for name in live)))

    def list(self, prefix: str = "", *, on_damage: Callable[[str, Damaged], None] | None = None) -> _Records:
        """A damaged record raises `Damaged`. With `on_damage`, that is told and the rest are returned."""

        def read(name: str) -> Record | None:
            try:
                return self.get(name)
            except Damaged as error:
                if on_damage is None:
                    raise
                on_damage(name, error)
                return None

        found: Sequence[Record | None] = self._connect().each(read, self.names(prefix))
        return [record for record in found if record]

    def discard_damaged(self, name: str) -> bool:
        """Delete a record that cannot be read, so that its name is free again. Return whether it was one."""
        objects = self._connect()
        if found := objects.fetch(_object_name(name)):
            try:
                objects.open(_object_name(name), bytes, found[0])
            except Damaged:
                self.delete(name, expect=found[1])
                return True
        return False

    def _swap(self, name: str, content: bytes, expect: str | None) -> str:
        objects = self._connect()
        try:
            return objects.swap(_object_name(name), objects.host.random(_NONCE_BYTES) + content, expect)
        except Conflict:
            raise Conflict(f"record {name!r} was changed by another writer") from None


def _object_name(name: str) -> str:
    return names.RECORDS + names.quote(names.check_record(name))
