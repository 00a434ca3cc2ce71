"""Real `snapbox serve` processes inside the world's node namespace."""

import os
import signal
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress

from tests.support.service import Service, eventually


class InsideService(Service):
    """The test reaches it through a relay from this host's loopback."""

    def __init__(self, world, store, state_dir, *arguments):
        self.policy_file = state_dir.with_name(f"{state_dir.name}-policy.toml")
        self.policy_file.write_text(world.policy())
        super().__init__(store, state_dir, "--policy", self.policy_file, *arguments, prefix=world.node.prefix)
        self._world, self._netns = world, world.node

    def __enter__(self):
        super().__enter__()
        self.command = self.command[len(self._netns.prefix) :]
        self.port = int(self.url.rpartition(":")[2])
        self._relay = _Relay(self._netns, self.port)
        self.url = f"http://127.0.0.1:{self._relay.server_address[1]}"
        threading.Thread(target=self._relay.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def reload(self, text, logged="read the policy"):
        before = self.log.read_text().count(logged)
        self.policy_file.write_text(self._world.policy(text))
        os.kill(self.pid, signal.SIGHUP)
        eventually(lambda: self.log.read_text().count(logged) > before)

    @contextmanager
    def policy(self, text):
        self.reload(text)
        try:
            yield
        finally:
            self.reload("")

    def __exit__(self, *details):
        super().__exit__(*details)
        self._relay.shutdown()
        self._relay.server_close()


class _Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True
    block_on_close = False

    def __init__(self, netns, port):
        self._netns, self._port = netns, port
        super().__init__(("127.0.0.1", 0), None)

    def finish_request(self, outside, _):
        with (
            suppress(OSError),
            self._netns.call(socket.create_connection, ("127.0.0.1", self._port)) as inside,
        ):
            threading.Thread(target=_copy, args=(outside, inside), daemon=True).start()
            _copy(inside, outside)


def _copy(source, sink):
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(65536):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)
