"""A backend in memory, on which tests inject faults and force orders."""

import hashlib
import threading

from snapstore.backends.protocol import Listed
from snapstore.errors import Conflict, NotFound


def version_of(data):
    # As on S3, equal bytes have equal versions.
    return hashlib.md5(data).hexdigest()


class MemoryBackend:
    remote = True
    location = "memory:"

    def __init__(self):
        self.objects = {}
        self._lock = threading.Lock()

    def _find(self, name):
        try:
            return self.objects[name]
        except KeyError:
            raise NotFound(f"no {name}") from None

    def get(self, name, offset, length):
        return self._find(name)[offset : offset + length]

    def get_versioned(self, name, limit):
        data = self._find(name)
        return data[:limit], version_of(data)

    def put(self, name, parts):
        with self._lock:
            self.objects[name] = b"".join(parts)

    def swap(self, name, data, expected):
        with self._lock:
            current = self.objects.get(name)
            if expected != (None if current is None else version_of(current)):
                raise Conflict(f"{name} was changed")
            self.objects[name] = bytes(data)
        return version_of(data)

    def list(self, prefix):
        with self._lock:
            return iter(sorted(Listed(n, len(d)) for n, d in self.objects.items() if n.startswith(prefix)))

    def delete(self, name):
        with self._lock:
            self.objects.pop(name, None)

    def close(self):
        pass
