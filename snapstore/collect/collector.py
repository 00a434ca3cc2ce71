"""The collector's side of the handshake: condemn, wait, mark, doom, and only then delete.

docs/engine.md says why each step is needed, and the simulation shows it by leaving them out.
"""

from contextlib import suppress
from itertools import count

from snapstore.collect.census import Census
from snapstore.collect.plan import Plan, make_plan
from snapstore.collect.rewrite import drop_strays, thin_all
from snapstore.collect.rosters import clear_branch_entries, clear_record_entries, enrol_all
from snapstore.collect.survey import retained_by
from snapstore.collect.writers import settle
from snapstore.errors import Conflict, Damaged, InvalidInput, NoSpace
from snapstore.formats import names
from snapstore.formats.collection import Catalogue, State
from snapstore.formats.ledger import SUFFIX
from snapstore.limits import KIB, MAX_OBJECT_BYTES
from snapstore.refs.node import ConnectedNode
from snapstore.results import Collected

_OVERTAKEN = "another gc is at work on this store; let it finish"


def collect(node: ConnectedNode, *, dry_run: bool, patience_s: float, full: bool) -> Collected:
    if not patience_s >= 0:
        raise InvalidInput(f"gc cannot wait {patience_s} seconds")
    aborted = 0 if dry_run else settle(node, patience_s, outwait_live=False)
    state = node.handshake.read()[0]
    if not dry_run:
        _stub_doomed(node, state)
        if full and state.format > 1:
            enrol_all(node)
    try:
        plan = make_plan(node, state, full=full)
        done = _forecast(node, plan) if dry_run else _carry_out(node, plan, state, patience_s)
    except Damaged as error:
        if node.handshake.read()[0].catalogue != state.catalogue:
            raise Conflict(_OVERTAKEN) from None
        advice = "gc cannot tell what is garbage until it is repaired, or what needs it is deleted"
        raise Damaged(error.name, f"{error.cause}; {advice}") from None
    return done._replace(leftovers=done.leftovers + aborted)


def _scratch(node: ConnectedNode) -> dict[str, int]:
    return {
        name: size for folder in (names.SCRATCH, names.PROBE) for name, size in node.objects.listed(folder)
    }


def _doubled(plan: Plan) -> dict[str, dict[str, int]]:
    deleted = set(plan.deleted)
    return {pack: data for pack, data in plan.objects.data.items() if len(data) > 1 and pack not in deleted}


def _forecast(node: ConnectedNode, plan: Plan) -> Collected:
    scratch = _scratch(node)
    freed = sum(map(plan.objects.size, plan.deleted)) + sum(plan.thinned.values()) + sum(scratch.values())
    freed += sum(plan.unwanted_bundles().values())
    leftovers = len(scratch) + len(plan.lapsed_pins) + sum(len(data) - 1 for data in _doubled(plan).values())
    return Collected(True, len(plan.snapshots), len(plan.deleted), len(plan.thinned), leftovers, freed)


def _carry_out(node: ConnectedNode, plan: Plan, state: State, patience_s: float) -> Collected:
    leftovers = _scratch(node) | dict.fromkeys(plan.lapsed_pins, 0)
    node.objects.each(node.backend.delete, leftovers)
    for pack, data in _doubled(plan).items():
        leftovers |= {name: data[name] for name in drop_strays(node, pack, data)}
    done = Collected(False, 0, 0, 0, 0, 0)
    # An upgraded store needs one catalogue that names its snapshots, or each run would list all its stubs.
    outdated = state.format > 1 and state.catalogue and plan.census.lists_stubs
    has_garbage = plan.snapshots or plan.deleted or plan.thinned or state.condemned or state.condemned_packs
    if has_garbage or outdated or plan.has_news():
        state, done = _Round(node, plan, state).run(patience_s)
    else:
        _clear_branch_entries(node, plan, state)
        plan.census.remove_entries(catalogued=False)
    if state.format > 1:
        clear_record_entries(node, full=plan.full)
    # A catalogue's name starts with its epoch, and each epoch dooms only once.
    current, newest = f"{names.CATALOGUES}{state.catalogue}", f"{names.CATALOGUES}{state.catalogue_epoch:08x}"
    stale = [
        name
        for name, _ in node.objects.listed(names.CATALOGUES)
        if name.removesuffix(SUFFIX) != current and name[: len(newest)] <= newest
    ]
    bundles = plan.unwanted_bundles()
    node.objects.each(node.backend.delete, [*stale, *plan.unwanted_hints(), *bundles])
    freed_bytes = done.freed_bytes + sum(leftovers.values()) + sum(bundles.values())
    return done._replace(leftovers=done.leftovers + len(leftovers), freed_bytes=freed_bytes)


def _clear_branch_entries(node: ConnectedNode, plan: Plan, state: State) -> None:
    if state.format > 1:
        clear_branch_entries(node, plan.holders.entries())


def _stub_doomed(node: ConnectedNode, state: State) -> None:
    """Doom is final, so any collector may finish what another decided."""
    if state.doomed:
        node.objects.each(lambda doomed: node.snapshots.stub(*doomed), sorted(state.doomed.items()))
        node.handshake.update(lambda now: now._replace(doomed={}) if now.round == state.round else now)


