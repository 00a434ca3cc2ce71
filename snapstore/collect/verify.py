"""Reading a store back, past every cache, to find what is damaged and which snapshots need it."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from snapstore.collect.rosters import missing_entries
from snapstore.collect.survey import list_packs
from snapstore.errors import Damaged, Denied, NoSpace, NotFound
from snapstore.formats import names
from snapstore.formats.branch import Branch
from snapstore.formats.collection import Catalogue, State, decode_pin
from snapstore.formats.envelope import HEADER_BYTES
from snapstore.formats.hint import BundleName, decode_hint
from snapstore.formats.ledger import SUFFIX, Ledger
from snapstore.formats.record import RecordBody
from snapstore.formats.snapshot import Manifest
from snapstore.formats.table import Table
from snapstore.host import CORES
from snapstore.kernel.buffers import Words
from snapstore.kernel.hashing import hash_pages
from snapstore.kernel.locations import count_up, set_bits
from snapstore.kernel.reader import Fetched
from snapstore.limits import ID_BYTES
from snapstore.read.bundles import check_bundle
from snapstore.read.marks import Marks
from snapstore.read.packs import Packs
from snapstore.read.pages import Pages
from snapstore.refs.node import ConnectedNode
from snapstore.results import Progress, Verified

_SPAN_FRAMES = 128
_ALL_SLOTS = -1


class PackFault(NamedTuple):
    error: Damaged
    slots: int
    """Those that cannot be read, as the bits of a number."""


def read_frames(node: ConnectedNode, packs: Packs, table: Table) -> Iterator[tuple[Words, bytes | None]]:
    """Yield each frame's slots, with its pages if the store has them and they match their ids."""
    slots, start, frames = set_bits(table.live), 0, range(len(table.frame_pages))
    for some in (frames[at : at + _SPAN_FRAMES] for at in frames[::_SPAN_FRAMES]):
        offset, span = table.offsets[some[0]], b""
        with suppress(NotFound):
            span = node.backend.get(table.data_name, offset, max(1, table.offsets[some[-1] + 1] - offset))
        opened = packs.open_frames(table, some, Fetched(offset, span))
        for frame, pages in zip(some, opened, strict=True):
            mine = slots[start : start + table.frame_pages[frame]]
            start += len(mine)
            ids = bytearray(len(mine) * ID_BYTES)
            table.slots.spread_ids(mine, count_up(0, len(mine)), ids)
            yield mine, pages if pages and hash_pages(node.page_key, pages) == ids else None


