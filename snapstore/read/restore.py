"""Writing images out as sparse files that appear whole or not at all."""

import os
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, closing

from snapstore.backends.directory import describe
from snapstore.errors import Damaged, InvalidInput, NoSpace
from snapstore.host import CORES
from snapstore.kernel.buffers import Bytes, Words
from snapstore.kernel.files import FILE_SHIFT, start_writeback, write_pages
from snapstore.kernel.locations import count_up, groups
from snapstore.kernel.recycling import page_buffer
from snapstore.limits import FRAME_PAGES, MIB, PAGE
from snapstore.read.image import planned
from snapstore.read.maps import Map
from snapstore.read.targets import Output
from snapstore.read.view import View
from snapstore.results import Progress

_BATCH_PAGES = 512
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
        # All images at once: memory repeats much of the disk, and their frames are then fetched once.
        for file, page_map in enumerate(maps):
            for numbers, locations in page_map.scan():
                yield count_up(file << FILE_SHIFT | numbers[0], len(numbers)), locations

    def write(locations: Words, targets: Words, pages: Bytes) -> int:
        write_pages(fds, sizes, locations, targets, pages)
        return len(targets) * PAGE

    done = handed_over = 0
    for targets, locations in planned(wanted()):
        if _suits_file_order(view, locations):
            writes = _in_file_order(view, locations, targets, write)
        else:
            writes = view.pages.stream(locations, targets, write)
        with closing(writes):
            for count in writes:
                done += count
                if done - handed_over >= _WRITEBACK_BYTES:
                    handed_over = done
                    for fd in fds:
                        start_writeback(fd)
                if progress:
                    progress(done, max(done, total))
    return done


def _suits_file_order(view: View, locations: Words) -> bool:
    """Writing a file from start to end is up to three times as fast as writing it pack by pack.

    But a bucket must be read in the order of its packs, and so must pages that are shuffled one by one.
    """
    frames_visited = len(groups(locations, FRAME_PAGES.bit_length() - 1))
    return not view.node.backend.remote and 2 * frames_visited <= len(locations)


def _in_file_order(
    view: View, locations: Words, targets: Words, write: Callable[[Words, Words, Bytes], int]
) -> Generator[int, None, None]:
    """A frame whose pages lie far apart may be decoded more than once."""

    def run(start: int) -> int:
        some = locations[start : start + _BATCH_PAGES]
        view.pages.read_stored(some, pages := page_buffer(len(some)), "background")
        return write(count_up(0, len(some)), targets[start : start + _BATCH_PAGES], pages)

    return view.node.host.map("compute", run, range(0, len(locations), _BATCH_PAGES), 2 * CORES + 2)
