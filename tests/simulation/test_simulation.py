import pytest

from snapstore import SnapstoreError
from snapstore.collect import collector, writers
from snapstore.formats.collection import Catalogue
from snapstore.refs.handshake import Handshake
from snapstore.save.dedup import Dedup
from tests.simulation.scenario import simulate

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("first", range(0, 150, 50))
def test_what_is_retained_survives_and_garbage_goes(first):
    checked = sum(simulate(seed).done["restore checked"] for seed in range(first, first + 50))
    assert checked > 200


def test_a_seed_decides_every_request():
    assert simulate(7).world.trace == simulate(7).world.trace


def skip_the_wait(patch):
    patch.setattr(collector, "settle", lambda *_, **__: 0)


def skip_the_fence(patch):
    patch.setattr(writers, "_fence", lambda *_: None)


def skip_the_rescue(patch):
    patch.setattr(Handshake, "rescue", lambda _, state, line: state)


def skip_the_second_look(patch):
    patch.setattr(collector._Round, "_held", lambda _: set())


def ignore_condemned_packs(patch):
    init = Dedup.__init__

    def blind(self, node, state, *rest):
        init(self, node, state._replace(condemned_packs=frozenset()), *rest)

    patch.setattr(Dedup, "__init__", blind)


def ignore_the_catalogue(patch):
    patch.setattr(Catalogue, "thinned", lambda *_: 0)


@pytest.mark.parametrize(
    "remove_step",
    [
        skip_the_wait,
        skip_the_fence,
        skip_the_rescue,
        skip_the_second_look,
        ignore_condemned_packs,
        ignore_the_catalogue,
    ],
)
def test_a_missing_step_of_the_handshake_is_caught(remove_step, monkeypatch):
    remove_step(monkeypatch)
    # Leftover garbage would be caught as well, but the point is to see data lost.
    monkeypatch.setattr("tests.simulation.scenario.Scenario.assert_garbage_goes", lambda _: None)
    with pytest.raises(
        (AssertionError, SnapstoreError), match=r"is retained, but|is damaged|lapsed"
    ) as caught:
        for seed in range(2000):
            simulate(seed)
    print(caught.value.__notes__)
