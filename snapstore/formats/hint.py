"""Hints: the pages of each image that a resumed VM touched, and the bundles that hold copies of them."""

from array import array
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from snapstore.formats import fields, names
from snapstore.kernel.buffers import Words
from snapstore.kernel.locations import from_stretches, stretches
from snapstore.limits import MAX_IMAGE_BYTES, MAX_OBJECT_BYTES, MAX_WORKING_SET_PAGES, PAGE

MOST_BUNDLES = 3


class BundleName(NamedTuple):
    """All that it takes to request a bundle's parts at once."""

    name: str
    ends: tuple[int, ...]
    """Where its index ends, and then each of its parts."""


class Hint(NamedTuple):
    pages: Mapping[str, Words]
    """Each image's page numbers, sorted and distinct."""
    bundles: Sequence[BundleName] = ()

    def encode(self) -> bytes:
        runs = {name: stretches(numbers) for name, numbers in self.pages.items()}
        flat = array("I", (number for found in runs.values() for run in found for number in run))
        # To the first release these are images with no pages. No snapshot has them, so it skips them.
        bundles = {" ".join([bundle.name, *map(str, bundle.ends)]): 0 for bundle in self.bundles}
        return (
            fields.dump({name: len(found) for name, found in runs.items()} | bundles) + b"\n" + flat.tobytes()
        )


def decode_hint(body: bytes) -> Hint:
    text, _, packed = body.partition(b"\n")
    flat = array("I", packed)
    if sum(flat[1::2]) > MAX_WORKING_SET_PAGES:
        raise ValueError("it names too many pages")
    pages, bundles, start = {}, [], 0
    for name, runs in fields.load(text).items():
        stop = start + 2 * fields.count(runs, (len(flat) - start) // 2)
        if name.startswith(names.BUNDLES):
            bundles.append(_bundle_name(name))
        else:
            pages[name] = from_stretches(flat[start:stop], MAX_IMAGE_BYTES // PAGE)
        start = stop
    return Hint(pages, bundles[:MOST_BUNDLES])


def _bundle_name(key: str) -> BundleName:
    name, *numbers = key.split(" ")
    ends = tuple(fields.count(int(number), MAX_OBJECT_BYTES) for number in numbers)
    if not names.is_ours(name) or len(ends) < 2 or any(a >= b for a, b in pairwise((0, *ends))):
        raise ValueError("it names a bundle wrongly")
    return BundleName(name, ends)
