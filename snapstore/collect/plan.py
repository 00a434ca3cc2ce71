"""Deciding what a collection would remove. A dry run stops here."""

from contextlib import suppress

from snapstore.collect import waste
from snapstore.collect.census import Census
from snapstore.collect.hints import Hints
from snapstore.collect.holders import Holders
from snapstore.collect.reach import Reach
from snapstore.errors import Damaged
from snapstore.formats import names
from snapstore.formats.collection import State
from snapstore.formats.ledger import SUFFIX, Ledger
from snapstore.refs.node import ConnectedNode

MOST_WASTE = 2 * waste.TOLERATED
"""Past this share of the packs' bytes, gc reads all that is alive, so that it can thin any pack."""


def make_plan(node: ConnectedNode, state: State, *, full: bool) -> "Plan":
    """Go by the ledger if that will do. Whatever is wrong with it, a plan without it is right."""
    with suppress(Damaged):
        if not full and (ledger := _read_ledger(node, state)):
            plan = Plan(node, state, ledger, full=False)
            if not plan.leaves_too_much():
                return plan
    return Plan(node, state, Ledger(), full=full)


def _read_ledger(node: ConnectedNode, state: State) -> Ledger | None:
    if node.handshake.catalogue(state).snapshots is None:
        return None
    return node.objects.read(f"{names.CATALOGUES}{state.catalogue}{SUFFIX}", Ledger.decode)[0]


class Plan:
    def __init__(self, node: ConnectedNode, state: State, ledger: Ledger, *, full: bool) -> None:
        self._node = node
        self._state = state
        self.full = full
        self.keeps_ledger = state.format > 1 and node.format.version() > 1
        # Objects, then markers, then what holds them: a writer that is listed and no longer pending
        # has committed, and is seen. A mistake here costs only time, since all is checked again.
        self.hints = Hints(node, ledger)
        self.reach = reach = Reach(node, ledger, counting=self.keeps_ledger)
        self.census = census = Census(node, state, reach, full=full)
        self.objects, listed, pending = census.objects, census.snapshots, census.pending
        self.holders = holders = Holders(node, ledger, full=full)
        retained = holders.look(census.changed_branches)
        self._pinned, self.lapsed_pins = node.pins.pinned()

        reach.learn(holders.walked)
        self.snapshots = {
            snapshot: writer
            for snapshot in sorted(listed)
            if (writer := reach.writer(snapshot)) is not None
            and not (snapshot in retained or snapshot in self._pinned or writer in pending)
        }
        reach.release(self.snapshots)
        reach.keep({*listed, *holders.walked} - self.snapshots.keys(), retained | self._pinned)
        marked, shared = reach.slots(), reach.unread_uses()

        settled = [pack for pack in self.objects.packs() if names.marker_of(pack) not in pending]
        self.deleted = [pack for pack in settled if pack not in marked and pack not in shared]
        # Only of a pack that no unread snapshot uses are all the live slots known.
        known = {pack: marked[pack] for pack in settled if pack in marked and pack not in shared}
        self.thinned, self._waste = waste.choose_thinning(node, state, reach.pages, known)
        """The bytes that thinning would free, by pack."""
        self._shared = [pack for pack in settled if pack in shared]
        new = waste.estimate_new_waste(node, reach, shared, holders.heads)
        for pack in shared.keys() & {*ledger.waste, *new}:
            self._waste[pack] = min(ledger.waste.get(pack, 0) + new.get(pack, 0), self.objects.size(pack))

    def leaves_too_much(self) -> bool:
        """Whether packs need thinning that only a plan without the ledger can thin."""
        staying_bytes = sum(map(self.objects.size, set(self.objects.packs()).difference(self.deleted)))
        staying_bytes -= sum(self.thinned.values())
        return sum(self._waste.values()) > MOST_WASTE * staying_bytes or waste.any_is_unusable(
            self._node, self._state, self.reach.pages, self._shared
        )

    def has_news(self) -> bool:
        """Whether a new ledger would spare the next run any reading."""
        return self.keeps_ledger and bool(self.reach.kept or self.holders.changed or self.census.notices)

    def ledger(self) -> Ledger:
        hints = self.hints.summaries(self._hint_holders())
        return Ledger(self.reach.summaries(), self.reach.uses(), self._waste, self.holders.branches, hints)

    def unwanted_hints(self) -> list[str]:
        return self.hints.unwanted(self._hint_holders())

    def unwanted_bundles(self) -> dict[str, int]:
        return self.hints.unwanted_bundles(self._hint_holders(), self._pinned)

    def _hint_holders(self) -> set[str]:
        return {hint for snapshot, it in self.reach.summaries().items() for hint in (snapshot, *it.hints)}
