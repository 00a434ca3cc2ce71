"""Working sets: the pages of each image that a resumed VM touched."""

from array import array
from collections.abc import Mapping

from snapstore.formats import fields
from snapstore.kernel.buffers import Words
from snapstore.kernel.locations import count_up, stretches, words
from snapstore.limits import MAX_IMAGE_BYTES, MAX_WORKING_SET_PAGES, PAGE


def encode_hint(pages: Mapping[str, Words]) -> bytes:
    """Each image's page numbers must be sorted and distinct."""
    runs = {name: stretches(numbers) for name, numbers in pages.items()}
    flat = array("I", (number for found in runs.values() for run in found for number in run))
    return fields.dump({name: len(found) for name, found in runs.items()}) + b"\n" + flat.tobytes()


def decode_hint(body: bytes) -> dict[str, Words]:
    text, _, packed = body.partition(b"\n")
    flat = array("I", packed)
    if sum(flat[1::2]) > MAX_WORKING_SET_PAGES:
        raise ValueError("it names too many pages")
    pages: dict[str, Words] = {}
    start = 0
    for name, runs in fields.load(text).items():
        stop = start + 2 * fields.count(runs, (len(flat) - start) // 2)
        numbers = pages[name] = words()
        for first, count in zip(flat[start:stop:2], flat[start + 1 : stop : 2], strict=True):
            if (numbers and first <= numbers[-1]) or first + count > MAX_IMAGE_BYTES // PAGE:
                raise ValueError("its pages are out of order or range")
            numbers += count_up(first, count)
        start = stop
    return pages
