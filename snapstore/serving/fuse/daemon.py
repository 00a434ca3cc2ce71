"""The page server's process. It takes its settings on standard input, and ends when that closes.

It never opens a file of its own mount. If it were killed with one open, closing that file would wait for
an answer from the dying process itself, for ever.
"""

import contextlib
import json
import logging
import os
import signal
import threading
from pathlib import Path
from typing import Any
from urllib.parse import quote

from snapstore.backends.protocol import Traffic, traffic_of
from snapstore.errors import SnapstoreError
from snapstore.serving.fuse import control
from snapstore.serving.fuse.filesystem import FileSystem
from snapstore.serving.fuse.tree import MountTree
from snapstore.serving.linux import heap, sockets
from snapstore.serving.pages import lifetime
from snapstore.store import Store

_LAST_RESORT_S = 20


class Daemon:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._folder = Path(settings["folder"])
        self._mountpoint = Path(settings["mountpoint"])
        self._flat: bool = settings["flat"]
        options = settings["options"]
        if isinstance(options.get("key"), list):
            options["key"] = bytes(options["key"])
        self._store = Store(settings["location"], **options)
        self._tree = MountTree(self._store, self._folder / "layers", settings["deadline_s"], self._flat)
        self._filesystem = FileSystem(self._tree.nodes, self._started)
        self._orphaned = threading.Event()

    def run(self) -> None:
        listener = sockets.listen(self._folder / "control")
        self._mount()
        tree = self._tree
        verbs = (
            tree.attach,
            tree.find,
            tree.prefetch,
            tree.save_working_set,
            tree.check,
            tree.freeze,
            tree.deltas,
        )
        table = {
            verb.__name__: verb
            for verb in (*verbs, tree.saved, tree.merge, self.detach, self.traffic, self._filesystem.unmount)
        }
        threading.Thread(target=control.answer_forever, args=(listener, table), daemon=True).start()
        heap.keep_tidy()
        self._filesystem.serve()
        _tell(control.encode({"result": "unmounted"}))
        # Keep answering requests after the unmount, so that the layers can still be saved.
        self._orphaned.wait()
        (self._folder / "control").unlink(missing_ok=True)
        lifetime.leave(lambda: tree.close(keep_layers=self._flat), self._store.location)

    def detach(self, view: str) -> None:
        self._tree.detach(view)
        heap.trim_soon()
        if not self._flat:
            self._filesystem.forget(view)

    def traffic(self) -> Traffic:
        return traffic_of(self._store.backend)

    def _mount(self) -> None:
        # The mount's source is the control socket's path. `capture` reads it to find a disk's server.
        source = quote(os.fsencode(self._folder / "control"))
        options = ["default_permissions", "subtype=snapstore", f"fsname={source}", "noatime"]
        self._filesystem.mount(
            self._mountpoint, options + ["allow_other"] * (os.geteuid() == 0), self._folder
        )

    def _started(self) -> None:
        threading.Thread(target=self._follow_parent, daemon=True).start()

    def _follow_parent(self) -> None:
        _tell(control.encode({"result": "mounted"}))
        while os.read(0, 4096):
            pass
        signal.alarm(_LAST_RESORT_S)
        self._filesystem.unmount()
        self._orphaned.set()


def _tell(line: bytes) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(1, line)


def main() -> None:
    logging.basicConfig(format="snapstore: %(message)s")
    # A signal may reach the whole process group. Stay alive, since the parent may still save the layers.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    lifetime.prepare()
    status = 0
    try:
        with open(0, "rb", closefd=False) as requests:
            settings = json.loads(requests.readline())
        Daemon(settings).run()
    except (SnapstoreError, OSError) as error:
        _tell(control.failure(error))
        status = 1
    # Threads may still be waiting on the store.
    os._exit(status)


if __name__ == "__main__":
    main()
