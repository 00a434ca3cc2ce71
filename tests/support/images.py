"""Images for tests, and what a store gives back for them."""

import random
from pathlib import Path

PAGE = 4096


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def page(tag):
    """A page that is half noise, and the same for the same tag."""
    return random.Random(str(tag)).randbytes(PAGE // 2) + bytes(PAGE // 2)


def pages(count, tag=""):
    return b"".join(page(f"{tag}/{number}") for number in range(count))


def write_sparse(path, size, parts):
    """Write bytes by page number, leaving holes between."""
    with open(path, "wb") as file:
        file.truncate(size)
        for number, data in parts.items():
            file.seek(number * PAGE)
            file.write(data)
    return path


def patched(content, parts):
    out = bytearray(content)
    for number, data in parts.items():
        out[number * PAGE : number * PAGE + len(data)] = data
    return bytes(out)
