"""Long histories, history after a kill, and adoption, on nodes whose guests are simulated."""

import json

import pytest

from lifecycle.cli import main
from lifecycle.client import ApiError, Client
from snapstore.store import Store
from tests.support.service import eventually, scratch_folder
from tests.support.simulated import SimulatedService, simulated_store

pytestmark = pytest.mark.slow

QUIET = ("--checkpoint-interval", "0", "--lease", "2")


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    """They do no upkeep, so that a test can run gc itself."""
    options = (*QUIET, "--keep-killed", "1h", "--upkeep-interval", "0")
    with scratch_folder(tmp_path_factory, "history") as folder:
        store = simulated_store(folder / "store")
        with (
            SimulatedService(store, folder / "a", *options) as first,
            SimulatedService(store, folder / "b", *options) as second,
        ):
            yield first, second


@pytest.fixture
def node(nodes):
    return nodes[0]


def save(node, sandbox_id, text, label=None):
    node.memory(sandbox_id).write_text(text)
    return node.client.checkpoint(sandbox_id, label)


def state(node, sandbox_id):
    return node.memory(sandbox_id).read_text()


def held(node, sandbox_id):
    with Store(node.store) as store:
        return {entry.id for entry in store.log(f"sandboxes/{sandbox_id}") if entry.retained}


def stored(node, sandbox_id):
    with Store(node.store) as store:
        return [
            name for name in store.records.names() if sandbox_id in name and not name.startswith("audit/")
        ]


def refusal(act, *arguments, **options):
    with pytest.raises(ApiError) as caught:
        act(*arguments, **options)
    return caught.value.status, str(caught.value)


def test_every_name_finds_its_checkpoint(node):
    client, name = node.client, node.client.create().id
    one, two, three = (
        save(node, name, text, label) for text, label in (("1", "a/b"), ("2", "9:00"), ("3", None))
    )
    for typed, meant in {
        "head": three,
        "HEAD~": two,
        "head~1~1": one,
        "a/b": one,
        "9:00 +02:00~1": one,
        f"{three.id[:6].upper()}~2": one,
        two.created_at.isoformat(): two,
        "now": three,
    }.items():
        assert client.find_checkpoint(name, typed).id == meant.id, typed
    assert "keeps only 3 checkpoints before" in refusal(client.rollback, name, "head~4")[1]
    assert "as early as" in refusal(client.rollback, name, "1969-01-01")[1]
    client.rollback(name, "head~2")
    assert state(node, name) == "1"
    save(node, name, "4", "head")
    save(node, name, "5")
    # A label named `head` wins over the head, and steps follow the line, not the list.
    assert client.find_checkpoint(name, "head~1").id == one.id


def test_a_long_history_is_paged_restored_and_outlives_its_node_and_its_sandbox(nodes):
    node, other = nodes
    client, name = node.client, node.client.create().id
    made = [save(node, name, str(number)).id for number in range(90)]
    eventually(lambda: len(stored(node, name)) == 2)
    assert [entry.id for entry in other.client.history(name)][:-1] == made[::-1]
    pages = list(other.client.history_pages(name[:8], 40))
    assert [(len(page.checkpoints), page.total) for page in pages] == [(40, 91), (40, 91), (11, 91)]

    client.label(name, "head~80", "old")
    client.delete_checkpoint(name, made[8])
    assert client.find_checkpoint(name, "old").previous == made[7]
    eventually(lambda: made[8] not in held(node, name))
    client.rollback(name, made[20])
    client.pause(name)
    other.client.rollback(name, "old~1")
    assert state(other, name) == "7"
    other.client.pause(name)

    client.kill(name)
    assert name in [shown["sandboxID"] for shown in client.sandboxes({"state": "killed"})]
    with Store(node.store) as store:
        store.gc()
    for checkpoint, text in ((made[3], "3"), (made[89], "89"), (None, "7")):
        (child,) = client.fork(name, checkpoint=checkpoint)
        assert state(node, child.id) == text
    client.kill(name, purge=True)
    assert stored(node, name) == [] and refusal(client.history, name)[0] == 404


