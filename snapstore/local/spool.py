"""The spool: snapshots that are safe on this node and not yet in the store.

Each has a folder named ID.PARENT that holds its packs, laid out as in a store. Writing the folder's
`entry` file stages it, and removing that file retires it. Whoever writes or reads a folder holds a
shared lock on it, and the rest of it is removed only when nobody does.
"""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from snapstore.backends.directory import DirectoryBackend, describe, make_folder, sync_folder
from snapstore.backends.objects import Objects
from snapstore.errors import Damaged
from snapstore.formats import fields, names
from snapstore.formats.snapshot import Manifest, decode_snapshot
from snapstore.local.cache import remove_folder

_ENTRY = "entry"
_NO_PARENT = "none"


class Staged(NamedTuple):
    manifest: Manifest
    expected_head: str | None
    """The head that its branch must have for it to follow."""
    epoch: int | None
    chain: str
    """The first of the staged snapshots that it continues; they share a rescue branch."""

    @property
    def id(self) -> str:
        return self.manifest.link.id

    def encode(self) -> bytes:
        head = {"id": self.id, "expected_head": self.expected_head, "epoch": self.epoch, "chain": self.chain}
        return fields.dump(head) + b"\n" + self.manifest.encode()

    @classmethod
    def decode(cls, body: bytes) -> "Staged":
        text, _, rest = body.partition(b"\n")
        head = fields.load(text)
        return cls(
            fields.typed(decode_snapshot(fields.hex_id(head["id"]), rest), Manifest),
            fields.optional_id(head["expected_head"]),
            None if head["epoch"] is None else fields.count(head["epoch"]),
            fields.hex_id(head["chain"]),
        )


@contextmanager
def _locked(path: str, mode: int, flags: int = os.O_RDONLY) -> Iterator[None]:
    fd = os.open(path, flags, 0o600)
    try:
        fcntl.flock(fd, mode)
        yield
    finally:
        fcntl.flock(fd, fcntl.LOCK_UN)
        os.close(fd)


class Spool:
    def __init__(self, folder: str, limit_bytes: int, store: Objects) -> None:
        self.folder = folder
        self.limit_bytes = limit_bytes
        self._store = store

    def entries(self, branch: str | None = None) -> list[Staged]:
        """Return what is staged, parents before their children."""
        found = []
        for snapshot, parent in self.folders():
            try:
                found.append(self.objects(snapshot, parent).read(_ENTRY, Staged.decode)[0])
            except Damaged as error:
                raise Damaged(f"{self._path(snapshot, parent)}/{_ENTRY}", error.cause) from None
        staged = [entry for entry in found if entry and branch in (None, entry.manifest.branch)]
        return sorted(staged, key=lambda entry: (entry.manifest.link.depth, entry.manifest.link.time))

    def find(self, snapshot: str) -> Staged | None:
        for found, parent in self.folders():
            if found == snapshot:
                return self.objects(found, parent).read(_ENTRY, Staged.decode)[0]
        return None

    def folders(self) -> list[tuple[str, str | None]]:
        """Return (id, parent) for each folder: staged, being written or retired."""
        try:
            parts = [name.split(".") for name in sorted(os.listdir(self.folder))]
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise describe(error, f"read the spool {self.folder}") from error
        ours = [part for part in parts if len(part) == 2 and names.is_id(part[0])]
        return [(snapshot, None if parent == _NO_PARENT else parent) for snapshot, parent in ours]

    def objects(self, snapshot: str, parent: str | None) -> Objects:
        return Objects(DirectoryBackend(self._path(snapshot, parent)), self._store.sealer, self._store.host)

    def used_bytes(self) -> int:
        return sum(
            found.size
            for folder in self.folders()
            for found in self.objects(*folder).backend.list(names.DATA)
        )

    def lock(self, name: str = "folders") -> ExitStack:
        """Exclude other threads and processes. `folders` guards making and retiring them."""
        try:
            make_folder(self.folder, 0o700)
            with ExitStack() as stack:
                stack.enter_context(
                    _locked(f"{self.folder}/lock-{name}", fcntl.LOCK_EX, os.O_RDWR | os.O_CREAT)
                )
                return stack.pop_all()
        except OSError as error:
            raise describe(error, f"use the spool {self.folder}") from error

    def create(self, snapshot: str, parent: str | None, stack: ExitStack) -> None:
        """Make and hold a new folder. The caller has the lock, or a sweep could take it for a leftover."""
        try:
            make_folder(self._path(snapshot, parent))
        except OSError as error:
            raise describe(error, f"write to the spool {self.folder}") from error
        self.hold(snapshot, parent, stack)

    def hold(self, snapshot: str, parent: str | None, stack: ExitStack) -> bool:
        """Keep a folder until `stack` closes. Return whether its snapshot is staged."""
        with suppress(FileNotFoundError):
            stack.enter_context(_locked(self._path(snapshot, parent), fcntl.LOCK_SH))
        return self._is_staged(snapshot, parent)

    def commit(self, staged: Staged) -> None:
        self.objects(staged.id, staged.manifest.link.parent).put(_ENTRY, staged.encode())

    def retire(self, staged: Staged) -> None:
        path = self._path(staged.id, staged.manifest.link.parent)
        with suppress(FileNotFoundError):
            os.unlink(f"{path}/{_ENTRY}")
            sync_folder(path)

    def sweep(self, release: Callable[[str, str], None]) -> None:
        """Remove the folders that are neither staged nor held, first calling `release(id, parent)`."""
        for snapshot, parent in self.folders():
            path = self._path(snapshot, parent)
            with ExitStack() as stack, suppress(BlockingIOError, FileNotFoundError):
                with self.lock():
                    if self._is_staged(snapshot, parent):
                        continue
                    stack.enter_context(_locked(path, fcntl.LOCK_EX | fcntl.LOCK_NB))
                if not self._is_staged(snapshot, parent):
                    if parent:
                        release(snapshot, parent)
                    remove_folder(path)

    def _is_staged(self, snapshot: str, parent: str | None) -> bool:
        return self.objects(snapshot, parent).exists(_ENTRY)

    def _path(self, snapshot: str, parent: str | None) -> str:
        return f"{self.folder}/{snapshot}.{parent or _NO_PARENT}"
