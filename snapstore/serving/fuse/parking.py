"""Parks the reads and writes of a mount that must wait for the store, or for disk space.

A parked request is answered later, so the mount's threads stay free for other VMs.
"""

import errno
import logging
import os
import threading
import time
from typing import Any
from weakref import WeakKeyDictionary

from snapstore.errors import NoSpace, SnapstoreError, Unavailable
from snapstore.kernel.buffers import ffi, lib, u8
from snapstore.serving.fuse.inodes import File
from snapstore.threads import ThreadPool

_THREADS_PER_FILE = 16
_WATCH_S = 0.05
_DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT)

log = logging.getLogger(__name__)


class _Parked:
    def __init__(self, file: File, request: Any) -> None:
        self.file = file
        self.request = request
        """None once it has been answered. It may only be used under `lock`."""
        self.lock = threading.Lock()
        self.verb = "read" if request.kind == lib.PS_READ else "write"
        self.offset: int = request.offset
        self.is_writeback = bool(request.writeback)
        self.deadline = time.monotonic() + file.source.deadline_s
        self.needs_room = False


class Parking:
    def __init__(self) -> None:
        self._parked: set[_Parked] = set()
        self._changed = threading.Condition()
        # Threads for each file, so that one VM waiting on the store holds up no other.
        self._threads: WeakKeyDictionary[File, ThreadPool] = WeakKeyDictionary()
        threading.Thread(target=self._watch, name="parking", daemon=True).start()

    def park(self, file: File, request: Any, error: int) -> None:
        parked = _Parked(file, request)
        with parked.lock:
            with self._changed:
                self._parked.add(parked)
            self._route(parked, error)
        with self._changed:
            self._changed.notify()

    def fail_all(self) -> None:
        with self._changed:
            waiting = list(self._parked)
        for parked in waiting:
            cause = "room for its layer" if parked.needs_room else "the store"
            error = (NoSpace if parked.needs_room else Unavailable)(
                f"it waited for {cause} until the unmount"
            )
            with parked.lock:
                self._fail(parked, error)

    def _route(self, parked: _Parked, error: int) -> None:
        """Act on the outcome of an attempt."""
        self._set_needs_room(parked, error in _DISK_IS_FULL and parked.verb == "write")
        if not error:
            self._end(parked)
        elif error == lib.PS_MISSING:
            with self._changed:
                if parked.file not in self._threads:
                    self._threads[parked.file] = ThreadPool(_THREADS_PER_FILE, "fetch")
                threads = self._threads[parked.file]
            threads.submit(self._fetch, parked, parked.request.first, parked.request.count)
        elif not parked.needs_room:
            self._fail(parked, SnapstoreError(os.strerror(error)), error if error == errno.ESTALE else None)

    def _fetch(self, parked: _Parked, first: int, count: int) -> None:
        try:
            pages = u8(parked.file.source.fetch(first, count)) if parked.request else None
        except Exception as error:
            if not isinstance(error, SnapstoreError):
                log.exception("fetching pages of %s failed", parked.file.source.name)
            with parked.lock:
                self._fail(parked, SnapstoreError(str(error)))
        else:
            self._retry(parked, pages)

    def _retry(self, parked: _Parked, pages: Any = None) -> None:
        with parked.lock:
            if parked.request:
                parked.request.supplied = pages or ffi.NULL
                self._route(parked, lib.ps_fuse_retry(parked.request))

    def _watch(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._parked)
            time.sleep(_WATCH_S)
            with self._changed:
                waiting = sorted(self._parked, key=lambda parked: parked.deadline)
            still_full: set[File] = set()
            for parked in waiting:
                if parked.needs_room and parked.file not in still_full:
                    self._retry(parked)
                    still_full |= {parked.file} if parked.needs_room else set()
                with parked.lock:
                    self._expire(parked)

    def _expire(self, parked: _Parked) -> None:
        """Fail a request past its deadline. A dirty page waits for space for ever, or would be lost."""
        waited_s = parked.file.source.deadline_s
        if parked.file.closed:
            self._fail(parked, SnapstoreError("its view is closed"), errno.ESTALE)
        elif time.monotonic() > parked.deadline and not parked.needs_room:
            self._fail(parked, Unavailable(f"the store gave no answer in {waited_s:g} s"))
        elif time.monotonic() > parked.deadline and not parked.is_writeback:
            self._fail(parked, NoSpace(f"its layer found no room in {waited_s:g} s"))

    def _set_needs_room(self, parked: _Parked, needs_room: bool) -> None:
        if (overlay := parked.file.overlay) and needs_room != parked.needs_room:
            with self._changed:
                parked.needs_room = needs_room
                overlay.waiting_for_room += 1 if needs_room else -1
                if needs_room and overlay.waiting_for_room == 1:
                    log.warning(
                        "writes to %s wait for room on the disk of its layers", parked.file.source.name
                    )

    def _fail(self, parked: _Parked, error: SnapstoreError, code: int | None = None) -> None:
        if not parked.request:
            return
        file = parked.file
        if file.overlay and parked.is_writeback:
            file.overlay.fail(error)
        if not file.closed:
            log.error("cannot %s %s at byte %d: %s", parked.verb, file.source.name, parked.offset, error)
        self._set_needs_room(parked, False)
        lib.ps_fuse_fail(parked.request, code or (errno.ENOSPC if isinstance(error, NoSpace) else errno.EIO))
        self._end(parked)

    def _end(self, parked: _Parked) -> None:
        parked.request = None
        with self._changed:
            self._parked.discard(parked)