def test_a_fork_sees_the_line_that_led_to_it_and_keeps_what_it_goes_back_to(node):
    client, parent = node.client, node.client.create().id
    good, point, later = (
        save(node, parent, "good", "good"),
        save(node, parent, "point"),
        save(node, parent, "later"),
    )
    (child,) = client.fork(parent, checkpoint=point.id)
    own = save(node, child.id, "child")
    (grandchild,) = client.fork(child.id, checkpoint="head")
    seen = [
        entry for page in client.history_pages(grandchild.id, 2, ancestors=True) for entry in page.checkpoints
    ]
    assert [(e.id, e.source) for e in seen[:3]] == [(own.id, None), (point.id, child.id), (good.id, parent)]
    assert [entry.previous for entry in seen] == [*(entry.id for entry in seen[1:]), None]
    assert len(client.history(grandchild.id)) == 1
    assert refusal(client.rollback, child.id, later.id)[0] == 404
    assert refusal(client.delete_checkpoint, child.id, "good")[0] == 409

    client.rollback(grandchild.id, "head~2")
    client.kill(parent, purge=True)
    with Store(node.store) as store:
        store.gc()
    client.pause(grandchild.id)
    client.rollback(grandchild.id, "good")
    assert state(node, grandchild.id) == "good"


@pytest.mark.parametrize("where", ["here", "elsewhere", "paused"])
def test_a_parent_adopts_its_fork_and_can_undo_that(nodes, where):
    node, other = nodes
    client, parent = node.client, node.client.create()
    node.memory(parent.id).write_text("before")
    (child,) = client.fork(parent.id)
    owner = other if where == "elsewhere" else node
    client.pause(child.id)
    owner.client.connect(child.id)
    save(owner, child.id, "halfway", "half/way")
    owner.memory(child.id).write_text("won")
    node.memory(parent.id).write_text("the parent's own")
    if where == "paused":
        client.pause(child.id)
        client.pause(parent.id)

    done = client.adopt(parent.id, child.id[:8])
    assert (state(node, parent.id), done.checkpoint.kind, done.checkpoint.source) == (
        "won",
        "adopted",
        child.id,
    )
    assert client.connect(parent.id).token == parent.token
    assert other.client.undo(parent.id).undone.id == done.checkpoint.id
    assert state(node, parent.id) == "the parent's own"
    client.adopt(parent.id, child.id, checkpoint="half/way")
    assert state(node, parent.id) == "halfway"
    assert refusal(client.adopt, parent.id, child.id, checkpoint="nothing")[0] == 404

    client.kill(child.id, purge=True)
    with Store(node.store) as store:
        store.gc()
    client.rollback(parent.id, done.checkpoint.id)
    assert state(node, parent.id) == "won"


def test_only_a_fork_of_ones_own_team_is_adopted(node):
    client, parent = node.client, node.client.create().id
    (child,) = client.fork(parent)
    for first, second in ((child.id, parent), (parent, parent), (parent, client.create().id)):
        status, message = refusal(client.adopt, first, second)
        assert status == 400 and "not a fork" in message
    key = client.request("POST", "/keys", {"team": "others", "shareStore": True})["key"]
    with Client(node.url, key) as stranger:
        theirs = stranger.create().id
        assert refusal(stranger.adopt, theirs, child.id)[0] == 404
    assert refusal(client.adopt, theirs, child.id)[0] == 404


