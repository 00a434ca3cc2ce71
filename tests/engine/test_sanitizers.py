"""The engine's own tests again, with its C built under the address and undefined-behaviour sanitizers."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from native.build import extension

ROOT = Path(__file__).parents[2]
LOAD_AND_TEST = """
import importlib.util, sys, pytest
spec = importlib.util.spec_from_file_location("snapstore._native", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
sys.exit(pytest.main(["-qxs", "-p", "no:cacheprovider", "-m", "not slow", *sys.argv[2:]]))
"""


@pytest.mark.slow
def test_the_c_code_is_clean_under_sanitizers(tmp_path):
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.isabs(runtime):
        pytest.skip("needs gcc's libasan")
    builder = extension()
    builder.emit_c_code(str(tmp_path / "module.c"))
    library, include = tmp_path / "_native.so", sysconfig.get_path("include")
    sources = [tmp_path / "module.c", *ROOT.glob("native/*/*.c")]
    flags = [
        "-O1",
        "-fsanitize=address,undefined",
        "-fno-sanitize-recover=all",
        "-Wno-psabi",
        "-pthread",
        "-shared",
        "-fPIC",
    ]
    subprocess.run(["gcc", *flags, f"-I{include}", f"-I{ROOT}/native", *sources, "-o", library], check=True)
    environment = os.environ | {
        "LD_PRELOAD": runtime,
        "ASAN_OPTIONS": "detect_leaks=0",
        "PYTHONMALLOC": "malloc",
    }
    tests = [f"tests/engine/test_{name}.py" for name in ("kernel", "images", "decoders")]
    run = subprocess.run(
        [sys.executable, "-c", LOAD_AND_TEST, library, *tests],
        cwd=ROOT,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout[-3000:] + run.stderr[-3000:]
