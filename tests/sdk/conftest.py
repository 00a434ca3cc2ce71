"""Real guests behind a real service, driven by the published E2B packages."""

import itertools

import pytest

from tests.support.service import Service, scratch_folder, seeded_store

_numbers = itertools.count()


@pytest.fixture(scope="package")
def node(tmp_path_factory):
    with (
        scratch_folder(tmp_path_factory, "sdk") as folder,
        Service(seeded_store(folder / "store"), folder / "node") as service,
    ):
        yield service


@pytest.fixture(scope="module")
def sandbox(node):
    with node.create(envs={"GREETING": "it's $(id) `id`\n雪"}) as created:
        yield created


@pytest.fixture
def folder(sandbox):
    """An empty directory in the sandbox."""
    path = f"/home/user/test-{next(_numbers)}"
    sandbox.files.make_dir(path)
    return path
