"""Reads tar archives that callers send, in bounded memory."""

import contextlib
import lzma
import tarfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

from snapstore.errors import InvalidInput

MAX_ENTRIES = 500_000
_MAX_HEADER_BYTES = 64 << 10
_HEADERS = (
    tarfile.XHDTYPE,
    tarfile.XGLTYPE,
    tarfile.SOLARIS_XHDTYPE,
    tarfile.GNUTYPE_LONGNAME,
    tarfile.GNUTYPE_LONGLINK,
)


class _BoundedEntry(tarfile.TarInfo):
    """tarfile reads an extended header into memory, whatever size it claims."""

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        """tarfile's hook for subclasses. Its newer releases do not call `frombuf`."""
        if self.size < 0 or (self.type in _HEADERS and self.size > _MAX_HEADER_BYTES):
            raise tarfile.ReadError("an entry's header has an impossible size")
        return super()._proc_member(archive)  # type: ignore[misc]


@contextlib.contextmanager
def open_archive(file: IO[bytes], what: str) -> Iterator[tarfile.TarFile]:
    """Plain, or compressed with gzip, bzip2 or xz. Damage that shows inside the block is reported too."""
    try:
        with tarfile.open(fileobj=file, mode="r:*", tarinfo=_BoundedEntry) as archive:
            yield archive
    except (tarfile.TarError, EOFError, RecursionError, zlib.error, lzma.LZMAError) as error:
        cause = str(error).partition(":\n")[0]
        raise InvalidInput(f"{what} is cut off, or is not a tar archive: {cause}") from None


def is_archive(file: IO[bytes]) -> bool:
    try:
        with open_archive(file, "it") as archive:
            return archive.next() is not None
    except InvalidInput:
        return False
    finally:
        file.seek(0)


def entries(archive: tarfile.TarFile, limit_bytes: int, what: str) -> Iterator[tarfile.TarInfo]:
    total_bytes = 0
    for count, entry in enumerate(archive, 1):
        total_bytes += entry.size
        if count > MAX_ENTRIES:
            raise InvalidInput(f"{what} has more than {MAX_ENTRIES} entries")
        if total_bytes > limit_bytes:
            raise InvalidInput(
                f"{what} holds more than {limit_bytes >> 20} MiB, which is too large for the disk"
            )
        yield entry
