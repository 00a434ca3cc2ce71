import errno
import random
from pathlib import Path

import pytest

from snapstore.errors import NoSpace
from snapstore.serving import layers
from snapstore.serving.layers import Overlay
from tests.serving.images import PAGE, noise, wrong_pages


def applied(data, delta):
    result = bytearray(data)
    for patch in delta.patches:
        with open(patch.path, "rb") as file:
            for offset, length in patch.ranges:
                assert offset % PAGE == 0 and (length % PAGE == 0 or offset + length == delta.size)
                file.seek(offset)
                result[offset : offset + length] = file.read(length)
    return result


def zeros(offset, length):
    return bytes(length)


@pytest.mark.parametrize("seed", range(4))
def test_an_overlay_behaves_as_a_byte_array(tmp_path, seed):
    chance = random.Random(seed)
    size = 1100 * PAGE + seed * 1000
    base = noise(size, seed)
    model, saved = bytearray(base), base
    overlay = Overlay(tmp_path / "disk", size)

    def read_base(offset, length):
        return base[offset : offset + length]

    for generation in range(1, 300):
        offset = chance.choice([chance.randrange(size), chance.randrange(1100) * PAGE, 511 * PAGE, size - 1])
        length = min(chance.choice([1, 512, PAGE, 3 * PAGE + 1, 40 * PAGE, 600 * PAGE]), size - offset)
        action = chance.random()
        if action < 0.45:
            assert wrong_pages(overlay.read(offset, length, read_base), model[offset : offset + length]) == []
        elif action < 0.85:
            length = min(length, chance.choice([20 * PAGE] * 9 + [size]))
            model[offset : offset + length] = data = chance.choice([chance.randbytes, bytes])(length)
            overlay.write(offset, data, read_base)
        else:
            overlay.freeze(generation)
            assert wrong_pages(applied(saved, overlay.delta(generation)), model) == []
            assert wrong_pages(applied(base, overlay.delta(generation, with_saved=True)), model) == []
            if action < 0.92:
                overlay.mark_saved(generation)
                saved = bytes(model)
            if action < 0.96:
                overlay.merge(generation)
                assert len(list(tmp_path.iterdir())) <= 2
    overlay.close()


def test_a_delta_holds_only_the_pages_written_since_the_last_save(tmp_path):
    overlay = Overlay(tmp_path / "disk", 16 << 30)
    overlay.write(0, b"old", zeros)
    overlay.freeze(1)
    overlay.mark_saved(1)
    overlay.write((8 << 30) - 1, b"ab", zeros)
    overlay.freeze(2)
    overlay.write(PAGE, b"later", zeros)
    assert [patch.ranges for patch in overlay.delta(2).patches] == [[((8 << 30) - PAGE, 2 * PAGE)]]
    overlay.close()


def test_a_merge_that_runs_out_of_space_loses_nothing(tmp_path, monkeypatch):
    overlay = Overlay(tmp_path / "disk", 2 * PAGE)
    for generation in (1, 2):
        overlay.write((generation - 1) * PAGE, bytes([generation]) * PAGE, zeros)
        overlay.freeze(generation)

    def full(*_):
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(layers, "copy_ranges", full)
    with pytest.raises(OSError, match="full"):
        overlay.merge(2)
    assert overlay.read(0, 2 * PAGE, zeros) == b"\1" * PAGE + b"\2" * PAGE
    assert all(Path(patch.path).exists() for patch in overlay.delta(2).patches)
    overlay.close()


def test_unsaved_layers_are_limited_until_they_are_merged(tmp_path):
    overlay = Overlay(tmp_path / "disk", PAGE)
    for generation in range(layers.MAX_UNSAVED_LAYERS + 1):
        overlay.check()
        overlay.write(0, b"%d" % generation, zeros)
        overlay.freeze(generation)
    with pytest.raises(NoSpace, match="neither saved nor abandoned"):
        overlay.check()
    overlay.merge(generation)
    overlay.check()
    assert overlay.read(0, 3, zeros) == b"%d" % generation
    overlay.close()
