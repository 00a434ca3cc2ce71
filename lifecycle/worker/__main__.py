"""A worker. Its standard input is a socket to the node, and it ends when that closes.

The first message opens the store. Each later one brings a connection of its own for one call.
"""

import contextlib
import logging
import os
import pickle
import signal
import socket
import threading
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

from snapstore.backends.protocol import traffic_of
from snapstore.errors import SnapstoreError
from snapstore.serving.linux import heap
from snapstore.store import Store

MESSAGE_BYTES = 1 << 16


class _LogToNode(logging.Handler):
    def __init__(self, node: socket.socket) -> None:
        super().__init__()
        self._node = node

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):
            self._node.send(pickle.dumps((record.name, record.levelno, self.format(record)[:8000])))


def _answer(store: Store, caller: Connection) -> None:
    with caller:
        method, arguments, options = caller.recv()
        try:
            outcome = getattr(store, method)(*arguments, **options)
        except Exception as error:
            if not isinstance(error, SnapstoreError):
                error.add_note(f"In the worker: {traceback.format_exc()}")
            outcome = error
        caller.send((outcome, traffic_of(store.backend)))
    heap.trim_soon()


def main() -> None:
    # A signal meant for the whole service starts a drain, which needs the worker.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    # When memory runs out, the kernel should end this process and not a guest.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    heap.use_one_arena()
    node = socket.socket(fileno=0)
    with contextlib.suppress(OSError, EOFError):
        location, options, log_level = pickle.loads(node.recv(MESSAGE_BYTES))
        logging.basicConfig(format="%(message)s", handlers=[_LogToNode(node)])
        logging.getLogger("snapstore").setLevel(log_level)
        store = Store(location, **options)
        heap.keep_tidy()
        while descriptors := socket.recv_fds(node, 1, 1)[1]:
            threading.Thread(target=_answer, args=(store, Connection(descriptors[0])), daemon=True).start()
    # Calls may still be waiting on the store. Each is safe to cut off.
    os._exit(0)


if __name__ == "__main__":
    main()
