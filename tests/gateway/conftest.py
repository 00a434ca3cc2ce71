import logging

import pytest

from gateway.errors import NoNetwork
from gateway.net.namespace import Namespace


@pytest.fixture(scope="session")
def _world(tmp_path_factory):
    from tests.gateway.world import World

    try:
        Namespace().close()
    except NoNetwork as error:
        pytest.skip(f"needs root, iproute2 and nftables: {error}")
    world = World(tmp_path_factory.mktemp("world"))
    yield world
    world.close()


@pytest.fixture
def world(_world):
    _world.reset()
    yield _world
    _world.release.set()


@pytest.fixture
def store(tmp_path):
    from snapstore.store import Store

    with Store.init(tmp_path / "store", cache=tmp_path / "cache", spool=tmp_path / "spool") as store:
        yield store


@pytest.fixture
def make_rig(world, store, tmp_path, monkeypatch, caplog):
    """Each call starts another node on the same store."""
    from tests.gateway.rig import Rig

    monkeypatch.setenv("SNAPBOX_SECRET_KEY", "5a" * 32)
    rigs = []

    def make(policy=""):
        rigs.append(Rig(world, store, tmp_path / f"node{len(rigs)}", policy))
        return rigs[-1]

    yield make
    for rig in rigs:
        rig.close()
    crashes = [
        record
        for record in caplog.get_records("call")
        if record.levelno >= logging.ERROR and record.name.startswith(("gateway", "asyncio"))
    ]
    assert not crashes


@pytest.fixture
def rig(make_rig):
    return make_rig()
