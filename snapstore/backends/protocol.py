"""The object store under the engine."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

Bytes = bytes | bytearray | memoryview


class Listed(NamedTuple):
    name: str
    size: int


class Traffic(NamedTuple):
    requests: int
    received_bytes: int


def traffic_of(backend: "Backend") -> Traffic:
    """What a bucket's client has counted so far. A directory is read in place, and counts nothing."""
    return Traffic(getattr(backend, "requests", 0), getattr(backend, "received_bytes", 0))


def folder_of(backend: "Backend") -> str | None:
    """The folder in which its objects are plain files, if it lets them be read in place."""
    folder = getattr(backend, "folder", None)
    return folder if isinstance(folder, str) else None


class Backend(Protocol):
    """Named byte strings. Names are ASCII paths with `/`. Every method is safe across threads.

    Only an answer that says "no such object" raises `NotFound`. Other failures raise `Denied`,
    `NoSuchBucket`, `NoSpace` or `Unavailable`, after any retries. A write that returns is durable
    and visible to every later read and listing. A write that raises may still land, even later.
    """

    location: str
    """The store's address in one canonical spelling, for messages and to name its cache."""

    remote: bool
    """Whether requests are slow enough that caching them and running many at once pays."""

    def get(self, name: str, offset: int, length: int) -> bytes:
        """Read `length` bytes from `offset`; fewer, or none, only where the object ends."""

    def get_versioned(self, name: str, limit: int) -> tuple[bytes, str]:
        """Read an object, cut to `limit` bytes, with the version that `swap` expects."""

    def put(self, name: str, parts: Sequence[Bytes]) -> None:
        """Write the concatenation of `parts`, whole or not at all, over whatever is there."""

    def swap(self, name: str, data: bytes, expected: str | None) -> str:
        """Write only if the version is `expected` (None: only if absent). Return the new version.

        Raises `Conflict` otherwise. Callers never write the same bytes twice, so a backend whose
        reply was lost may read the object back to learn that it won. If another writer has
        replaced it by then, `Conflict` is raised for a write that did land: callers check.
        """

    def list(self, prefix: str) -> Iterator[Listed]:
        """Yield the objects whose names start with `prefix`, sorted. Not a point-in-time view."""

    def delete(self, name: str) -> None:
        """Remove an object. Removing one that is absent is no error."""

    def close(self) -> None:
        """Release connections."""
