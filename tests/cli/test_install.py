"""Built packages work outside the checkout.

The dependencies come from the running environment, so that no index is needed.
"""

import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.cli.shell import CHECKOUT, image

pytestmark = pytest.mark.slow

SOURCES = (
    "snapstore",
    "gateway",
    "lifecycle",
    "native",
    "pyproject.toml",
    "setup.py",
    "MANIFEST.in",
    "README.md",
)


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    copy = tmp_path / "source"
    copy.mkdir()
    for name in SOURCES:
        if (CHECKOUT / name).is_dir():
            shutil.copytree(
                CHECKOUT / name, copy / name, ignore=shutil.ignore_patterns("*.so", "__pycache__")
            )
        else:
            shutil.copy(CHECKOUT / name, copy)
    return copy


def install_and_use(requirement, source, home):
    venv.create(home / "venv")
    python, command = home / "venv/bin/python", home / "venv/bin/snapstore"
    packages = next((home / "venv").glob("lib/python*/site-packages"))
    # A folder named in a .pth file is searched, but its own .pth files, which lead to the checkout, are not.
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    options = ("--no-index", "--no-deps", "--no-build-isolation", "--no-compile", "--ignore-installed")
    run(python, "-m", "pip", "install", *options, requirement, cwd=home)
    shutil.rmtree(source)

    found = run(python, "-c", "import snapstore._native as native; print(native.__file__)", cwd=home)
    assert Path(found.strip()).parent == packages / "snapstore"
    assert (packages / "snapstore/py.typed").exists()
    (home / "vm.mem").write_bytes(image(1, tail=7))
    run(command, "--store", "store", "save", "vm", "mem=vm.mem", cwd=home)
    run(command, "--store", "store", "restore", "vm", "--into", "out", cwd=home)
    assert (home / "out/mem").read_bytes() == image(1, tail=7)
    assert run(command, "--version", cwd=home).split()[1][0].isdigit()


def test_a_wheel_built_from_an_sdist(source, tmp_path):
    # With neither --sdist nor --wheel, the wheel is built from the unpacked sdist.
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", cwd=source)
    install_and_use(next((tmp_path / "dist").glob("*.whl")), source, tmp_path)


@pytest.mark.long
def test_an_install_from_git(source, tmp_path):
    shutil.copy(CHECKOUT / ".gitignore", source)
    run("git", "init", "-q", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-qm", "All", cwd=source)
    install_and_use(f"git+file://{source}", source, tmp_path)
