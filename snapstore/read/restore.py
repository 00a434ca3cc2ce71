"""Writing images out as sparse files that appear whole or not at all."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing

from snapstore.backends.directory import describe
from snapstore.errors import Damaged, InvalidInput, NoSpace
from snapstore.kernel.buffers import Bytes, Words
from snapstore.kernel.files import FILE_SHIFT, start_writeback, write_pages
from snapstore.kernel.locations import count_up
from snapstore.limits import MIB, PAGE
from snapstore.read.image import planned
from snapstore.read.maps import Map
from snapstore.read.targets import Output
from snapstore.read.view import View
from snapstore.results import Progress

_WRITEBACK_BYTES = 32 * MIB
"""Handing dirty pages to the disk this often lets it work while we decode."""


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
                outputs.append(stack.enter_context(closing(Output(place, page_map.size))))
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

    def write(locations: Words, targets: Words, pages: Bytes) -> int:
        write_pages(fds, sizes, locations, targets, pages)
        return len(targets) * PAGE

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
