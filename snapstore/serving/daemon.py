"""The page server's process. It takes its settings on standard input, and ends when that closes.

It never saves, so it never opens the index; and it never opens a file of its own mount, since a
process that is killed while it holds one can wait for itself for ever.
"""

import contextlib
import gc
import json
import logging
import os
import resource
import signal
import sys
import threading
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pyfuse3

from snapstore.errors import SnapstoreError, Unsupported
from snapstore.serving import control, heap, sockets
from snapstore.serving.filesystem import FileSystem
from snapstore.serving.fuse_loop import FuseLoop
from snapstore.serving.tree import Tree
from snapstore.store import Store

_MAX_REQUESTS = 1024
_FAREWELL_S = 20


class Daemon:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._folder = Path(settings["folder"])
        self._mountpoint = Path(settings["mountpoint"])
        self._flat: bool = settings["flat"]
        options = settings["options"]
        if isinstance(options.get("key"), list):
            options["key"] = bytes(options["key"])
        self._store = Store(settings["location"], **options)
        self._tree = Tree(self._store, self._folder / "layers", settings["deadline_s"], self._flat)
        self._loop = FuseLoop()
        # Held while libfuse's session is used from outside the loop.
        self._session = threading.Lock()
        self._unmounted = threading.Event()
        self._orphaned = threading.Event()

    def run(self) -> None:
        listener = sockets.listen(self._folder / "control")
        self._mount()
        tree = self._tree
        verbs = (tree.attach, tree.find, tree.prefetch, tree.save_working_set, tree.freeze, tree.deltas)
        table = {verb.__name__: verb for verb in (*verbs, tree.saved, tree.merge, self.detach, self.unmount)}
        threading.Thread(target=control.answer_forever, args=(listener, table), daemon=True).start()
        gc.freeze()
        try:
            self._loop.run(_MAX_REQUESTS)
        finally:
            with self._session:
                pyfuse3.close(unmount=True)
                self._unmounted.set()
        _tell(control.encode({"result": "unmounted"}))
        # The layers stay on offer after the unmount, so that they can still be saved.
        self._orphaned.wait()
        (self._folder / "control").unlink(missing_ok=True)
        tree.close(keep_layers=self._flat)
        self._store.close()

    def detach(self, view: str) -> None:
        self._tree.detach(view)
        heap.trim_soon()
        with self._session, contextlib.suppress(FileNotFoundError):
            if not self._unmounted.is_set() and not self._flat:
                # Frees the view's page cache now, and not when memory runs short.
                pyfuse3.invalidate_entry(pyfuse3.ROOT_INODE, view.encode())

    def unmount(self) -> None:
        with self._session:
            if not self._unmounted.is_set():
                pyfuse3.terminate()
        self._unmounted.wait()

    def _mount(self) -> None:
        # The source names the control socket, which is how `capture` gets from a file to its layer.
        source = quote(os.fsencode(self._folder / "control"))
        options = {"default_permissions", "subtype=snapstore", f"fsname={source}", "noatime"}
        if os.geteuid() == 0:
            options.add("allow_other")
        filesystem = FileSystem(self._tree, self._loop, str(self._folder), self._started)
        try:
            pyfuse3.init(filesystem, str(self._mountpoint), options)
        except RuntimeError:
            raise Unsupported(f"the kernel refused a FUSE mount on {self._mountpoint}") from None

    def _started(self) -> None:
        threading.Thread(target=self._follow_parent, daemon=True).start()

    def _follow_parent(self) -> None:
        _tell(control.encode({"result": "mounted"}))
        while os.read(0, 4096):
            pass
        # A store that is down must not keep this process alive, and its pins lapse by themselves.
        signal.alarm(_FAREWELL_S)
        self.unmount()
        self._orphaned.set()


def _tell(line: bytes) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(1, line)


def main() -> None:
    logging.basicConfig(format="snapstore: %(message)s")
    # A signal meant for the whole service must leave the layers to the parent, which may save them.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # A fault waits out this interval whenever a prefetch is busy in Python.
    sys.setswitchinterval(0.0005)
    heap.use_one_arena()
    status = 0
    try:
        Daemon(json.loads(sys.stdin.buffer.readline())).run()
    except (SnapstoreError, OSError) as error:
        _tell(control.failure(error))
        status = 1
    # Threads may still be waiting on the store.
    os._exit(status)


if __name__ == "__main__":
    main()
