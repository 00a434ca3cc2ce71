"""Images whose every page says where it belongs."""

import random
import tempfile
from pathlib import Path

PAGE = 4096
MIB = 1 << 20


def stamped(size, salt=b"stamp"):
    return b"".join(salt.ljust(8) + offset.to_bytes(8, "little") * 511 for offset in range(0, size, PAGE))


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def save(store, branch, images, **options):
    with tempfile.TemporaryDirectory() as folder:
        for name, data in images.items():
            Path(folder, name).write_bytes(data)
        return store.save(branch, {name: Path(folder, name) for name in images}, **options).id


def save_diff(store, branch, size, pages, **options):
    """Save `mem` as Firecracker's Diff would give it: these pages, and holes."""
    with tempfile.NamedTemporaryFile() as file:
        file.truncate(size)
        for page, data in pages.items():
            file.seek(page * PAGE)
            file.write(data)
        file.flush()
        return store.save(
            branch, {"mem": file.name}, diff=["mem"], parent=store.resolve(branch), **options
        ).id


def restored(store, rev, image):
    with tempfile.TemporaryDirectory() as folder:
        store.restore(rev, {image: Path(folder, "image")})
        return Path(folder, "image").read_bytes()


def wrong_pages(found, expected):
    """For assertions: pytest takes minutes to explain how two large strings differ."""
    assert len(found) == len(expected)
    if found == expected:
        return []
    return [
        at // PAGE for at in range(0, len(found), PAGE) if found[at : at + PAGE] != expected[at : at + PAGE]
    ]
