"""The native reader, which many threads share."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from snapstore.kernel.reader import expire_decoded, limit_decoded
from tests.support.images import PAGE, pages


@pytest.fixture
def few_decoded_frames():
    limit_decoded(4 * 16 * PAGE)
    yield
    limit_decoded(64 << 20)


@pytest.mark.usefixtures("few_decoded_frames")
def test_threads_that_push_each_others_frames_out_read_the_right_bytes(site):
    content = pages(200) + bytes(20 * PAGE) + pages(50)[::-1] + pages(30) + b"tail"
    site.save(site.node(), "main", content)

    def read(seed):
        chance = random.Random(seed)
        for _ in range(150):
            offset, length = chance.randrange(len(content)), chance.choice([1, PAGE, 40 * PAGE])
            assert image.read(offset, length) == content[offset : offset + length]
            if chance.random() < 0.05:
                expire_decoded()

    with site.node().open("main") as snapshot, ThreadPoolExecutor(6) as pool:
        image = snapshot.image("mem")
        list(pool.map(read, range(6)))


def test_a_frame_is_kept_only_while_it_has_pages_to_give(directory):
    directory.save(directory.node(), "main", pages(32))
    with directory.node().open("main") as snapshot:
        image = snapshot.image("mem")
        expire_decoded(), expire_decoded()
        for number in range(17):
            image.read(number * PAGE, PAGE)
        assert (expire_decoded(), expire_decoded()) == (0, 1)


def test_pages_are_served_when_the_cache_can_keep_nothing(bucket):
    content = pages(300)
    bucket.save(bucket.node(), "main", content)
    with bucket.node(cache=bucket.file(b"a file, not a folder")).open("main") as snapshot:
        assert snapshot.image("mem").read(0, len(content)) == content
        assert snapshot.image("mem").read(7 * PAGE, 9) == content[7 * PAGE :][:9]
