"""What a node lets go of, so that it does not grow for as long as it runs."""

import asyncio
import gc
import os
import threading
import time
import weakref
from types import SimpleNamespace

import pytest
import uvloop

from lifecycle.cluster.loads import Load, Loads
from lifecycle.records import archive
from lifecycle.records.models import CheckpointEntry
from snapstore import Store, threads
from snapstore.host import Host
from snapstore.local.lru import UNUSED_S
from snapstore.serving.fuse.tree import MountTree
from tests.serving.images import restored, save
from tests.support.service import eventually


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def test_the_threads_of_a_burst_end_while_a_trickle_goes_on(monkeypatch):
    monkeypatch.setattr(threads, "IDLE_S", 0.2)
    together = threading.Barrier(40)

    def call():
        together.wait(20)
        return threading.current_thread()

    async def burst():
        loop = asyncio.get_running_loop()
        loop.set_default_executor(threads.ThreadPool(64, "test"))
        used = set(await asyncio.gather(*(loop.run_in_executor(None, call) for _ in range(40))))
        assert len(used) == 40
        async with asyncio.timeout(20):
            while sum(thread.is_alive() for thread in used) > 2:
                await asyncio.to_thread(int)
                await asyncio.sleep(0.002)

    uvloop.run(burst())


@pytest.mark.slow
def test_no_job_is_lost_to_a_thread_that_is_ending(monkeypatch):
    monkeypatch.setattr(threads, "IDLE_S", 0.0001)
    with threads.ThreadPool(2, "test") as pool:
        for number in range(1500):
            time.sleep(number % 3 * 0.00005)
            jobs = [pool.submit(int, number) for _ in range(number % 4)]
            assert [job.result(20) for job in jobs] == [number] * len(jobs)


def test_a_pool_keeps_to_its_size_and_finishes_its_queue_when_it_is_shut_down():
    pool, go = threads.ThreadPool(2, "test"), threading.Event()
    jobs = [pool.submit(lambda: go.wait(20) and threading.get_ident()) for _ in range(8)]
    failing, cancelled = pool.submit(int, "x"), pool.submit(go.clear)
    assert cancelled.cancel()
    go.set()
    pool.shutdown()
    assert len({job.result(0) for job in jobs}) <= 2 and go.is_set()
    assert isinstance(failing.exception(0), ValueError)
    with pytest.raises(RuntimeError, match="shut down"):
        pool.submit(int)


def test_the_tables_of_packs_that_nobody_reads_are_dropped(tmp_path, monkeypatch, no_collector):
    now = [0.0]
    monkeypatch.setattr(Host, "monotonic", lambda _: now[0])
    with Store.init(tmp_path / "store") as store:
        tables, packs = {}, tmp_path / "store/packs"
        for name in ("used", "unused"):
            save(store, name, {"mem": os.urandom(1 << 16)})
            restored(store, name, "mem")
            (pack,) = {path.name for path in packs.rglob("*") if path.is_file()} - set(tables)
            tables[pack] = name
        with store.open("used") as snapshot:
            cache = snapshot._view.node.tables
        assert all(map(cache.get, tables))
        for _ in range(2):
            now[0] += 0.6 * UNUSED_S
            restored(store, "used", "mem")
        save(store, "new", {"mem": os.urandom(1 << 16)})
        restored(store, "new", "mem")
        assert [name for pack, name in tables.items() if cache.get(pack)] == ["used"]
        assert len(restored(store, "unused", "mem")) == 1 << 16


def test_a_closed_view_frees_its_working_set_and_snapshot_at_once(tmp_path, no_collector):
    with Store.init(tmp_path / "store") as store:
        save(store, "vm", {"mem": os.urandom(1 << 16)})
        tree = MountTree(store, tmp_path, 5, flat=False)
        name = tree.attach("vm", True, None, record_s=600)["name"]
        tree.prefetch(name, 0)
        shared = tree._views[name].shared
        held = [weakref.ref(one) for one in (shared.working_set, shared.snapshot, shared.files["mem"])]
        del shared
        tree.detach(name)
        eventually(lambda: not any(one() for one in held), 20)


def test_batches_of_checkpoints_that_nobody_reads_are_dropped(tmp_path, monkeypatch, no_collector):
    monkeypatch.setattr(archive, "UNUSED_S", 0)
    entries = [CheckpointEntry(id="first", time=0, kind="automatic", number=1)]

    async def story(batches):
        names = await batches.write("unused", entries)
        held = weakref.ref((await batches.read("unused", names))[0])
        assert held() is not None
        await batches.write("new", entries)
        assert held() is None
        assert (await batches.read("unused", names))[0].entries == entries

    with Store.init(tmp_path / "store") as store:
        asyncio.run(story(archive.Archive(store.records)))


def test_the_loads_of_nodes_that_have_died_are_dropped(no_collector):
    async def answer(peer):
        sizes = {"sandboxes": 0, "max_sandboxes": 1, "memory_mib": 0, "max_memory_mib": 1}
        return Load(**sizes, accepting=True, teams={}, wanted={})

    async def restarts():
        leases, held = SimpleNamespace(), []
        loads = Loads(leases)
        loads.remote = SimpleNamespace(load=answer)
        for node in "abc":
            leases.peers = {node: SimpleNamespace(node=node, reports_load=True)}
            held.append(weakref.ref(await loads.of(leases.peers[node])))
        assert [load() is not None for load in held] == [False, False, True]

    asyncio.run(restarts())
