import pytest

from tests.cli.shell import Shell


@pytest.fixture
def sh(tmp_path, monkeypatch, capfd):
    """A user in an empty home folder, whose store is `store` in it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("store", "cache", "spool"):
        monkeypatch.setenv(f"SNAPSTORE_{name.upper()}", str(tmp_path / name))
    monkeypatch.delenv("SNAPSTORE_DEBUG", raising=False)
    return Shell(tmp_path, capfd)
