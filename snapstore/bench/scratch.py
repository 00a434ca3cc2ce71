"""A place for a throwaway store, as near to the user's own as can be."""

import os
import tempfile
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from snapstore.backends.directory import DirectoryBackend, describe
from snapstore.backends.protocol import Backend, Bytes, Listed, folder_of
from snapstore.errors import NotFound, SnapstoreError, Unavailable

STEM = "snapstore-bench-"


class Scratch:
    """The part of a backend under a prefix. It counts the requests made and the bytes read through it."""

    def __init__(self, backend: Backend, prefix: str = "") -> None:
        self.location = f"{backend.location}/{prefix}".rstrip("/")
        self.remote = backend.remote
        self.folder = None if prefix else folder_of(backend)
        self.requests = 0
        self.received_bytes = 0
        self._backend = backend
        self._prefix = prefix
        self._lock = threading.Lock()

    def get(self, name: str, offset: int, length: int) -> bytes:
        return self._receive(self._backend.get(self._count(name), offset, length))

    def get_versioned(self, name: str, limit: int) -> tuple[bytes, str]:
        body, version = self._backend.get_versioned(self._count(name), limit)
        return self._receive(body), version

    def put(self, name: str, parts: Sequence[Bytes]) -> None:
        self._backend.put(self._count(name), parts)

    def swap(self, name: str, data: bytes, expected: str | None) -> str:
        return self._backend.swap(self._count(name), data, expected)

    def list(self, prefix: str) -> Iterator[Listed]:
        for name, size in self._backend.list(self._count(prefix)):
            yield Listed(name.removeprefix(self._prefix), size)

    def delete(self, name: str) -> None:
        self._backend.delete(self._count(name))

    def close(self) -> None:
        """The connections are the user's store's, and stay open."""

    def _receive(self, body: bytes) -> bytes:
        with self._lock:
            self.received_bytes += len(body)
        return body

    def _count(self, name: str) -> str:
        with self._lock:
            self.requests += 1
        return self._prefix + name


@contextmanager
def scratch_beside(backend: Backend) -> Iterator[Scratch]:
    if isinstance(backend, DirectoryBackend):
        with _scratch_folder(backend.location) as folder:
            yield Scratch(DirectoryBackend(folder))
        return
    # Inside the store's own prefix, which may be all that the credentials reach.
    scratch = Scratch(backend, f"{STEM}{os.urandom(6).hex()}/")
    with suppress(NotFound):
        scratch.get("reachable", 0, 1)  # If this fails, there is nothing to clear.
    try:
        yield scratch
    finally:
        _clear(scratch)


def _scratch_folder(location: str) -> "tempfile.TemporaryDirectory[str]":
    while not os.path.exists(location):
        location = os.path.dirname(location)
    try:
        return tempfile.TemporaryDirectory(prefix=STEM, dir=location)
    except OSError as error:
        raise describe(error, f"make a scratch folder in {location}") from error


def _clear(scratch: Scratch) -> None:
    try:
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(scratch.delete, [found.name for found in scratch.list("")]))
    except SnapstoreError as error:
        raise Unavailable(
            f"the scratch store {scratch.location} is left for you to delete: {error}"
        ) from error
