"""A copy of the host's Python for the agent, so that it runs on any root file system."""

import io
import re
import subprocess
import sys
import sysconfig
import tarfile
from collections.abc import Iterator
from pathlib import Path

from lifecycle.images.cache import cached
from lifecycle.images.errors import ImageError
from lifecycle.images.programs import find_program

_HOME = "/.snapbox"
GUEST_PYTHON = f"{_HOME}/python"
_LEFT_OUT = re.compile(
    r"site-packages|dist-packages|tests?|idlelib|_?tkinter.*|turtledemo|ensurepip|lib2to3|pydoc_data"
    r"|config-.*|_test.*|sitecustomize.*|.*\.opt-\d\.pyc"
)


def python_tarball() -> Path:
    """The interpreter, its standard library and the shared libraries that they load, all under /.snapbox."""
    program = Path(sys.executable).resolve()

    def build(folder: Path) -> None:
        library = Path(sysconfig.get_path("stdlib"))
        files = {f"{sys.platlibdir}/{library.name}/{p.relative_to(library)}": p for p in _walk(library)}
        files["bin/python3"] = program
        shared = _shared_libraries([program, *(p for p in files.values() if p.suffix == ".so")])
        files |= {f"shared/{path.name}": path for path in shared}
        loader = next((path.name for path in shared if path.name.startswith("ld-")), None)
        launch = f"{_HOME}/shared/{loader} --library-path {_HOME}/shared " if loader else ""
        script = f'#!/run/snapbox/busybox sh\nexec {launch}{_HOME}/bin/python3 "$@"\n'.encode()
        with tarfile.open(folder / "python.tar", "w", dereference=True) as archive:
            for name, path in files.items():
                archive.add(path, f"{_HOME}/{name}", filter=_owned_by_root)
            entry = tarfile.TarInfo(GUEST_PYTHON)
            entry.size, entry.mode = len(script), 0o755
            archive.addfile(entry, io.BytesIO(script))

    return cached("python", [str(program), sys.version], build) / "python.tar"


def _walk(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if _LEFT_OUT.fullmatch(path.name):
            continue
        if path.is_dir():
            yield from _walk(path)
        elif path.is_file():
            yield path


def _shared_libraries(programs: list[Path]) -> set[Path]:
    command = [find_program("ldd", "libc-bin"), *map(str, programs)]
    listing = subprocess.run(command, capture_output=True, text=True).stdout
    if not listing:
        raise ImageError(f"ldd cannot list the libraries of {programs[0]}")
    return {Path(path) for path in re.findall(r"(?:=> |^\t)(/.*) \(0x", listing, re.MULTILINE)}


def _owned_by_root(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid = entry.gid = 0
    entry.mode = 0o755
    return entry
