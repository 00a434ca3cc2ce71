"""Whole stores on a real S3 server, seen from several nodes."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from snapstore import bench
from snapstore.backends.s3 import S3Backend
from snapstore.errors import Conflict, Denied, NoSuchBucket, NotAStore, Unavailable, Unsupported, WrongKey
from snapstore.store import Store
from tests.support.images import PAGE

pytestmark = pytest.mark.s3

A, B = (random.Random(seed).randbytes(1024 * PAGE) for seed in (1, 2))


class Nodes:
    """Each store that this opens has an empty cache and spool of its own."""

    def __init__(self, folder, url):
        self.folder, self.url = folder, url
        self._numbers = itertools.count()
        self._opened = []

    def open(self, url=None, opener=Store, **options):
        home = self.folder / f"node{next(self._numbers)}"
        self._opened.append(opener(url or self.url, cache=home / "cache", spool=home / "spool", **options))
        return self._opened[-1]

    def init(self, url=None, **options):
        return self.open(url, Store.init, **options)

    def file(self, data):
        path = self.folder / f"file{next(self._numbers)}"
        path.write_bytes(data)
        return path

    def save(self, store, branch, data, **options):
        return store.save(branch, {"mem": self.file(data)}, **options).id

    def restored(self, rev, url=None, **options):
        path = self.file(b"")
        self.open(url, **options).restore(rev, {"mem": path})
        return path.read_bytes()

    def close(self):
        for store in self._opened:
            store.close()


@pytest.fixture
def probing_nodes(tmp_path, s3_url, s3_proxy):
    nodes = Nodes(tmp_path, s3_url)
    yield nodes
    s3_proxy.heal()
    nodes.close()


@pytest.fixture
def nodes(probing_nodes, monkeypatch):
    """The probe's races take this server two seconds, and have tests of their own."""
    monkeypatch.setattr("snapstore.backends.probe._check_races", lambda backend, names: None)
    monkeypatch.setattr("snapstore.backends.probe.RACES", 0)
    return probing_nodes


def test_a_second_node_restores_with_an_empty_cache(probing_nodes, s3_server):
    nodes = probing_nodes
    first = nodes.init()
    nodes.save(first, "vm", A)
    nodes.save(first, "vm", B + b"tail")
    assert (nodes.restored("vm~1"), nodes.restored("vm")) == (A, B + b"tail")
    assert not [name for name in s3_server.objects(nodes.url) if name.startswith("probe/")]


def test_a_second_node_uploads_under_1_percent_of_what_the_first_has_saved(nodes, s3_proxy):
    nodes.save(nodes.init(), "one", A + B)
    s3_proxy.take()
    nodes.save(nodes.open(), "two", B + A)
    assert s3_proxy.take().sent_bytes < len(A + B) / 100
    assert nodes.restored("two") == B + A


def test_a_delta_save_on_a_cold_node_never_lists(nodes, s3_proxy):
    parent = nodes.save(nodes.init(), "vm", A)
    diff = nodes.file(B[:PAGE])
    with diff.open("ab") as file:
        file.truncate(len(A))
    s3_proxy.take()
    nodes.open().save("vm", {"mem": diff}, diff=["mem"], parent=parent)
    traffic = s3_proxy.take()
    assert not [request for request in traffic.requests if "list-type" in request.path]
    assert traffic.sent_bytes < 4 * PAGE
    assert nodes.restored("vm") == B[:PAGE] + A[PAGE:]


def test_each_way_of_not_reaching_a_store_has_its_own_error(nodes, s3_server, s3_proxy, monkeypatch):
    for use in (lambda url: nodes.open(url).list(), lambda url: nodes.save(nodes.open(url), "vm", b"x")):
        with pytest.raises(NoSuchBucket, match="bucket absent does not exist"):
            use("s3://absent/store")
        with pytest.raises(NotAStore, match="init") as raised:
            use(nodes.url)
        assert not isinstance(raised.value, NoSuchBucket)
    with pytest.raises(NoSuchBucket):
        nodes.init("s3://absent/store")
    assert s3_server.objects(nodes.url) == {}

    nodes.init(encrypt=True, key="right")
    with pytest.raises(WrongKey, match="does not open"):
        nodes.open(key="wrong").list()
    with pytest.raises(WrongKey, match="is encrypted"):
        nodes.open().list()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(Denied, match="credentials"):
        nodes.open(key="right").list()
    s3_proxy.refuse()
    with pytest.raises(Unavailable, match="unreachable"):
        nodes.open(key="right").list()


