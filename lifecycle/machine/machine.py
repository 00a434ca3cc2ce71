"""One running VM, and the cutting of its checkpoints."""

import asyncio
import contextlib
import errno
import functools
import logging
import secrets
import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from lifecycle.images.disk import copy_sparse
from lifecycle.machine import usage
from lifecycle.machine.description import LABEL, Description, Incompatible, describe
from lifecycle.machine.ending import says_halted
from lifecycle.machine.unsaved import Unsaved
from lifecycle.machine.vmm import AgentAddress, Driver, Shape, VmmError
from snapstore.errors import NoSpace, NotFound, SnapstoreError
from snapstore.results import SnapshotInfo
from snapstore.serving.linux import heap

if TYPE_CHECKING:
    from snapstore.serving import Frozen, PageServer, View
    from snapstore.store import Store

log = logging.getLogger(__name__)

BOOT_IMAGES = ("kernel", "initrd")
"""Kept in every snapshot, so that any node can boot it from its disk."""
MEMORY_IMAGES = ("mem", "state")
_EXIT_PATIENCE_S = 0.5


class Cut(NamedTuple):
    id: str
    frozen_s: float
    new_bytes: int
    staged: bool


class Machine:
    """Thread-safe. `Host` makes one and starts it by `load`, `reboot` or `boot`."""

    def __init__(self, driver: Driver, folder: Path, shape: Shape, namespace: str | None) -> None:
        self.shape = shape
        self.base: str | None = None
        """The snapshot that it was started on or last saved as."""
        self.started_on: str | None = None
        """The snapshot whose pages it reads for as long as it runs."""
        self._driver = driver
        self._server: PageServer | None = None
        self._flushed_bytes = 0
        self._folder = folder
        self._store: Store | None = None
        self._view: View | None = None
        self._plain: list[str] = []
        """Images that the VM writes to plain files, which a checkpoint must copy whole."""
        self._unsaved = Unsaved(folder)
        self._doubtful_cuts: set[str] = set()
        self._one_checkpoint = threading.Lock()
        self._one_stop = threading.Lock()
        self._guard = threading.Lock()
        self._held = False
        self._parked = False
        """Left frozen by a checkpoint. It is not `_held`, since a failed checkpoint must undo no `freeze`."""
        self._cutting = False
        self._paused = False
        self._stop_reason: str | None = None
        self._vm = driver.create(folder, shape, namespace)

    @property
    def agent(self) -> AgentAddress:
        return self._vm.agent

    @property
    def pid(self) -> int:
        return self._vm.process.pid

    @property
    def frozen(self) -> bool:
        return self._held or self._parked

    @property
    def stopped(self) -> bool:
        return self._stop_reason is not None

    @property
    def end_reason(self) -> str | None:
        """Why the VMM has exited, if it has."""
        ended = self._vm.process.ended
        return (self._stop_reason or ended.result()) if ended.done() else None

    @property
    def says_halted(self) -> bool:
        return says_halted(self._vm.process.console(100))

    def disk_bytes(self) -> int:
        """What it holds on the node's disk."""
        total = usage.folder_bytes(self._folder)
        if self._server is None or self._view is None:
            return total + usage.folder_bytes(self._vm.images)
        return total + usage.layer_bytes(self._server, self._view)

    def unflushed_bytes(self) -> int:
        """At most this much of its writes is in the host's page cache, and takes no room on the disk yet."""
        return max(usage.dirtied_bytes(self.pid) - self._flushed_bytes, 0) if self._view else 0

    def flush(self) -> None:
        if self._view is not None:
            dirtied = usage.dirtied_bytes(self.pid)
            self._view.flush()
            self._flushed_bytes = dirtied

    def abort(self, reason: str) -> None:
        """Ends the VMM. Unlike after `stop`, a checkpoint can still save the disk."""
        self._vm.process.abort(reason)

    def console(self) -> str:
        return self._vm.process.console()

    def load(
        self, store: "Store", server: "PageServer | None", info: SnapshotInfo, hint: bool = True
    ) -> None:
        """With `hint`, the pages that the guest touches first are stored as the snapshot's hint."""
        written = ["disk", "mem"] if self._driver.writes_memory else ["disk"]
        files = self._open(store, server, info, ["disk", "mem"], written, ["state"], resuming=True, hint=hint)
        self._vm.load(files["state"].read_bytes())

    def reboot(
        self, store: "Store", server: "PageServer | None", info: SnapshotInfo, kernel_options: str = ""
    ) -> None:
        """Boots a snapshot's disk, and leaves its memory aside."""
        files = self._open(store, server, info, ["disk"], ["disk"], list(BOOT_IMAGES), resuming=False)
        self._boot(files["kernel"], files["initrd"], kernel_options)

    def boot(
        self, store: "Store | None", kernel: Path, initrd: Path, disk: Path, kernel_options: str = ""
    ) -> None:
        """Boots a copy of a disk that no snapshot holds."""
        self._store = store
        self._plain.append("disk")
        copy_sparse(disk, self._vm.images / "disk")
        copies = [shutil.copyfile(path, self._unsaved.new_path()) for path in (kernel, initrd)]
        for name, copy in zip(BOOT_IMAGES, copies, strict=True):
            self._unsaved.add(name, copy)
        self._boot(copies[0], copies[1], kernel_options)

    def freeze(self) -> None:
        """Stops the guest at once. A signal does it, since a VMM that waits for a page answers no request."""
        with self._guard:
            self._held = True
            if not self._cutting:
                self._vm.process.signal(signal.SIGSTOP)

    def thaw(self) -> None:
        with self._guard:
            self._held = self._parked = False
            if not self._cutting:
                self._run()

    def checkpoint(
        self,
        branch: str,
        *,
        epoch: int | None = None,
        labels: Mapping[str, str] | None = None,
        stage: bool = False,
        may_upload: bool = False,
        stay_frozen: bool = False,
        on_cut: Callable[[], None] | None = None,
        disk_alone: bool = False,
    ) -> Cut:
        """Saves memory, disk and devices as they are at one instant, on top of `base`.

        If it fails, the guest runs as before, and the next checkpoint holds this one's pages too.
        With `may_upload`, one that the spool has no room for goes straight to the store.
        `disk_alone` is for a VMM that has exited, and saves the disk as it was left.
        """
        with self._one_checkpoint, self._explained():
            store = self._store
            if store is None:
                raise VmmError("the machine was booted without a store")
            self._settle_doubts(store, branch)
            was_parked = self._parked
            layers = None
            try:
                layers, frozen_s = (self._cut_disk(), 0.0) if disk_alone else self._cut(stay_frozen)
                if on_cut is not None:
                    on_cut()
                if stay_frozen:
                    self.save_working_set()
                images = {**(layers.deltas if layers else {}), **self._unsaved.images()}
                drop: list[str] = []
                if disk_alone:
                    images = {name: image for name, image in images.items() if name not in MEMORY_IMAGES}
                    drop = [name for name in store.show(str(self.base)).images if name in MEMORY_IMAGES]
                description = Description(self._driver.fingerprint, self.shape, secrets.token_hex(8))
                self._doubtful_cuts.add(description.cut)
                save = functools.partial(
                    store.save,
                    branch,
                    images,
                    parent=self.base,
                    keep=[name for name in BOOT_IMAGES if name not in images],
                    drop=drop,
                    labels={**(labels or {}), LABEL: description.label()},
                    epoch=epoch,
                )
                try:
                    saved = save(stage=stage, pin_base=False)
                except NoSpace:
                    if not (stage and may_upload):
                        raise
                    saved = save(stage=False)
            except BaseException:
                with contextlib.suppress(VmmError), self._guard:
                    self._parked &= was_parked
                    if not self.frozen and not disk_alone:
                        self._run()
                with contextlib.suppress(SnapstoreError):
                    if self._view is not None and layers is not None:
                        self._view.abandon(layers)
                raise
            self.base = saved.id
            self._doubtful_cuts.clear()
            self._unsaved.clear()
            try:
                if self._view is not None and layers is not None:
                    self._view.saved(layers, saved.id)
            except SnapstoreError as error:
                # The checkpoint stands. The same writes will be saved once more.
                log.warning("cannot settle the layers of %s: %s", saved.id, error)
            return Cut(saved.id, frozen_s, saved.new_bytes, saved.staged)

    def save_working_set(self) -> None:
        """Stores the pages touched since the start as the snapshot's hint, ahead of the usual time."""
        try:
            if self._view is not None:
                self._view.save_working_set()
        except SnapstoreError as error:
            log.warning("cannot store the working set of %s: %s", self.base, error)

    def stop(self, reason: str = "the machine was stopped") -> None:
        """Kills the VMM and removes all that it had on this host. Safe to repeat."""
        with self._one_stop:
            if self._stop_reason is not None:
                return
            ended = self._vm.process.ended
            self._stop_reason = ended.result() if ended.done() else reason
            try:
                self._vm.process.signal(signal.SIGKILL)
                # A VMM cannot exit while its writes wait for room on the disk. Closing the view fails them.
                if self._vm.process.pid and not futures.wait([ended], _EXIT_PATIENCE_S).done:
                    self._close_view()
                self._vm.kill()
            finally:
                self._close_view()
                shutil.rmtree(self._folder, ignore_errors=True)
                heap.trim_soon()

    async def ended(self) -> str:
        """Waits until the VMM has exited, and says why it has."""
        reason = await asyncio.wrap_future(self._vm.process.ended)
        return self._stop_reason or reason

    def _close_view(self) -> None:
        with contextlib.suppress(SnapstoreError):
            if self._view is not None:
                self._view.close()

    def _open(
        self,
        store: "Store",
        server: "PageServer | None",
        info: SnapshotInfo,
        used: list[str],
        written: list[str],
        read: list[str],
        *,
        resuming: bool,
        hint: bool = False,
    ) -> dict[str, Path]:
        """Gives the VM the images `used`, and returns paths for those that we `read`."""
        self._store, self._server = store, server
        self.base = self.started_on = info.id
        if server is None:
            files = {name: self._folder / name for name in read}
            store.restore(info.id, files | {name: self._vm.images / name for name in used})
            self._plain += written
            return files
        if hint:
            self._view = server.attach(info.id, writable=written, uid=self._vm.uid)
        else:
            # A boot reads other pages than a resume does, so it has no use for the hint either.
            self._view = server.attach(
                info.id, writable=written, uid=self._vm.uid, prefetch=resuming, record_s=0
            )
        for name in used:
            self._vm.link(name, self._view.path(name))
        return {name: self._view.path(name) for name in read}

    def _boot(self, kernel: Path, initrd: Path, kernel_options: str = "") -> None:
        if self._driver.writes_memory:
            self._plain.append("mem")
            with (self._vm.images / "mem").open("wb") as memory:
                memory.truncate(self.shape.memory_mib << 20)
        self._vm.boot(kernel, initrd, kernel_options)

    def _cut(self, stay_frozen: bool) -> tuple["Frozen | None", float]:
        # No new Diff is cut until the earlier ones are one file, so failures cannot pile them up.
        self._unsaved.merge()
        # Whatever is written back now need not be while the guest is frozen.
        self.flush()
        with self._guard:
            self._cutting = True
            self._vm.process.signal(signal.SIGCONT)
        started = time.monotonic()
        try:
            self._paused = True
            self._vm.pause()
            self._take_files()
            layers = self._view.freeze() if self._view is not None else None
            self._flushed_bytes = usage.dirtied_bytes(self.pid)
        finally:
            with self._guard:
                self._cutting = False
                self._parked |= stay_frozen
                if not self.frozen:
                    self._run()
        return layers, time.monotonic() - started

    def _cut_disk(self) -> "Frozen | None":
        if self._view is not None:
            return self._view.freeze()
        with self._unsaved.adding("disk") as path:
            copy_sparse(self._vm.images / "disk", path)
        return None

    def _take_files(self) -> None:
        memory = self._unsaved.new_path()
        saved = self._vm.save(memory)
        # Noted before anything else can fail: the VMM will not give these pages again.
        if not self._driver.writes_memory:
            self._unsaved.add("mem", memory, diff=saved.diff)
        with self._unsaved.adding("state") as path:
            path.write_bytes(saved.state)
        for name in self._plain:
            with self._unsaved.adding(name) as path:
                copy_sparse(self._vm.images / name, path)

    def _run(self) -> None:
        self._vm.process.signal(signal.SIGCONT)
        if self._paused and self.end_reason is None:
            self._vm.resume()
            self._paused = False

    def _settle_doubts(self, store: "Store", branch: str) -> None:
        """A save that failed may have landed all the same. If so it is the head, and our new base."""
        if not self._doubtful_cuts:
            return
        with contextlib.suppress(NotFound, Incompatible):
            head = store.branch(branch).head
            if head not in (None, self.base) and describe(store.show(head or "")).cut in self._doubtful_cuts:
                self.base = head

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        if self._stop_reason is not None:
            raise VmmError(self._stop_reason)
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise NoSpace(f"the disk that holds {self._folder} is full") from error
            raise VmmError(self._stop_reason or f"cannot cut a checkpoint: {error}") from error
