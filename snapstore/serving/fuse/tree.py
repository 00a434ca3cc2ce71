"""What a page server shows: a folder of files for each view, over snapshots that views share."""

import itertools
import logging
import os
import shutil
import stat
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from snapstore.errors import InvalidInput, NotFound
from snapstore.read.snapshot import Snapshot, view_of
from snapstore.serving.fuse.inodes import ROOT_INODE, File, Folder, Inode
from snapstore.serving.pages.arrivals import Arrivals
from snapstore.serving.pages.layers import Overlay
from snapstore.serving.pages.source import ServedImage
from snapstore.serving.pages.working_set import Runs, WorkingSet
from snapstore.store import Store

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Shared:
    """An open snapshot. Its read-only files have one inode each, and so one page cache."""

    snapshot: Snapshot
    working_set: WorkingSet
    arrivals: Arrivals
    files: dict[str, File] = field(default_factory=dict)
    views: int = 0


@dataclass(eq=False)
class _View:
    shared: _Shared
    folder: Folder
    overlays: dict[str, Overlay]
    bases: dict[str, tuple[str, str]]
    """The snapshot and image that each overlay's unsaved writes apply to."""
    parent: str
    recording: bool
    generation: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)


class MountTree:
    """Each view is a folder of the root. With `flat` there is one view, and its files lie in the root."""

    def __init__(self, store: Store, layers: Path, deadline_s: float, flat: bool) -> None:
        self.root = Folder(inode=ROOT_INODE, mode=stat.S_IFDIR | 0o700)
        self.nodes: dict[int, Inode] = {ROOT_INODE: self.root}
        self._store = store
        self._layers = layers
        self._deadline_s = deadline_s
        self._flat = flat
        self._inodes = itertools.count(ROOT_INODE + 1)
        self._shared: dict[str, _Shared] = {}
        self._views: dict[str, _View] = {}
        self._lock = threading.Lock()

    def attach(
        self,
        rev: str,
        writable: Sequence[str] | Literal[True],
        uid: int | None,
        record_s: float,
        prefetch: bool = True,
        fill: bool = True,
    ) -> dict[str, Any]:
        shared = self._acquire(rev, prefetch, fill, record_s > 0)
        writable = list(shared.files) if writable is True else writable
        name = os.urandom(8).hex()
        try:
            if unknown := sorted(set(writable) - set(shared.files)):
                raise NotFound(f"{rev} has no image named {unknown[0]!r}")
            (self._layers / name).mkdir()
        except BaseException:
            self._release(shared)
            raise
        folder = self.root if self._flat else Folder(inode=next(self._inodes), mode=self.root.mode)
        overlays = {}
        for index, (image, file) in enumerate(sorted(shared.files.items())):
            if image in writable:
                overlays[image] = Overlay(self._layers / name / str(index), file.source.size)
                file = self._file(shared, image, overlays[image])
                file.uid = file.uid if uid is None else uid
            folder.add(image.encode(), file)
        snapshot = shared.snapshot.id
        with self._lock:
            bases = {image: (snapshot, image) for image in overlays}
            recording = shared.working_set.record(record_s)
            self._views[name] = _View(shared, folder, overlays, bases, snapshot, recording)
            self.nodes.update({node.inode: node for node in (folder, *folder.children.values())})
            if not self._flat:
                self.root.add(name.encode(), folder)
        return self._describe(name)

    def find(self, inode: int) -> tuple[dict[str, Any], str] | None:
        """The view and image of a writable file."""
        for name, view in list(self._views.items()):
            for image in view.overlays:
                if view.folder.children[image.encode()].inode == inode:
                    return self._describe(name), image
        return None

    def prefetch(self, view: str, after: int) -> list[Runs]:
        shared = self._view(view).shared
        if not after:
            # The view may close meanwhile, and its snapshot must not close under the fetch.
            with self._lock:
                if not shared.views:
                    return []
                shared.views += 1
            shared.arrivals.start(then=lambda: self._release(shared))
        return shared.arrivals.after(after)

    def save_working_set(self, view: str) -> None:
        if (found := self._view(view)).recording:
            found.shared.working_set.save()

    def check(self, view: str) -> None:
        for overlay in self._view(view).overlays.values():
            overlay.check()

    def freeze(self, view: str) -> dict[str, Any]:
        found = self._view(view)
        with found.lock:
            self.check(view)
            found.generation += 1
            for overlay in found.overlays.values():
                overlay.freeze(found.generation)
            return {"generation": found.generation, "parent": found.parent, "bases": dict(found.bases)}

    def deltas(self, view: str, generation: int, with_saved: bool) -> dict[str, Any]:
        overlays = self._view(view).overlays
        return {image: overlay.delta(generation, with_saved) for image, overlay in overlays.items()}

    def saved(self, view: str, generation: int, snapshot: str, names: Mapping[str, str]) -> None:
        found = self._view(view)
        if unknown := sorted(set(names) - set(found.overlays)):
            raise InvalidInput(f"{unknown[0]!r} is not a writable image of this view")
        with found.lock:
            found.parent = snapshot
            for image, saved_as in names.items():
                found.overlays[image].mark_saved(generation)
                found.bases[image] = (snapshot, saved_as)
        self.merge(view, generation)

    def merge(self, view: str, generation: int) -> None:
        found = self._view(view)
        with found.lock:
            # A save of a later freeze may still be reading the files that a merge would remove.
            if generation != found.generation:
                return
            for overlay in found.overlays.values():
                try:
                    overlay.merge(generation)
                except OSError as error:
                    log.warning("cannot merge frozen layers, so they stay apart: %s", error)

    def detach(self, view: str, keep_layers: bool = False) -> None:
        with self._lock:
            found = self._views.pop(view, None)
            if found is None:
                return
            self._remove([found.folder.children[image.encode()] for image in found.overlays])
            if not self._flat:
                self.root.remove(view.encode())
                del self.nodes[found.folder.inode]
        with found.lock:
            for overlay in found.overlays.values():
                overlay.close()
        if not keep_layers:
            shutil.rmtree(self._layers / view, ignore_errors=True)
        if found.recording:
            found.shared.working_set.save()
        self._release(found.shared)

    def close(self, keep_layers: bool) -> None:
        for view in list(self._views):
            self.detach(view, keep_layers)

    def _describe(self, name: str) -> dict[str, Any]:
        view = self._view(name)
        return {
            "name": name,
            "snapshot": view.shared.snapshot.id,
            "sizes": {image: file.source.size for image, file in view.shared.files.items()},
            "writable": list(view.overlays),
        }

    def _view(self, name: str) -> _View:
        if (view := self._views.get(name)) is None:
            raise NotFound("the view is closed")
        return view

    def _remove(self, files: Iterable[Inode]) -> None:
        for file in files:
            del self.nodes[file.inode]
            if isinstance(file, File):
                file.close()

    def _acquire(self, rev: str, prefetch: bool, fill: bool, will_record: bool) -> _Shared:
        with self._lock:
            if (shared := self._shared.get(rev)) is not None:
                shared.views += 1
                return shared
        snapshot = self._store.open(rev, expect="working set" if prefetch else "pages")
        try:
            working_set = WorkingSet(snapshot, fill=fill, will_record=will_record)
            opened = _Shared(snapshot, working_set, Arrivals(working_set))
            opened.files = {image: self._file(opened, image, None) for image in working_set.touches}
        except BaseException:
            snapshot.close()
            raise
        with self._lock:
            shared = self._shared.setdefault(snapshot.id, opened)
            shared.views += 1
            self.nodes.update({file.inode: file for file in shared.files.values()})
        if shared.snapshot is not snapshot:
            working_set.close()
            snapshot.close()
        return shared

    def _release(self, shared: _Shared) -> None:
        with self._lock:
            shared.views -= 1
            if shared.views:
                return
            del self._shared[shared.snapshot.id]
            self._remove(shared.files.values())
        shared.working_set.close()
        shared.snapshot.close()

    def _file(self, shared: _Shared, image: str, overlay: Overlay | None) -> File:
        return File(
            inode=next(self._inodes),
            mode=stat.S_IFREG | (0o600 if overlay else 0o444),
            time=view_of(shared.snapshot).manifest.link.time,
            source=ServedImage(shared.snapshot, image, self._deadline_s),
            touches=shared.working_set.touches[image],
            overlay=overlay,
        )
