"""Files cut from a VM that no snapshot holds yet."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from lifecycle.images.disk import copy_data
from snapstore.results import Delta, Patch


class Unsaved:
    """Keeps each image's changes until a save succeeds, so that a failed save loses no page."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._serial = count()
        self._files: dict[str, list[Path]] = {}
        self._whole: set[str] = set()

    def new_path(self) -> Path:
        return self._folder / f"cut-{next(self._serial)}"

    def add(self, image: str, path: Path, *, diff: bool = False) -> None:
        """Takes over a file: the whole image, or a Diff against whatever came before."""
        earlier = self._files.setdefault(image, [])
        superseded = [] if diff else earlier
        self._files[image] = [*earlier, path] if diff else [path]
        if not diff:
            self._whole.add(image)
        for old in superseded:
            old.unlink()

    @contextmanager
    def adding(self, image: str) -> Iterator[Path]:
        """Gives a path to write the whole image to."""
        path = self.new_path()
        try:
            yield path
        except BaseException:
            path.unlink(missing_ok=True)
            raise
        self.add(image, path)

    def merge(self) -> None:
        """Leaves one file for each image, however many saves have failed."""
        for files in self._files.values():
            while len(files) > 1:
                copy_data(files[1], files[0])
                files.pop(1).unlink()

    def images(self) -> dict[str, Path | Delta]:
        self.merge()
        images: dict[str, Path | Delta] = {}
        for image, files in self._files.items():
            whole = image in self._whole
            images[image] = files[0] if whole else Delta(files[0].stat().st_size, [Patch(files[0])])
        return images

    def clear(self) -> None:
        saved, self._files, self._whole = self._files, {}, set()
        for files in saved.values():
            for path in files:
                path.unlink()
