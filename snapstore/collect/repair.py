"""Mending a store from this node's cache, and from other copies of a page in the store."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby

from snapstore.collect.rewrite import rewrite
from snapstore.collect.rosters import enrol_all
from snapstore.collect.survey import list_packs
from snapstore.collect.verify import Inspection, read_frames
from snapstore.errors import Conflict, Damaged
from snapstore.formats import names
from snapstore.formats.collection import State, encode_pin
from snapstore.formats.ledger import SUFFIX
from snapstore.formats.snapshot import Manifest, decode_snapshot
from snapstore.formats.table import Table
from snapstore.kernel.buffers import Bytes, filled
from snapstore.kernel.dedup import IdTable
from snapstore.kernel.locations import FIRST_STORED, PACK_SHIFT, UNKNOWN, set_bits, words
from snapstore.kernel.reader import Fetched
from snapstore.limits import ID_BYTES, PAGE
from snapstore.read.marks import Marks
from snapstore.read.packs import Packs
from snapstore.read.pages import Pages
from snapstore.refs.node import ConnectedNode
from snapstore.results import Repaired

_MOST_PASSES = 8


def repair(node: ConnectedNode) -> Repaired:
    # Someone may have put a branch back by hand, which a gc that went by the ledger would not see.
    ledgers = [name for name, _ in node.objects.listed(names.CATALOGUES) if name.endswith(SUFFIX)]
    node.objects.each(node.backend.delete, ledgers)
    damaged: set[str] = set()
    # A mended map or snapshot can bring more damage to light, so look again after each gain.
    for passes_left in reversed(range(_MOST_PASSES)):
        inspection = Inspection(node, None, None)
        inspection.publish()
        damaged |= inspection.objects.keys()
        if not passes_left:
            break
        gains = [_mend_pack(node, pack, inspection) for pack in inspection.faults]
        gains += [_mend_object(node, name) for name in inspection.objects]
        if any(name.startswith(names.LIVE) for name in inspection.objects):
            enrol_all(node)
            gains.append(True)
        if not any(gains):
            break
    report = inspection.report()
    mended = [
        name for name in damaged - report.damaged_objects.keys() if names.id_in(name) not in inspection.faults
    ]
    return Repaired(sorted(mended), report.damaged_objects, report.damaged_snapshots)


def _version(node: ConnectedNode, name: str) -> str | None:
    found = node.objects.fetch(name)
    return found[1] if found else None


def _mend_pack(node: ConnectedNode, pack: str, inspection: Inspection) -> bool:
    store, cached = Pages(node.uncached()), Pages(node).store
    version = _version(node, names.PACKS + pack)
    try:
        table, table_is_lost = store.store.current_table(pack), False
    except Damaged:
        if not (copy := node.tables.get(pack) or cached.cached_table(pack)):
            return False
        table, table_is_lost = copy, True
    pages: dict[int, Bytes] = {}
    for slots, frame in read_frames(node, store.store, table):
        pages.update(_by_slot(slots, frame) if frame else ())
    readable = len(pages)
    missing = set(set_bits(table.live)) - pages.keys()
    header_is_wrong = not missing and inspection.faults[pack].error.name == table.data_name
    pages.update(pair for pair in _from_cache(cached, table) if pair[0] in missing)
    pages.update(_from_other_packs(store, table, sorted(missing - pages.keys()), inspection.packs))
    if len(pages) == readable and not table_is_lost and not header_is_wrong:
        return False
    runs = (list(slots) for _, slots in groupby(set_bits(table.live), pages.__contains__))
    parts = ((len(run), b"".join(map(pages.__getitem__, run)) if run[0] in pages else None) for run in runs)
    if table.note and table.note.snapshot:
        # The new table has no note, which may be all that tells gc of the snapshot.
        node.snapshots.roster.add(table.note.snapshot.id, names.marker_of(pack))
    with suppress(Conflict):
        rewrite(node, table, version, table.live, table.thinned, parts)
    return True


def _by_slot(slots: Sequence[int], frame: bytes) -> Iterator[tuple[int, Bytes]]:
    return ((slot, memoryview(frame)[at * PAGE : (at + 1) * PAGE]) for at, slot in enumerate(slots))


def _from_cache(cached: Packs, current: Table) -> Iterator[tuple[int, Bytes]]:
    # The cache may know the pack only as it was before a thinning; its slots mean the same.
    for table in filter(None, (current, cached.cached_table(current.pack))):
        slots, start = set_bits(table.live), 0
        held = Fetched(0, cached.cache.read(table.data_name) if cached.cache else b"")
        frames = cached.open_frames(table, range(len(table.frame_pages)), held)
        for count, frame in zip(table.frame_pages, frames, strict=True):
            yield from _by_slot(slots[start : start + count], frame) if frame else ()
            start += count


def _from_other_packs(store: Pages, table: Table, slots: list[int], packs: list[str]) -> dict[int, Bytes]:
    found: dict[int, Bytes] = {}
    ids = b"".join(table.slots.ids[slot * ID_BYTES : (slot + 1) * ID_BYTES] for slot in slots)
    for pack in packs:
        if len(found) == len(slots):
            break
        known, locations = IdTable(), filled(len(slots), UNKNOWN)
        with suppress(Damaged):
            known.add(store.store.table(pack).slots.ids, store.numbers.number(pack) << PACK_SHIFT)
        if pack != table.pack and known.find(ids, locations) < len(slots):
            for slot, location in zip(slots, locations, strict=True):
                if location >= FIRST_STORED and slot not in found:
                    with suppress(Damaged):
                        found[slot] = store.read(words([location]), "background")
    return found


def _mend_object(node: ConnectedNode, name: str) -> bool:
    if name == names.STATE:
        _start_state_again(node)
    elif name.startswith(names.LIVE) and names.is_ours(name):
        node.objects.put(name, b"", 2)
    elif name.startswith(names.PINS):
        node.objects.put(name, encode_pin(node.host.time() if ".lease-" in name else None))
    elif name.startswith((names.HINTS, names.BUNDLES, names.CATALOGUES)):
        node.backend.delete(name)  # The next resume, or the next gc, writes another.
    else:
        return name.startswith(names.SNAPSHOTS) and _mend_snapshot(node, name)
    return True


def _start_state_again(node: ConnectedNode) -> None:
    """With an epoch past all others and no catalogue, saves trust no old pack until gc has seen it."""
    version = _version(node, names.STATE)
    catalogues = filter(None, (names.id_in(found.name) for found in node.objects.listed(names.CATALOGUES)))
    epochs = [*map(names.birth_of, list_packs(node).packs()), *(int(name[:8], 16) for name in catalogues)]
    epoch = max(epochs, default=0) + 2
    with suppress(Conflict):
        node.handshake.swap(State(epoch=epoch, catalogue_epoch=epoch, format=node.format.version()), version)


def _mend_snapshot(node: ConnectedNode, name: str) -> bool:
    with suppress(Conflict, Damaged):
        manifest = node.objects.open(
            name, partial(decode_snapshot, str(names.id_in(name))), node.cache.read(name)
        )
        if not isinstance(manifest, Manifest):
            return False
        # What was lost may have been its stub, and then its pages are gone.
        pages = Pages(node.uncached())
        marks = Marks(pages)
        marks.add(manifest)
        if not any(slots & ~pages.store.table(pack).live for pack, slots in marks.by_pack().items()):
            node.objects.swap(name, manifest.encode(), _version(node, name), manifest.link.format_version)
            return True
    return False
