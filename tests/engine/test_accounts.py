"""Root works with another account's files, and that account can go on."""

import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from snapstore import InvalidInput, Store

ALICE, BOB = 12345, 12346


@contextmanager
def acting_as(account):
    os.setegid(account)
    os.seteuid(account)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(0)


@pytest.fixture
def home():
    if os.geteuid():
        pytest.skip("acting as other accounts needs root")
    path, umask = Path(tempfile.mkdtemp()), os.umask(0o077)
    use(path / "first")  # Python's own files may be out of other accounts' reach, so load them now.
    shutil.rmtree(path / "first")
    os.chown(path, ALICE, ALICE)
    yield path
    os.umask(umask)
    shutil.rmtree(path)


def opened(home):
    return Store(home / "store", cache=home / ".cache/snapstore", spool=home / ".state/spool")


def use(home):
    """Use every verb that makes files, and leave a snapshot staged."""
    home.mkdir(exist_ok=True)
    content, name = os.urandom(1 << 17), os.urandom(4).hex()
    with opened(home) as store, tempfile.NamedTemporaryFile(buffering=0) as image:
        image.write(content)
        store.save("vm", {"mem": image.name})
        image.truncate(1 << 15)
        store.save("vm", {"mem": image.name})
        store.records.put(name, b"value", expect=None)
        store.forget("vm", keep_last=1)
        assert store.gc().packs_thinned
        store.pin("vm")
        store.save(name, {"mem": image.name}, stage=True)
        store.restore(name, {"mem": image.name})
        assert store.verify().ok and Path(image.name).read_bytes() == content[: 1 << 15]


def test_root_leaves_nothing_of_its_own_in_a_store_cache_or_spool(home):
    with acting_as(ALICE):
        Store.init(home / "store").close()
    use(home)
    assert [path for path in home.rglob("*") if path.lstat().st_uid != ALICE] == []
    with acting_as(ALICE):
        use(home)
        with opened(home) as store:
            assert len(store.flush()) == 2 and len(store.records.list()) == 2


def test_a_restore_keeps_the_owner_and_mode_or_is_refused(home):
    target = home / "target"
    with acting_as(ALICE):
        use(home)
        target.write_bytes(b"old")
    with opened(home) as store:
        store.restore("vm", {"mem": target})
        status = target.stat()
        assert (status.st_uid, status.st_gid, status.st_mode & 0o777, status.st_size) == (
            ALICE,
            ALICE,
            0o600,
            1 << 15,
        )
        os.chown(target, BOB, BOB)
        with acting_as(ALICE), pytest.raises(InvalidInput, match="another account"):
            store.restore("vm", {"mem": target})
    assert target.stat().st_uid == BOB
