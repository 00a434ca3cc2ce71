"""A loopback proxy in front of an S3 server: it adds distance and faults, and counts requests.

The relay runs in a process of its own, so that it shares no GIL with what is being measured.
"""

import pickle
import random
import socket
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path
from typing import NamedTuple

FAR = {"delay_s": 0.020, "bytes_per_s": 100e6}
FAULTS = {
    *("stall", "500", "503", "409", "403", "404", "short-body", "lost-reply", "reset"),
    *("ignore-conditions", "reject-chunked"),
}


def free_ports(count):
    """Choose below the ephemeral range, so that no outgoing connection takes a port during an outage."""
    ports = []
    while len(ports) < count:
        port = random.SystemRandom().randrange(12000, 32000)
        with socket.socket() as trial:
            try:
                trial.bind(("127.0.0.1", port))
            except OSError:
                continue
        if port not in ports:
            ports.append(port)
    return ports


class Request(NamedTuple):
    method: str
    path: str
    status: int
    """Zero if the client got no answer."""
    sent: int
    received: int
    start: float
    end: float


class Traffic(NamedTuple):
    requests: list[Request]

    @property
    def count(self):
        return len(self.requests)

    def by_kind(self):
        """As a bucket bills them."""
        kinds = Counter("LIST" if "list-type=" in one.path else one.method for one in self.requests)
        return ", ".join(f"{kinds[kind]} {kind}" for kind in ("GET", "PUT", "LIST", "DELETE") if kinds[kind])

    @property
    def sent_bytes(self):
        return sum(request.sent for request in self.requests)

    @property
    def received_bytes(self):
        return sum(request.received for request in self.requests)

    @property
    def round_trips(self):
        """The longest chain of requests in which each starts after the one before has ended."""
        chain, free_at = 0, float("-inf")
        for request in sorted(self.requests, key=lambda request: request.end):
            if request.start >= free_at:
                chain, free_at = chain + 1, request.end
        return chain


class Proxy:
    def __init__(self, upstream, *, delay_s=0.0, bytes_per_s=None):
        self._lock = threading.Lock()
        self._process = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("relay.py"), upstream.rpartition(":")[2]],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        while not self._call("bind", port := free_ports(1)[0]):
            pass
        self.endpoint = f"http://127.0.0.1:{port}"
        self.shape(delay_s=delay_s, bytes_per_s=bytes_per_s)
        self.heal()

    @classmethod
    def far(cls, upstream):
        return cls(upstream, **FAR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._process.kill()
        self._process.communicate()

    def shape(self, *, delay_s=0.0, bytes_per_s=None):
        """Delay each request, and cap the bodies of all connections in both directions together."""
        self._call("shape", delay_s, bytes_per_s)

    def inject(self, kind, *, method=None, path="", skip=0, times=1, seconds=3600.0):
        """Spoil `times` matching requests (None: all), after letting `skip` of them through."""
        if kind not in FAULTS:
            raise ValueError(f"unknown fault {kind!r}")
        self._call("inject", kind, method, path, skip, times, seconds)

    def stall(self, one_in, *, seconds=1.0, seed=0):
        """Hold back each request, with a chance of one in `one_in`, until `heal`. Hedges stall too."""
        self._call("stall", one_in, seconds, seed)

    def refuse(self):
        """Close the port and every connection."""
        self._call("refuse")

    def heal(self):
        """Drop every fault, let stalled requests go on, and listen again."""
        self._call("heal")

    def take(self):
        """Return the requests since the last call. One still in flight is given as ending now."""
        return Traffic([Request(*fields) for fields in self._call("take")])

    def _call(self, *call):
        with self._lock:
            pickle.dump(call, self._process.stdin)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
