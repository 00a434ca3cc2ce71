"""A later release trusts a stored ledger, so it must count uses and heed notices in the same way.

`python -m tests.golden.test_ledger FOLDER` wrote the store.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from snapstore import Store
from snapstore.collect import holders
from tests.golden.contents import images
from tests.support.ledgers import assert_ledger_is_exact


def make(location, scratch):
    with Store.init(location, cache=scratch / "cache") as store:
        for step, branch in enumerate(["main", "main", "other", "other"]):
            for name, content in images(step).items():
                (scratch / name).write_bytes(content)
            store.save(branch, {name: scratch / name for name in images(step)})
        store.gc()
        store.rollback("main", store.resolve("other~1"))  # Only its notice tells of this.


def test_a_stored_ledger_and_notice_are_understood(tmp_path, monkeypatch):
    monkeypatch.setattr(holders, "SPOT_CHECKS", 0)
    with Store(shutil.copytree(Path(__file__).parent / "ledger", tmp_path / "store")) as store:
        assert assert_ledger_is_exact(store)
        store.delete("other")
        assert store.gc().snapshots == 1
        assert store.verify().ok
        with store.open("main") as snapshot:
            assert {name: snapshot.image(name).file().read() for name in snapshot.info.images} == images(2)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        make(sys.argv[1], Path(folder))