def test_the_commands(node, capsys):
    def snapbox(*words):
        assert main([*words, "--url", node.url, "--key", node.key]) == 0
        return capsys.readouterr().out.rstrip()

    name = node.client.create().id
    first, second = save(node, name, "1"), save(node, name, "2")
    assert snapbox("checkpoint", f"{name}@head~1", "--label", "one\N{SNOWMAN}") == first.id
    older = json.loads(snapbox("history", f"{name}@head~1", "--json"))
    assert len(older) == 2 and older[0]["id"] == first.id
    with pytest.raises(SystemExit, match="2"):
        snapbox("kill", f"{name}@head")
    assert "names a checkpoint" in capsys.readouterr().err
    child = snapbox("create", "--from", f"{name}@one\N{SNOWMAN}")
    save(node, child, "child")
    assert json.loads(snapbox("undo", name, "--json"))["checkpoint"]["id"] == first.id
    save(node, name, "3")
    drawn = snapbox("history", name, "--graph").splitlines()[1:]
    lanes = [line.partition(name[:8] if name[:8] in line else child[:8])[0].rstrip() for line in drawn]
    assert sum("*" in lane for lane in lanes) == 7 and "|-'-'" in lanes and second.id[:12] in "".join(drawn)
    assert "To undo: snapbox rollback" in snapbox("adopt", name, child) and state(node, name) == "child"
    node.client.kill(name)
    assert name in snapbox("list", "--killed")
    snapbox("kill", "--purge", name)
    assert stored(node, name) == []


def test_the_commands_of_a_sandboxs_life_print_json(node, capsys):
    def snapbox(*words, status=0):
        assert main([*words, "--json", "--url", node.url, "--key", node.key]) == status
        return json.loads(capsys.readouterr().out)

    name = snapbox("create", "--metadata", "task=a b", "--metadata", "n=1")["id"]
    assert [shown["sandboxID"] for shown in snapbox("list", "--metadata", "task=a b")] == [name]
    assert snapbox("pause", name) == snapbox("resume", name) == [{"id": name, "error": None}]
    missing, killed = snapbox("kill", "nothing", name, status=1)
    assert "was not found" in missing["error"] and killed["error"] is None
    # No later test uses this module's nodes.
    assert snapbox("template", "delete", "base") == {"deleted": "base"}


def test_upkeep_thins_ends_keep_killed_and_releases_what_it_deletes(folder):
    options = ("--keep-history", "all:1s,1y:forever", "--keep-killed", "3s", "--upkeep-interval", "1", *QUIET)
    with SimulatedService(simulated_store(folder / "store"), folder / "node", *options) as node:
        client, killed = node.client, node.client.create().id
        first = save(node, killed, "first")
        last = client.checkpoint(killed, wait=False)
        client.kill(killed)
        assert [entry.id for entry in client.history(killed)][:2] == [last.id, first.id]
        client.label(killed, "head~1", None, retention_s=3600)

        names = [client.create().id for _ in range(2)]
        made = {name: [save(node, name, f"{name}{number}").id for number in range(45)] for name in names}
        client.pause(names[1])
        for name, newest in zip(names, (10, 9), strict=True):
            left = lambda: [entry.id for entry in client.history(name)]  # noqa: B023, E731
            eventually(lambda: len(left()) == 11 and held(node, name) == set(left()))  # noqa: B023
            assert left()[10 - newest : 10] == made[name][: -newest - 1 : -1]

        # Of the killed sandbox, only the checkpoint with a retention of its own stays.
        eventually(lambda: held(node, killed) == {first.id})
        assert [entry.id for entry in client.history(killed)] == [first.id]
        client.kill(killed, purge=True)
        assert stored(node, killed) == []


def test_a_store_of_format_1_keeps_the_newest_ten_until_it_is_upgraded(folder):
    Store.init(str(folder / "store"), format_version=1).close()
    with SimulatedService(simulated_store(folder / "store"), folder / "node", *QUIET) as node:
        client, name = node.client, node.client.create().id
        for number in range(15):
            save(node, name, str(number))
        assert len(client.history(name)) == 10
        client.rollback(name, "head~3")
        assert state(node, name) == "11"
        assert "snapbox upgrade" in refusal(client.create, checkpoint_commands=True)[1]
        with Store(node.store) as store:
            store.upgrade()
        client.checkpoint(name)
        assert len(client.history(name)) == 11
