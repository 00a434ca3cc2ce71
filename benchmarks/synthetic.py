"""Images of any size, and Diffs shaped like a real one."""

import os
import random
from array import array
from pathlib import Path

PAGE = 4096
GIB = 1 << 30
RUN_PAGES = 16

# From a Diff that Firecracker took of a Debian guest: how many runs of dirty pages had each length, and
# typical gaps between them. Its 12 MiB lay in six clusters.
RUN_LENGTHS = {1: 173, 2: 50, 3: 18, 4: 14, 6: 9, 9: 10, 24: 3, 64: 2, 128: 1, 244: 1, 450: 3, 640: 1}
GAPS = (1, 1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 8, 9, 12, 16, 20, 30, 50, 100, 400)
DIFF_PAGES = 4096
CLUSTERS = 8


class Pages:
    """Pages that are all distinct, also from those of any other seed, and compress to a quarter."""

    def __init__(self, seed: int) -> None:
        chance = random.Random(seed)
        self._pattern = b"".join(chance.randbytes(PAGE // 4) * 4 for _ in range(1024))
        self._made = 0

    def take(self, count: int) -> bytearray:
        pages = bytearray(self._pattern[: count * PAGE])
        memoryview(pages).cast("Q")[:: PAGE // 8] = array("Q", range(self._made, self._made + count))
        self._made += count
        return pages


def write_image(path: Path, size: int, seed: int) -> Path:
    """A quarter is distinct pages, in runs of 64 KiB; the rest is holes."""
    pages = Pages(seed)
    with path.open("wb") as file:
        file.truncate(size)
        for offset in range(0, size, 4 * RUN_PAGES * PAGE):
            os.pwrite(file.fileno(), pages.take(RUN_PAGES), offset)
    return path


def write_diff(path: Path, size: int, seed: int, *, clusters: int = CLUSTERS) -> Path:
    """16 MiB of new pages, in clusters that are spread over the whole image."""
    chance, pages = random.Random(seed), Pages(seed)
    room = size // PAGE // clusters
    with path.open("wb") as file:
        file.truncate(size)
        for cluster in range(clusters):
            at, left = cluster * room + int(chance.random() * room / 4), DIFF_PAGES // clusters
            while left:
                length = min(left, *chance.choices(list(RUN_LENGTHS), list(RUN_LENGTHS.values())))
                os.pwrite(file.fileno(), pages.take(length), at * PAGE)
                left -= length
                at = min(at + length + chance.choice(GAPS), (cluster + 1) * room - left)
    return path