def test_init_refuses_a_server_that_ignores_conditions(nodes, s3_server, s3_proxy):
    s3_proxy.inject("ignore-conditions", method="PUT", times=None)
    with pytest.raises(Unsupported, match="conditional PUT"):
        nodes.init()
    assert s3_server.objects(nodes.url) == {}


@pytest.mark.slow
def test_an_upload_interrupted_at_any_write_loses_nothing_and_can_be_run_again(nodes, s3_proxy):
    store = nodes.init()
    head = A[: 40 * PAGE]
    nodes.save(store, "vm", head)
    for step in itertools.count():
        data = random.Random(f"step {step}").randbytes(40 * PAGE)
        s3_proxy.inject("403", method="PUT", skip=step, times=None)
        try:
            nodes.save(store, "vm", data)
            break
        except Denied:
            s3_proxy.heal()
        assert nodes.restored("vm") == head
        nodes.save(store, "vm", head := data)
    s3_proxy.heal()
    assert step >= 4
    store.gc(patience_s=0)
    assert nodes.restored("vm") == data and store.verify().ok


def test_a_save_whose_every_reply_is_first_lost_lands_once(nodes, s3_proxy):
    store = nodes.init()
    first = nodes.save(store, "vm", A)
    for kind in ("pending", "data", "packs", "snapshots", "branches"):
        s3_proxy.inject("lost-reply", method="PUT", path=f"/{kind}/")
    second = nodes.save(store, "vm", B)
    assert [entry.id for entry in store.log("vm")] == [second, first]
    assert nodes.restored("vm") == B


def test_a_restore_outlasts_503_a_short_body_and_a_reset(nodes, s3_proxy):
    nodes.save(nodes.init(), "vm", A)
    for fault in ("503", "short-body", "reset"):
        s3_proxy.inject(fault, path="/data/")
    assert nodes.restored("vm") == A


@pytest.mark.parametrize(("fault", "error"), [("403", Denied), ("404", NoSuchBucket), ("503", Unavailable)])
def test_a_failed_read_of_pages_is_an_error_and_no_damage(nodes, s3_proxy, monkeypatch, fault, error):
    monkeypatch.setenv("SNAPSTORE_S3_PATIENCE", "0")
    nodes.save(nodes.init(), "vm", A)
    s3_proxy.inject(fault, method="GET", path="/data/", times=None)
    with pytest.raises(error):
        nodes.restored("vm")
    with pytest.raises(error):
        nodes.open().verify()
    s3_proxy.heal()
    assert nodes.restored("vm") == A


def test_a_pack_deleted_behind_our_back_is_named_and_not_relied_on(nodes, s3_server):
    store = nodes.init()
    damaged = nodes.save(store, "vm", A)
    objects = s3_server.objects(nodes.url)
    victim = max(objects, key=objects.get)
    S3Backend(nodes.url).delete(victim)
    found = store.verify()
    assert victim in found.damaged_objects and damaged in found.damaged_snapshots
    nodes.save(store, "vm", A)
    assert nodes.restored("vm") == A


def test_of_two_nodes_saving_on_one_parent_one_is_told_that_it_lost(nodes):
    parent = nodes.save(nodes.init(), "vm", b"base")

    def race(store, data):
        try:
            return nodes.save(store, "vm", data, parent=parent) and data
        except Conflict:
            return None

    with ThreadPoolExecutor(2) as pool:
        (winner,) = filter(None, pool.map(race, [nodes.open(), nodes.open()], [A, B]))
    assert nodes.restored("vm") == winner