class Inspection:
    def __init__(self, node: ConnectedNode, only: str | None, progress: Progress | None) -> None:
        self._node = node = node.uncached()
        self._pages = Pages(node)
        self.objects: dict[str, str] = {}
        self.snapshots: dict[str, set[str]] = {}
        self.faults: dict[str, PackFault] = {}
        self.read_bytes = 0
        if only:
            wanted = [only]
            with suppress(Damaged):
                node.snapshots.live(only)
        else:
            self._check_small_objects()
            wanted = sorted({*self._check_branches(), *node.snapshots.ids(stubs=True)})
        self.manifests = {
            found.link.id: found for found in node.objects.each(self._read_snapshot, wanted) if found
        }
        needed = self._needs(list(self.manifests.values()))
        self.packs = sorted({*needed, *(() if only else list_packs(node).tables)})
        self._check_packs(needed, progress)
        if self.faults:
            self._blame()
        self._excuse_collected()

    def _note(self, error: Damaged, snapshot: str | None = None) -> None:
        self.objects.setdefault(error.name, error.cause)
        if snapshot:
            self.snapshots.setdefault(snapshot, set()).add(error.name)

    def _check(self, decode: Callable[[bytes], object], name: str) -> None:
        try:
            self._node.objects.read(name, decode)
        except Damaged as error:
            self._note(error)

    def _check_branches(self) -> set[str]:
        node, retained = self._node, set[str]()

        def walk(name: str) -> None:
            try:
                for line in (node.objects.read(name, Branch.decode)[0] or Branch()).lines:
                    steps = node.snapshots.walk(line, line.holds[0][0]) if line.holds else ()
                    retained.update(link.id for depth, link in steps if line.retains(depth))
            except Damaged as error:
                self._note(error, names.id_in(error.name) if error.name.startswith(names.SNAPSHOTS) else None)

        node.objects.each(walk, (found.name for found in node.objects.listed(names.BRANCHES)))
        return retained

    def _check_small_objects(self) -> None:
        node = self._node
        bundles: set[BundleName] = set()
        decoders: dict[str, Callable[[bytes], object]] = {
            names.HINTS: lambda body: bundles.update(decode_hint(body).bundles),
            names.LIVE: bytes,
            names.PINS: decode_pin,
            names.RECORDS: RecordBody.decode,
        }
        self._check(State.decode, names.STATE)
        for name, _ in node.objects.listed(names.CATALOGUES):
            self._check(Ledger.decode if name.endswith(SUFFIX) else partial(Catalogue.decode, 0), name)
        for prefix, decode in decoders.items():
            node.objects.each(
                partial(self._check, decode), (found.name for found in node.objects.listed(prefix))
            )
        for entry in missing_entries(node) if node.format.version() > 1 else ():
            self._note(Damaged(entry, "it is missing, so listings leave out what it stands for"))
        for bundle in sorted(bundles):
            try:
                self.read_bytes += check_bundle(node.objects, bundle)
            except Damaged as error:
                self._note(error)

    def _read_snapshot(self, snapshot: str) -> Manifest | None:
        try:
            found = self._node.snapshots.read(snapshot)[0]
            if found is None:
                raise Damaged(names.SNAPSHOTS + snapshot, "it is missing")
        except Damaged as error:
            self._note(error, snapshot)
            return None
        return found if isinstance(found, Manifest) else None

    def _needs(self, manifests: list[Manifest]) -> dict[str, int]:
        marks = Marks(self._pages)
        for manifest in manifests:
            try:
                marks.add(manifest)
            except Damaged as error:
                self._note(error, manifest.link.id)
        return marks.by_pack()

    def _check_packs(self, needed: dict[str, int], progress: Progress | None) -> None:
        checked = self._node.host.map(
            "upkeep",
            lambda pack: self._check_pack(pack, needed.get(pack, 0)),
            self.packs,
            None if self._node.backend.remote else CORES,
        )
        for done, (pack, (size, fault)) in enumerate(zip(self.packs, checked, strict=True), 1):
            self.read_bytes += size
            if fault:
                self.faults[pack] = fault
                self._note(fault.error)
            if progress:
                progress(self.read_bytes, self.read_bytes * len(self.packs) // done)

    def _check_pack(self, pack: str, needed: int) -> tuple[int, PackFault | None]:
        checked, fault = None, None
        while True:
            try:
                table = self._pages.store.current_table(pack)
            except Damaged as error:
                gone = not needed and not self._node.objects.exists(error.name)
                return 0, None if gone else PackFault(error, _ALL_SLOTS)
            # A fault stands only if the table is the same on a second look: else the pack was thinned.
            if table.data_name == checked or not (fault := self._fault(table, needed)):
                return table.offsets[-1], fault
            checked = table.data_name

    def _fault(self, table: Table, needed: int) -> PackFault | None:
        node = self._node
        try:
            header = node.backend.get(table.data_name, 0, HEADER_BYTES)
        except NotFound:
            return PackFault(Damaged(table.data_name, "it is missing"), _ALL_SLOTS)
        frames = read_frames(node, self._pages.store, table)
        if bad := sum(1 << slot for slots, pages in frames if not pages for slot in slots):
            return PackFault(
                Damaged(table.data_name, f"{bad.bit_count()} pages cannot be read"), bad | ~table.live
            )
        if not table.is_joined and header != node.objects.sealer.header:
            return PackFault(Damaged(table.data_name, "its header is wrong"), ~table.live)
        if needed & ~table.live:
            return PackFault(
                Damaged(names.PACKS + table.pack, "it lacks a page that a map names"), ~table.live
            )
        return None

    def _blame(self) -> None:
        for snapshot, manifest in self.manifests.items():
            for pack, slots in self._needs([manifest]).items():
                if (fault := self.faults.get(pack)) and slots & fault.slots:
                    self._note(fault.error, snapshot)

    def _excuse_collected(self) -> None:
        """Forget what a collector removed, or was about to, while we read."""
        node = self._node
        if not self.objects or names.STATE in self.objects:
            return
        state = node.handshake.read()[0]
        for snapshot in sorted(self.snapshots.keys() & self.manifests.keys()):
            if snapshot in state.doomed or self._read_snapshot(snapshot) != self.manifests[snapshot]:
                del self.snapshots[snapshot]
        blamed = {name for objects in self.snapshots.values() for name in objects}
        for name in sorted(self.objects.keys() - blamed):
            if name.startswith((names.PACKS, names.DATA)) and (pack := names.id_in(name)):
                fault = self._check_pack(pack, 0)[1]
                if not fault or self._is_being_collected(pack, state):
                    self.faults.pop(pack, None)
                if pack not in self.faults or not fault or fault.error.name != name:
                    del self.objects[name]

    def _is_being_collected(self, pack: str, state: State) -> bool:
        """A pack is doomed, or awaits thinning. On a full disk, thinning first frees its dead frames."""
        thinned = self._node.handshake.catalogue(state).thinned(pack)
        with suppress(Damaged):
            return thinned is None or self._pages.store.current_table(pack).thinned < thinned
        return False

    def publish(self) -> None:
        """Keep saves away from the damaged packs, and let them back to those that are sound again."""
        with suppress(Damaged, Denied, NoSpace):
            self._node.handshake.update(
                lambda state: state._replace(lost=state.lost.difference(self.packs).union(self.faults))
            )

    def report(self) -> Verified:
        snapshots = {snapshot: sorted(objects) for snapshot, objects in sorted(self.snapshots.items())}
        return Verified(
            len({*self.manifests, *snapshots}), self.read_bytes, dict(sorted(self.objects.items())), snapshots
        )


def verify(node: ConnectedNode, only: str | None, progress: Progress | None) -> Verified:
    inspection = Inspection(node, only, progress)
    inspection.publish()
    return inspection.report()
