import contextlib

import pytest

from tests.support.service import scratch_folder


@pytest.fixture
def folder(tmp_path_factory):
    with scratch_folder(tmp_path_factory, "test") as made:
        yield made


@pytest.fixture
def create(node):
    """Creates sandboxes on the module's node, and afterwards kills all that the test has left."""
    yield node.create
    for shown in node.client.sandboxes():
        with contextlib.suppress(Exception):
            node.client.kill(shown["sandboxID"])
