"""gc and verify beside saves."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from snapstore.formats import names
from snapstore.formats.collection import Marker
from snapstore.host import CORES
from tests.engine.hooked import Hooked

PAGE = 4096


@pytest.mark.parametrize("verb", ["gc", "verify"])
def test_a_save_goes_on_while_upkeep_waits_for_the_store(site, verb):
    store = site.node("one", Hooked(site.node().backend))
    for number in range(CORES + 1):
        content = os.urandom(32 * PAGE)
        site.save(store, f"vm{number}", content)
        site.save(store, f"vm{number}", content[: 8 * PAGE])
        store.forget(f"vm{number}", keep_last=1)
    waiting, go_on = threading.Semaphore(0), threading.Event()

    def hold(request, name):
        # Thinning writes a later generation of a pack. Only verify reads the packs' data here.
        held = request == "put" and not name.endswith("0" * 16) if verb == "gc" else request == "get"
        if (
            held
            and name.startswith("data/")
            and threading.current_thread().name.startswith("snapstore-upkeep")
        ):
            waiting.release()
            go_on.wait()

    store.backend.always = hold
    with ThreadPoolExecutor(2) as threads:
        upkeep = threads.submit(getattr(store, verb))
        try:
            assert all(waiting.acquire(timeout=60) for _ in range(CORES))
            threads.submit(site.save, store, "new", content := os.urandom(1200 * PAGE)).result(60)
        finally:
            go_on.set()
        upkeep.result()
    assert site.restored("new") == content


def test_a_patience_of_more_than_an_hour_is_honoured(bucket):
    store = bucket.hooked()
    node, marker = store._connect(), names.MARKERS + "0" * 18
    node.objects.put(marker, Marker(("vm",), None, node.host.time() - 3700).encode())
    store.backend.before("get", marker, lambda: bucket.location.delete(marker), skip=1)
    assert store.gc(patience_s=7200).leftovers == 0 and store.backend.fired