class _Round:
    def __init__(self, node: ConnectedNode, plan: Plan, before: State) -> None:
        self._node = node
        self._plan = plan
        self._before = before
        self._epoch = before.epoch + 1

    def run(self, patience_s: float) -> tuple[State, Collected]:
        node = self._node
        condemned = self._condemn()
        aborted = settle(node, patience_s, outwait_live=True)
        census = self._look_again()
        objects = census.objects
        state, deleted, thinned = self._doom(condemned, self._held(census), census)
        # Stubs first: a snapshot object must never outlive its pages.
        _stub_doomed(node, state)

        def delete(pack: str) -> None:
            for name in (names.PACKS + pack, *objects.data.get(pack, ())):
                node.backend.delete(name)

        node.objects.each(delete, deleted)
        census.remove_entries(catalogued=True)
        by_pack, punched_bytes = thin_all(node, self._plan.reach.pages, thinned, self._epoch)
        if sound := state.lost.intersection(pack for pack, size in by_pack.items() if size):
            node.handshake.update(lambda now: now._replace(lost=now.lost - sound))
        freed_bytes = sum(map(objects.size, deleted)) + sum(by_pack.values()) + punched_bytes
        return state, Collected(False, len(state.doomed), len(deleted), len(by_pack), aborted, freed_bytes)

    def _condemn(self) -> State:
        """Take the collection over from any collector that has not yet doomed; its swap will then fail."""
        plan = self._plan
        for attempt in count():
            state, version = self._node.handshake.read()
            if state.round != self._before.round:
                raise Conflict(_OVERTAKEN)
            state = state._replace(
                epoch=self._epoch,
                condemned=plan.snapshots,
                condemned_packs=frozenset([*plan.deleted, *plan.thinned]),
                rescued=(),
            )
            try:
                self._node.handshake.swap(state, version)
                break
            except Conflict:
                self._node.objects.back_off(attempt, "the collector's state")
        return state

    def _look_again(self) -> Census:
        """Stop the writers that have no marker, and then list what exists."""
        node, plan = self._node, self._plan
        _clear_branch_entries(node, plan, self._before)
        return Census(node, self._before, plan.reach, full=plan.full, fence=True)

    def _held(self, census: Census) -> set[str]:
        """Mark all that is not condemned, since a new writer may build on any of it, and all that is held."""
        node, plan, reach = self._node, self._plan, self._plan.reach
        # Should someone have removed a branch's entry from the roster, what was saved on it is still safe.
        also = reach.saved_on(plan.snapshots) if self._before.format > 1 else set()
        # A pack of no known save is a crashed writer's, or else its snapshot's entry has been removed.
        written = census.changed_branches if census.accounts_for(plan.deleted) else None
        retained = plan.holders.look(written, also)
        held = retained | (node.pins.pinned()[0] & census.snapshots)
        wanted = plan.holders.walked | (held & census.snapshots)
        reach.learn(wanted)
        reach.keep((census.snapshots - plan.snapshots.keys()) | wanted, held)
        return held

    def _doom(
        self, condemned: State, held: set[str], census: Census
    ) -> tuple[State, list[str], dict[str, int]]:
        node, plan, reach = self._node, self._plan, self._plan.reach
        earlier = node.handshake.catalogue(self._before)
        for attempt in count():
            state, version = node.handshake.read()
            if state.round != condemned.round:
                raise Conflict(_OVERTAKEN)
            rescued = retained_by(node, ((line,) for line in state.rescued)) - held
            reach.learn(rescued)
            reach.keep(rescued, rescued)
            held |= rescued
            marked = reach.slots()
            needed = marked.keys() | reach.unread_uses()
            deleted = sorted(state.condemned_packs - needed)
            thinned = {pack: marked[pack] for pack in plan.thinned}
            survivors = {pack: earlier.thinned(pack) for pack in census.objects.tables.keys() - deleted}
            usable = {pack: epoch for pack, epoch in survivors.items() if epoch is not None}
            name = f"{self._epoch:08x}{node.host.random(12).hex()}"
            doomed = {snapshot: writer for snapshot, writer in plan.snapshots.items() if snapshot not in held}
            snapshots = (
                frozenset({*census.snapshots, *reach.kept} - doomed.keys()) if state.format > 1 else None
            )
            catalogue = Catalogue(self._epoch, usable | dict.fromkeys(thinned, self._epoch), snapshots)
            node.objects.put(names.CATALOGUES + name, catalogue.encode(), state.format)
            if plan.keeps_ledger:
                self._write_ledger(name)
            state = State(
                epoch=self._epoch,
                doomed=doomed,
                catalogue=name,
                catalogue_epoch=self._epoch,
                lost=frozenset(p for p in state.lost if p in needed or catalogue.thinned(p) is not None),
                format=state.format,
            )
            try:
                # A rescue since the state was read changes its version, and sends us round again.
                node.handshake.swap(state, version)
                break
            except Conflict:
                if node.handshake.read()[0].catalogue == name:
                    break
                node.objects.back_off(attempt, "the collector's state")
        return state, deleted, thinned

    def _write_ledger(self, catalogue: str) -> None:
        """Without it, the next run only takes longer."""
        ledger = self._plan.ledger()
        if ledger.snapshots and len(body := ledger.encode()) < MAX_OBJECT_BYTES - KIB:
            with suppress(NoSpace):
                self._node.objects.put(names.CATALOGUES + catalogue + SUFFIX, body, 2)
