"""Real `snapbox serve` processes, on stores that already hold their templates."""

import contextlib
import json
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import httpx
import pytest

from lifecycle.cli.local_node import LocalNode
from lifecycle.images.cache import cache_folder, cached
from lifecycle.images.errors import MissingTool
from tests.support.guest import qemu

KEYS = {"SNAPBOX_API_KEY": "e2b_" + "5e" * 20, "SNAPBOX_SECRET_KEY": "7c" * 32}
REQUEST_TIMEOUT_S = 240
_STALE_S = 3600


def _built(name):
    """A directory store with one built-in template, made once for each agent, engine and QEMU."""
    from lifecycle.machine import Host
    from lifecycle.templates import Templates, built_in_digest
    from snapstore.store import Store

    driver = qemu()

    def build(folder):
        with tempfile.TemporaryDirectory() as scratch:
            options = {"cache": Path(scratch, "cache"), "spool": Path(scratch, "spool")}
            with (
                Store.init(folder / "store", **options) as store,
                Host(store, Path(scratch, "m"), driver) as host,
            ):
                Templates(host).resolve(name)
        for old in cache_folder().glob(f"seed-{name}-*"):
            if old.is_dir() and old.stat().st_mtime < time.time() - _STALE_S:
                shutil.rmtree(old, ignore_errors=True)

    root = Path(__file__).parents[2]
    sources = [*root.glob("snapstore/formats/*.py"), root / "lifecycle/machine/vmm/qemu.py"]
    texts = [path.read_text() for path in sorted(sources)]
    try:
        folder = cached(f"seed-{name}", [built_in_digest(name), driver.fingerprint, texts], build)
    except MissingTool as error:
        pytest.skip(str(error))
    folder.touch()
    return folder / "store"


def seeded_store(location, templates=("base",), key=None):
    """Makes a store at a new or empty folder, or at an s3:// URL, and returns its location."""
    from snapstore.store import Store

    location, templates = str(location), list(templates)
    if templates and key is None and "://" not in location:
        shutil.copytree(_built(templates.pop(0)), location, dirs_exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:

        def folders(name):
            return {"cache": Path(scratch, name, "cache"), "spool": Path(scratch, name, "spool")}

        with Store.init(location, exist_ok=True, encrypt=key is not None, key=key, **folders("to")) as store:
            for name in templates:
                with Store(_built(name), **folders(name)) as source:
                    for branch in source.list("templates/"):
                        source.copy(branch.name, store, branch=branch.name)
                    for record in source.records.list("templates/"):
                        store.records.put(record.name, record.value, expect=None)
    return location


class Service(LocalNode):
    """Denies all egress unless the test gives a `--policy`. Later arguments override earlier ones."""

    def __init__(self, store, state_dir, *arguments, env=None, prefix=()):
        policy = Path(f"{state_dir}.toml")
        policy.parent.mkdir(parents=True, exist_ok=True)
        policy.write_text("version = 1\ndefault = []\n")
        defaults = ["--vmm", "qemu", "--policy", policy, "--max-memory", "64G", "--agent-timeout", "120"]
        # Tests move a sandbox by resuming it on another node.
        env = KEYS | {"SNAPBOX_PLACEMENT": "asked"} | (env or {})
        super().__init__(store, state_dir, *defaults, *arguments, env=env, prefix=prefix)
        self._http = None

    @property
    def opts(self):
        return {
            "api_key": self.key,
            "api_url": self.url,
            "sandbox_url": self.url,
            "domain": "localhost",
            "request_timeout": REQUEST_TIMEOUT_S,
        }

    @property
    def http(self):
        self._http = self._http or httpx.Client(
            base_url=self.url, headers={"X-API-Key": self.key}, timeout=REQUEST_TIMEOUT_S, verify=False
        )
        return self._http

    def create(self, *args, **options):
        from e2b import Sandbox

        return Sandbox.create(*args, **{"timeout": 1800, **self.opts, **options})

    def connect(self, sandbox_id, **options):
        from e2b import Sandbox

        return Sandbox.connect(sandbox_id, **{**self.opts, **options})

    def snapbox(self, *arguments, **options):
        env = self.env | {"SNAPBOX_URL": self.url}
        command = [*self.command, *map(str, arguments)]
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=600, **options)

    def events(self):
        """The lines of its log that are JSON. The last may be only half written."""
        return [json.loads(line) for line in self.log.read_text().split("\n")[:-1] if line.startswith("{")]

    def vmm_pids(self):
        """The VMMs that it has started and that still run."""
        from lifecycle.machine.vmm.process import PID_FILE

        pids = []
        for noted in (self.state_dir / "machines" / "running").glob(f"*/{PID_FILE}"):
            with contextlib.suppress(OSError, IndexError):
                pids.append(int(noted.read_text().split()[0]))
        return [pid for pid in pids if process_state(pid) not in (None, "Z")]

    def __exit__(self, *_):
        """Nothing needs a drain here, so it is spared the time."""
        if self._http is not None:
            self._http.close()
        self.kill()
        self.sweep()


def process_state(pid):
    """The letter that `ps` shows, or None if there is no such process."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return None


def eventually(check, timeout_s=120):
    """Waits for a true result, and returns it."""
    deadline = time.monotonic() + timeout_s
    while not (result := check()):
        assert time.monotonic() < deadline, f"still not true after {timeout_s} s"
        time.sleep(0.1)
    return result


@contextlib.contextmanager
def scratch_folder(tmp_path_factory, name):
    """Stores and caches are large, so they go as soon as their tests are over."""
    folder = tmp_path_factory.mktemp(name)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with (
        scratch_folder(tmp_path_factory, "service") as folder,
        Service(seeded_store(folder / "store"), folder / "node") as node,
    ):
        yield node
