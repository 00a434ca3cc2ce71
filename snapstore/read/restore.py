"""Writing images out as sparse files that appear whole or not at all."""

import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, suppress

from snapstore.backends.directory import describe, sync_folder
from snapstore.errors import Damaged, InvalidInput, NoSpace
from snapstore.kernel.buffers import Bytes, Words
from snapstore.kernel.files import FILE_SHIFT, start_writeback, write_pages
from snapstore.kernel.locations import count_up
from snapstore.limits import MIB, PAGE
from snapstore.read.image import planned
from snapstore.read.maps import Map
from snapstore.read.snapshot import View
from snapstore.results import Progress

_WRITEBACK_BYTES = 32 * MIB
"""Handing dirty pages to the disk this often lets it work while we decode."""


class _Output:
    """A file with no name until it is complete, so that not even a kill leaves a part of it."""

    def __init__(self, path: str, size: int) -> None:
        self.path = os.path.realpath(path)
        self._folder = os.path.dirname(self.path)
        self._aside = f"{self._folder}/.snapstore-{os.urandom(8).hex()}"
        self._named = False
        mode = None
        with suppress(FileNotFoundError):
            if not stat.S_ISREG(mode := os.stat(self.path).st_mode):
                raise InvalidInput(f"cannot restore to {path}: it exists and is not a regular file")
        try:
            if not os.path.isdir("/proc/self/fd"):
                raise OSError("a nameless file is named through /proc")
            self.fd = os.open(self._folder, os.O_TMPFILE | os.O_WRONLY, 0o666)
        except OSError:
            self.fd = os.open(self._aside, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            self._named = True
        try:
            if mode is not None:
                os.fchmod(self.fd, stat.S_IMODE(mode))
            os.ftruncate(self.fd, size)
        except OSError:
            self.close()
            raise

    def prepare(self) -> None:
        os.fsync(self.fd)
        if not self._named:
            # Only with a folder descriptor does Python call linkat, which can follow the link.
            os.link(f"/proc/self/fd/{self.fd}", self._aside, src_dir_fd=self.fd, follow_symlinks=True)
            self._named = True

    def publish(self) -> None:
        os.rename(self._aside, self.path)
        self._named = False
        sync_folder(self._folder)

    def close(self) -> None:
        os.close(self.fd)
        if self._named:
            with suppress(OSError):
                os.unlink(self._aside)


def restore(view: View, files: Mapping[str, str], progress: Progress | None) -> int:
    """Return the bytes written."""
    maps = [view.map(name) for name in files]
    if len({os.path.realpath(path) for path in files.values()}) < len(files):
        raise InvalidInput("two images cannot be restored to one file")
    place = ""
    try:
        with ExitStack() as stack:
            outputs = []
            for place, page_map in zip(files.values(), maps, strict=True):
                outputs.append(stack.enter_context(closing(_Output(place, page_map.size))))
            place = ", ".join(files.values())
            written = _write(view, maps, [output.fd for output in outputs], progress)
            for output in outputs:
                output.prepare()
            for output in outputs:
                output.publish()
            return written
    except Damaged as error:
        raise view.explain(error) from None
    except OSError as error:
        failure = describe(error, f"restore to {place}")
        raise (failure if isinstance(failure, NoSpace) else InvalidInput(str(failure))) from error


def _write(view: View, maps: list[Map], fds: list[int], progress: Progress | None) -> int:
    sizes = [page_map.size for page_map in maps]
    total = PAGE * sum(page_map.stored.stored_pages for page_map in maps)

    def wanted() -> Iterator[tuple[Words, Words]]:
        # All images at once: memory repeats much of the disk, and each frame is then decoded once.
        for file, page_map in enumerate(maps):
            for numbers, locations in page_map.scan():
                yield count_up(file << FILE_SHIFT | numbers[0], len(numbers)), locations

    def write(targets: Words, pages: Bytes) -> int:
        write_pages(fds, sizes, targets, pages)
        return len(pages)

    done = handed_over = 0
    for targets, locations in planned(wanted()):
        with closing(view.pages.stream(locations, targets, write)) as writes:
            for count in writes:
                done += count
                if done - handed_over >= _WRITEBACK_BYTES:
                    handed_over = done
                    for fd in fds:
                        start_writeback(fd)
                if progress:
                    progress(done, max(done, total))
    return done
