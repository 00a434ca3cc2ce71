"""Our declarations of libfuse's interface, against its real header."""

import re
import subprocess
from pathlib import Path

import pytest

NATIVE = Path(__file__).parents[2] / "native"
PROGRAM = """
#define FUSE_USE_VERSION 31
#include <fuse_lowlevel.h>
#include <stddef.h>
#include <string.h>
#include "serve/serve.h"
#include "serve/libfuse.h"
#define SAME(ours, theirs, f) _Static_assert(offsetof(ours, f) == offsetof(struct theirs, f), #f);
%s
_Static_assert(sizeof(lf_entry) == sizeof(struct fuse_entry_param), "entry");
_Static_assert(LF_ROOT == FUSE_ROOT_ID && LF_ATOMIC_TRUNCATE == FUSE_CAP_ATOMIC_O_TRUNC, "constants");
_Static_assert(LF_AUTO_INVALIDATE == FUSE_CAP_AUTO_INVAL_DATA, "constants");
_Static_assert(PS_SET_MODE == FUSE_SET_ATTR_MODE && PS_SET_UID == FUSE_SET_ATTR_UID, "fields");
_Static_assert(PS_SET_GID == FUSE_SET_ATTR_GID && PS_SET_SIZE == FUSE_SET_ATTR_SIZE, "fields");
static struct fuse_file_info theirs = {.writepage = 1, .keep_cache = 1};
static lf_file ours = {.writepage = 1, .keep_cache = 1};
int main(void) { return memcmp(&ours, &theirs, sizeof ours) != 0; }
"""
STRUCTURES = {
    "lf_arguments, fuse_args": "argc argv allocated",
    "lf_entry, fuse_entry_param": "ino generation attr attr_timeout entry_timeout",
    "lf_file, fuse_file_info": "flags fh",
    "lf_connection, fuse_conn_info": "max_readahead capable want max_background congestion_threshold",
    "lf_operations, fuse_lowlevel_ops": " ".join(
        re.findall(r"\.(\w+) = on_", (NATIVE / "serve/fuse.c").read_text())
    ),
}


def test_the_layouts_and_constants_are_libfuses(tmp_path):
    found = subprocess.run("pkg-config --cflags fuse3", shell=True, capture_output=True, text=True)
    if found.returncode:
        pytest.skip("needs pkg-config and libfuse3-dev")
    checks = [f"SAME({pair}, {field})" for pair, fields in STRUCTURES.items() for field in fields.split()]
    assert "SAME(lf_operations, fuse_lowlevel_ops, fallocate)" in checks
    (tmp_path / "check.c").write_text(PROGRAM % "\n".join(checks))
    flags = [*found.stdout.split(), "-D_FILE_OFFSET_BITS=64", f"-I{NATIVE}"]
    subprocess.run(["cc", *flags, tmp_path / "check.c", "-o", tmp_path / "check"], check=True)
    assert subprocess.run([tmp_path / "check"]).returncode == 0
