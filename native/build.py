"""cffi builders. `python native/build.py NAME...` rebuilds extensions in a checkout."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from cffi import FFI

HERE = Path(__file__).parent
FLAGS = ["-O3", "-std=gnu11", "-Wall", "-Wextra", "-Wno-psabi"]

SLOW_CALLS = [
    "hash_pages",
    "ids_assign",
    "decode_frame",
    "unpack",
    "read_pages",
    "write_pages",
    "start_writeback",
]
# cffi gives up the GIL around every call. For a short one, getting it back takes far longer than the call.
IS_SLOW = " || ".join(f'!strcmp(__func__, "_cffi_f_ps_{name}")' for name in SLOW_CALLS)
KEEP_GIL = f"""
#undef Py_BEGIN_ALLOW_THREADS
#undef Py_END_ALLOW_THREADS
#define Py_BEGIN_ALLOW_THREADS {{ PyThreadState *saved = ({IS_SLOW}) ? PyEval_SaveThread() : NULL;
#define Py_END_ALLOW_THREADS if (saved) PyEval_RestoreThread(saved); }}
"""


def builder(module: str, folder: str, preamble: str = "") -> FFI:
    """Describe the extension made of one folder, whose `api.h` is also its cffi declaration."""
    source = Path(os.path.relpath(HERE / folder))
    lines = (source / "api.h").read_text().splitlines()
    ffi = FFI()
    ffi.cdef("\n".join(line for line in lines if not line.startswith("#")))
    ffi.set_source(
        module,
        f'#include "api.h"\n{preamble}',
        sources=sorted(str(path) for path in source.glob("*.c")),
        depends=sorted(str(path) for path in source.glob("*.h")),
        include_dirs=[str(source)],
        extra_compile_args=FLAGS,
    )
    return ffi


def pages() -> FFI:
    return builder("snapstore._native", "pages", KEEP_GIL)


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
            # Under the name that pip gives it, so that neither build hides the other.
            built.replace(package / f"{built.name.partition('.')[0]}.abi3.so")
