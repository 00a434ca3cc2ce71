"""snapstore and its peers as whole commands, each saving and restoring steps of the corpus."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.corpus import Step
from tests.support.s3 import find_program

SNAPSTORE = Path(sys.executable).with_name("snapstore")


def environment(**more: str) -> dict[str, str]:
    """An installed package has its bytecode cached, and the user's own stores stay out of this."""
    dropped = ("PYTHONDONTWRITEBYTECODE", "SNAPSTORE_", "RESTIC_", "BORG_")
    return {name: value for name, value in os.environ.items() if not name.startswith(dropped)} | more


def program(name: str) -> str:
    return find_program(name) or sys.exit(f"{name} is needed for this row: run `scripts/setup bench`")


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def warm(*files: Path) -> None:
    """Every tool finds its input in the page cache, as it would just after a VMM wrote it."""
    buffer = bytearray(1 << 22)
    for path in files:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def check_restored(folder: Path, step: Step) -> None:
    for original in (step.mem, step.disk):
        subprocess.run(["cmp", original, folder / original.name], check=True)


class Tool:
    """Works in a folder of its own. `save` and `restore` return seconds, until all is on disk."""

    name: str

    def __init__(self, folder: Path, location: str | None = None) -> None:
        folder.mkdir(parents=True)
        self.folder = folder
        self.location = location or str(folder / "store")
        self.cache = folder / "cache"
        self.saves = 0

    def save(self, step: Step) -> float:
        self.saves += 1
        return self._timed(self._save(step), step.mem.parent)

    def restore(self, step: Step, *, check: bool = True) -> float:
        """Restore the last step saved, with an empty cache."""
        shutil.rmtree(self.cache, ignore_errors=True)
        out = self.folder / "out"
        out.mkdir()
        elapsed_s = self._timed(self._restore(), out)
        if check:
            check_restored(out, step)
        shutil.rmtree(out)
        return elapsed_s

    def stored_bytes(self) -> int:
        return size_of(Path(self.location))

    def run(self, *arguments: str | Path, cwd: Path | None = None) -> None:
        command = [*self._command(), *arguments]
        subprocess.run(command, cwd=cwd, env=self._environment(), stdout=subprocess.DEVNULL, check=True)

    def _timed(self, arguments: list[str], cwd: Path) -> float:
        os.sync()
        started = time.perf_counter()
        self.run(*arguments, cwd=cwd)
        # Not every tool syncs what it wrote, least of all on restore.
        os.sync()
        return time.perf_counter() - started

    def _environment(self) -> dict[str, str]:
        return environment()

    def _command(self) -> list[str | Path]:
        raise NotImplementedError

    def _save(self, step: Step) -> list[str]:
        raise NotImplementedError

    def _restore(self) -> list[str]:
        raise NotImplementedError


class Snapstore(Tool):
    name = "snapstore"

    def __init__(
        self, folder: Path, location: str | None = None, *, key: str = "", init: bool = True
    ) -> None:
        super().__init__(folder, location)
        self.branch = "vm"
        self._key = key
        if init:
            self.run("init", *(["--encrypt"] if key else []))

    def _environment(self) -> dict[str, str]:
        return environment(SNAPSTORE_KEY=self._key, SNAPSTORE_SPOOL=str(self.folder / "spool"))

    def _command(self) -> list[str | Path]:
        return [SNAPSTORE, "--store", self.location, "--cache", self.cache]

    def _save(self, step: Step) -> list[str]:
        return ["save", self.branch, "disk=disk", "mem=mem"]

    def _restore(self) -> list[str]:
        return ["restore", self.branch, "--into", "."]


class Restic(Tool):
    name = "restic"

    def __init__(self, folder: Path, location: str | None = None) -> None:
        super().__init__(folder, location)
        self.run("init")

    def _environment(self) -> dict[str, str]:
        return environment(RESTIC_PASSWORD="benchmark")

    def _command(self) -> list[str | Path]:
        location = self.location
        if location.startswith("s3://"):
            location = f"s3:{os.environ['AWS_ENDPOINT_URL']}/{location.removeprefix('s3://')}"
        return [program("restic"), "--quiet", "--repo", location, "--cache-dir", self.cache]

    def _save(self, step: Step) -> list[str]:
        return ["backup", "disk", "mem"]

    def _restore(self) -> list[str]:
        return ["restore", "latest", "--sparse", "--target", "."]


class Borg(Tool):
    """With zstd, which stores less than borg's default of lz4."""

    name = "borg"
    chunker = "default"

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.run("init", "--encryption=none")

    def _environment(self) -> dict[str, str]:
        return environment(
            BORG_REPO=self.location, BORG_BASE_DIR=str(self.folder), BORG_CACHE_DIR=str(self.cache)
        )

    def _command(self) -> list[str | Path]:
        return [program("borg")]

    def _save(self, step: Step) -> list[str]:
        options = ["--compression=zstd,3", f"--chunker-params={self.chunker}", "--sparse"]
        return ["create", *options, f"::{self.saves}", "disk", "mem"]

    def _restore(self) -> list[str]:
        return ["extract", "--sparse", f"::{self.saves}"]


class BorgPages(Borg):
    name = "borg, 4 KiB chunks"
    chunker = "fixed,4096"


class Zstd(Tool):
    """Each step's files, compressed whole on all cores."""

    name = "zstd -3"

    def last(self) -> Path:
        return Path(self.location, str(self.saves))

    def _command(self) -> list[str | Path]:
        return [program("zstd"), "--quiet"]

    def _save(self, step: Step) -> list[str]:
        self.last().mkdir(parents=True)
        return ["-3", "-T0", "--output-dir-flat", str(self.last()), "disk", "mem"]

    def _restore(self) -> list[str]:
        return ["-d", "--sparse", "--output-dir-flat", ".", *map(str, self.last().iterdir())]
