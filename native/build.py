"""The cffi builder of `snapstore._native`. `python native/build.py` rebuilds it in a checkout."""

import os
import shutil
import tempfile
from pathlib import Path

from cffi import FFI

HERE = Path(__file__).parent
FOLDERS = ["pages", "read", "serve"]
"""Each uses only those before it. Its header, which has the folder's name, is also its cffi declaration."""
FLAGS = ["-O3", "-std=gnu11", "-Wall", "-Wextra", "-Wno-psabi", "-D_FILE_OFFSET_BITS=64", "-pthread"]

CALLBACKS = """
extern "Python" {
    int open_frame_in_python(const ps_seal *, uint32_t, const uint8_t *, size_t, uint8_t *, size_t);
    void fuse_started(void);
    int fuse_lookup(uint64_t, const char *, ps_attributes *);
    int fuse_attributes(uint64_t, int, ps_attributes *);
    int fuse_entry(uint64_t, uint64_t, char *, ps_attributes *);
    int fuse_open(uint64_t, int, ps_file **);
    void fuse_closed(uint64_t);
    void fuse_parked(uint64_t, ps_request *, int);
}
"""

# cffi gives up the GIL around every call. For a short one, getting it back takes far longer than the call.
# A call that may wait for a disk, or for a thread that may need the GIL, must be listed here.
SLOW_CALLS = """
    hash_pages ids_assign index_find index_merge read_pages write_pages start_writeback
    open_frame data_read data_absent reader_read image_read decoded_expire
    overlay_close overlay_freeze overlay_fold layer_runs file_serve faults_run
    fuse_mount fuse_run fuse_unmount fuse_forget fuse_retry fuse_fail
""".split()  # noqa: SIM905
IS_SLOW = " || ".join(f'!strcmp(__func__, "_cffi_f_ps_{name}")' for name in SLOW_CALLS)
KEEP_GIL = f"""
#undef Py_BEGIN_ALLOW_THREADS
#undef Py_END_ALLOW_THREADS
#define Py_BEGIN_ALLOW_THREADS {{ PyThreadState *saved = ({IS_SLOW}) ? PyEval_SaveThread() : NULL;
#define Py_END_ALLOW_THREADS if (saved) PyEval_RestoreThread(saved); }}
"""


def extension() -> FFI:
    top = Path(os.path.relpath(HERE))
    ffi = FFI()
    for folder in FOLDERS:
        lines = (top / folder / f"{folder}.h").read_text().splitlines()
        ffi.cdef("\n".join(line for line in lines if not line.startswith("#")))
    ffi.cdef(CALLBACKS)
    ffi.set_source(
        "snapstore._native",
        f'#include "serve/serve.h"\n{KEEP_GIL}',
        sources=sorted(map(str, top.glob("*/*.c"))),
        depends=sorted(map(str, top.glob("*/*.h"))),
        include_dirs=[str(top)],
        libraries=["dl", "pthread"],
        extra_compile_args=FLAGS,
    )
    return ffi


if __name__ == "__main__":
    package = HERE.resolve().parent / "snapstore"
    with tempfile.TemporaryDirectory(dir=package.parent, prefix=".build-") as scratch:
        # cffi compiles from inside `tmpdir`, so relative source paths must hold there too.
        shutil.copytree(HERE, Path(scratch, "native"))
        os.chdir(package.parent)
        # Under the name that pip gives it, so that neither build hides the other.
        Path(extension().compile(tmpdir=scratch)).replace(package / "_native.abi3.so")
