"""cffi builders. `python native/build.py NAME...` rebuilds extensions in a checkout."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from cffi import FFI

HERE = Path(__file__).parent
FLAGS = ["-O3", "-std=gnu11", "-Wall", "-Wextra", "-Wno-psabi"]


def builder(module: str, folder: str) -> FFI:
    """Describe the extension made of one folder, whose `api.h` is also its cffi declaration."""
    source = Path(os.path.relpath(HERE / folder))
    lines = (source / "api.h").read_text().splitlines()
    ffi = FFI()
    ffi.cdef("\n".join(line for line in lines if not line.startswith("#")))
    ffi.set_source(
        module,
        '#include "api.h"',
        sources=sorted(str(path) for path in source.glob("*.c")),
        depends=sorted(str(path) for path in source.glob("*.h")),
        include_dirs=[str(source)],
        extra_compile_args=FLAGS,
    )
    return ffi


def pages() -> FFI:
    return builder("snapstore._native", "pages")


def faults() -> FFI:
    return builder("snapstore._faults", "faults")


if __name__ == "__main__":
    package = HERE.resolve().parent / "snapstore"
    for name in sys.argv[1:] or ["pages", "faults"]:
        with tempfile.TemporaryDirectory(dir=package.parent, prefix=".build-") as scratch:
            # cffi compiles from inside `tmpdir`, so relative source paths must hold there too.
            shutil.copytree(HERE, Path(scratch, "native"))
            os.chdir(package.parent)
            built = Path({"pages": pages, "faults": faults}[name]().compile(tmpdir=scratch))
            built.replace(package / built.name)
