"""Each function leaves out one step that keeps data safe. The simulation must then find what goes wrong."""

from snapstore.collect import census, collector, upgrade, writers
from snapstore.collect.reach import Reach
from snapstore.formats import names
from snapstore.formats.collection import Catalogue
from snapstore.refs import branches, records
from snapstore.refs.branches import Branches
from snapstore.refs.handshake import Handshake, Pending
from snapstore.refs.record_objects import RecordObjects
from snapstore.refs.roster import Roster
from snapstore.refs.snapshots import Snapshots
from snapstore.save import quick
from snapstore.save.dedup import Dedup

MUTATIONS = []


def mutation(cast, start, first_seed=0):
    """It is looked for with these actors, on a store that starts in this way. A first seed saves time."""

    def register(remove_step):
        MUTATIONS.append((remove_step, cast, start, first_seed))
        return remove_step

    return register


def nothing(*_, **__):
    return None


@mutation("writers", "format 2", 57)
def skip_the_wait(patch):
    patch.setattr(collector, "settle", lambda *_, **__: 0)


@mutation("writers", "format 2")
def skip_the_fence(patch):
    patch.setattr(writers, "_fence", nothing)


@mutation("forkers", "format 2", 30)
def skip_the_rescue(patch):
    patch.setattr(Handshake, "rescue", lambda _, state, line: state)


@mutation("writers", "format 2")
def skip_the_second_look(patch):
    patch.setattr(collector._Round, "_held", lambda *_: set())


@mutation("writers", "format 2", 30)
def ignore_condemned_packs(patch):
    init = Dedup.__init__

    def blind(self, node, state, *rest):
        init(self, node, state._replace(condemned_packs=frozenset()), *rest)

    patch.setattr(Dedup, "__init__", blind)


@mutation("writers", "format 2")
def ignore_the_catalogue(patch):
    patch.setattr(Catalogue, "thinned", lambda *_: 0)


@mutation("forkers", "format 2")
def remove_a_branchs_entry_without_a_fence(patch):
    patch.setattr(Branches, "fence_creation", lambda _, seen: seen.branch)


@mutation("forkers", "format 2")
def let_forks_run_past_the_second_look(patch):
    patch.setattr(collector, "clear_branch_entries", nothing)


@mutation("forkers", "format 2", 112)
def create_a_branch_again_with_the_old_ticket(patch):
    patch.setattr(branches, "refuse_old_ticket", nothing)


@mutation("keepers", "format 2")
def remove_a_records_entry_without_a_fence(patch):
    patch.setattr(RecordObjects, "fence", nothing)


@mutation("writers", "format 2")
def write_a_snapshot_without_an_entry(patch):
    enrol = Pending.enrol
    patch.setattr(
        Pending,
        "enrol",
        lambda self, roster, name: roster.folder == names.SNAPSHOTS or enrol(self, roster, name),
    )


@mutation("writers", "format 2")
def remove_the_entry_of_a_pending_snapshot(patch):
    patch.setattr(census, "_finished", lambda entries, _: entries)


@mutation("writers", "format 2", 39)
def leave_the_snapshots_out_of_the_catalogue(patch):
    patch.setattr(collector, "Catalogue", lambda epoch, packs, _: Catalogue(epoch, packs, frozenset()))


@mutation("writers", "format 2")
def roll_back_without_a_notice(patch):
    add = Roster.add
    patch.setattr(Roster, "add", lambda self, *entry: self.folder == names.CHANGES or add(self, *entry))


@mutation("writers", "format 2")
def leave_out_the_uses_of_unread_snapshots(patch):
    patch.setattr(Reach, "unread_uses", lambda _: {})


@mutation("owners", "format 2", 25)
def save_quickly_without_reading_the_state_again(patch):
    patch.setattr(quick, "_confirm", nothing)


@mutation("owners", "format 2", 19)
def trust_a_base_from_before_a_collection(patch):
    secure = Handshake.secure

    def trusting(self, state, snapshot, read=None, *, remembered=False):
        known = self._live.get(snapshot) if remembered else None
        return known[1] if known else secure(self, state, snapshot, read)

    patch.setattr(Handshake, "secure", trusting)


@mutation("owners", "format 2", 23)
def leave_a_quick_saves_branch_unfenced(patch):
    patch.setattr(Branches, "touch", nothing)


@mutation("owners", "format 2", 10)
def leave_a_quick_saves_snapshot_unfenced(patch):
    patch.setattr(Snapshots, "fence_first_write", nothing)


@mutation("forkers", "upgrade", 16)
def upgrade_without_waiting_for_writers(patch):
    patch.setattr(upgrade, "settle", nothing)


@mutation("keepers", "upgrade")
def write_a_record_without_looking_for_an_upgrade(patch):
    patch.setattr(records, "_upgrade_has_begun", nothing)
