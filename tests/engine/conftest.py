import itertools
import shutil

import pytest

from snapstore import Store
from tests.engine.hooked import Hooked
from tests.simulation.world import SeededHost, World
from tests.support.images import write_sparse
from tests.support.memory import MemoryBackend


class Site:
    """One store, and any number of nodes on it."""

    def __init__(self, folder, location):
        self.folder = folder
        self.location = location
        self._numbers = itertools.count()
        self._stores = []
        self.world = World(0)

    def node(self, name=None, location=None, **options):
        name = name or f"node{next(self._numbers)}"
        folders = {"cache": self.folder / f"{name}-cache", "spool": self.folder / f"{name}-spool"}
        self._stores.append(Store(location or self.location, **folders | options))
        return self._stores[-1]

    def hooked(self, name=None):
        """A node with no threads, whose requests can be counted and interrupted."""
        store = self.node(name, Hooked(self.location))
        store._host = SeededHost(self.world)
        return store

    def file(self, content):
        path = self.folder / f"image{next(self._numbers)}"
        path.write_bytes(content)
        return path

    def save(self, store, branch, content, **options):
        return store.save(branch, {"mem": self.file(content)}, **options)

    def save_diff(self, store, branch, size, parts, **options):
        path = write_sparse(self.file(b""), size, parts)
        return store.save(branch, {"mem": path}, **{"diff": ["mem"], "parent": branch} | options)

    def restored(self, rev, store=None, image="mem"):
        """With no store, restore on a node that has never seen this one."""
        out = self.folder / "restored"
        if store:
            store.restore(rev, {image: out})
        else:
            with self.node("cold") as cold:
                cold.restore(rev, {image: out})
            shutil.rmtree(self.folder / "cold-cache", ignore_errors=True)
        return out.read_bytes()

    def close(self):
        for store in self._stores:
            store.close()


def new_site(folder, kind):
    site = Site(folder, folder / "store" if kind == "directory" else MemoryBackend())
    site.node()._connect(create=True)
    return site


@pytest.fixture
def directory(tmp_path):
    site = new_site(tmp_path, "directory")
    yield site
    site.close()


@pytest.fixture
def bucket(tmp_path):
    """A store that counts as remote, in memory so that faults can be injected anywhere."""
    site = new_site(tmp_path, "bucket")
    yield site
    site.close()


@pytest.fixture(params=["directory", "bucket"])
def site(request):
    return request.getfixturevalue(request.param)