def test_an_encrypted_bucket_shows_no_page_label_or_record(nodes, s3_server):
    store = nodes.init(encrypt=True, key="pass phrase")
    nodes.save(store, "vm", A, labels={"owner": "label-text"})
    store.records.put("note", b"record-text", expect=None)
    bucket = S3Backend(nodes.url)
    stored = b"".join(bucket.get(name, 0, size) for name, size in s3_server.objects(nodes.url).items())
    assert len(stored) > len(A)
    assert not [secret for secret in (A[100:132], b"label-text", b"record-text") if secret in stored]
    assert nodes.restored("vm", key="pass phrase") == A


def test_copy_to_a_bucket_and_back_sends_only_what_is_lacking(nodes, s3_proxy):
    local, bucket = nodes.open(nodes.folder / "local"), nodes.init()
    nodes.save(local, "vm", A)
    local.copy("vm", bucket)
    second = nodes.save(local, "vm", A + B[:PAGE])
    s3_proxy.take()
    assert local.copy("vm", bucket).id == second
    assert s3_proxy.take().sent_bytes < 4 * PAGE
    nodes.open().copy("vm", nodes.folder / "back")
    assert nodes.restored(second, nodes.folder / "back") == A + B[:PAGE]


def test_an_interrupted_gc_can_be_run_again(nodes, s3_server, s3_proxy):
    store = nodes.init()
    kept = A[: 100 * PAGE] + B[: 100 * PAGE]
    for data in (A, B, kept):
        nodes.save(store, "vm", data)
    store.forget("vm", keep_last=1)
    s3_proxy.inject("403", method="DELETE", path="/data/", skip=1, times=None)
    with pytest.raises(Denied):
        store.gc(patience_s=0)
    s3_proxy.heal()
    assert nodes.restored("vm") == kept
    nodes.open().gc(patience_s=0)
    assert nodes.restored("vm") == kept
    assert sum(s3_server.objects(nodes.url).values()) < 1.15 * len(kept)


def test_stores_at_a_and_ab_never_touch_each_other(nodes, s3_server):
    a, ab = f"{nodes.url}/my a", f"{nodes.url}/my ab"
    nodes.save(nodes.init(ab), "vm", B)
    before = s3_server.objects(ab)
    store = nodes.init(a + "/")
    assert store.list() == []
    nodes.save(store, "vm", A)
    assert nodes.restored("vm", a) == A
    store.delete("vm")
    store.gc(patience_s=0)
    assert s3_server.objects(ab) == before and nodes.restored("vm", ab) == B


def test_a_branch_and_one_named_under_it_both_live(nodes):
    store = nodes.init()
    names = ["a", "a/b", "a/b/c d", "é" * 100]
    for name in names:
        nodes.save(store, name, name.encode())
    assert [branch.name for branch in store.list()] == names
    assert [nodes.restored(name) for name in names] == [name.encode() for name in names]


@pytest.mark.slow
def test_gc_sees_the_branch_beyond_the_first_1000_keys(nodes, s3_server, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server.endpoint)
    store = nodes.init()
    nodes.save(store, "last", A)
    # Names that are no branch's fill the first page of both listings, in fewer requests than forks take.
    fillers = [f"{folder}branches/=filler{number}" for folder in ("", "live/") for number in range(1000)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: store.backend.put(name, [b""]), fillers))
    assert [branch.name for branch in store.list()] == ["last"]
    assert store.gc(patience_s=0).snapshots == 0
    assert nodes.restored("last") == A


def test_bench_counts_requests_in_a_scratch_prefix_that_it_removes(nodes, s3_server, s3_proxy):
    store = nodes.init(encrypt=True, key="key")
    before = s3_server.objects(nodes.url)
    s3_proxy.take()
    result = bench.run(store, [nodes.file(A)])
    steps = [*result.saves, result.diff, result.first_page, result.restore]
    assert all(step.requests > 0 for step in steps) and result.encrypted
    assert result.resume.requests > 0 and 0 < result.resume.touched_bytes < len(A)
    assert 0 < result.resume.fetched_bytes < 2 * result.stored_bytes
    assert sum(step.requests for step in steps) < s3_proxy.take().count
    assert s3_server.objects(nodes.url) == before

    s3_proxy.inject("403", method="GET", path="/data/", times=None)
    with pytest.raises(Denied):
        bench.run(store, [nodes.file(A)])
    assert s3_server.objects(nodes.url) == before
