import signal
from urllib.parse import urlsplit

import pytest

from snapstore import Store
from tests.serving import story
from tests.serving.guest import build_parts
from tests.support import kvm

pytestmark = [
    pytest.mark.slow,
    pytest.mark.s3,
    pytest.mark.guest,
    pytest.mark.firecracker,
    pytest.mark.timeout(1800),
]


def live(steps, s3_server, folder):
    url = s3_server.fresh_url()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {**s3_server.environment(), "XDG_STATE_HOME": str(folder / "state")}.items():
            patch.setenv(name, value)
        with Store.init(url, cache=folder / "cache") as store:
            ports = [urlsplit(s3_server.endpoint).port]
            yield store, kvm.run(story.tell, build_parts(folder), url, steps, ports=ports, timeout_s=1700)


@pytest.fixture
def seen(life):
    return life[1]


class TestCaptureAndResume:
    @pytest.fixture(scope="class")
    @classmethod
    def life(cls, s3_server, fuse, userfaultfd, tmp_path_factory):
        yield from live(story.SHORT, s3_server, tmp_path_factory.mktemp("firecracker"))

    def test_the_first_capture_is_a_full_and_the_second_a_diff(self, life, seen):
        first, second = seen["first capture"], seen["second capture"]
        assert (first["memory"], second.memory, second.saved.parent) == ("Full", "Diff", first["id"])
        assert second.saved.new_bytes < first["new_bytes"] / 4
        info = life[0].show(first["id"])
        assert (sorted(info.images), info.labels) == (["disk", "mem", "state"], {"step": "one"})

    def test_a_full_and_a_diff_equal_the_next_full(self, seen):
        assert seen["Full and Diff"] == seen["Full"]

    def test_a_vm_that_was_paused_stays_paused(self, seen):
        assert seen["state after capturing a paused VM"] == "Paused"

    def test_process_and_files_are_intact_after_a_cold_resume(self, seen):
        assert len(seen["original"].splitlines()) == 3
        assert seen["resumed"] == (seen["original"], "second")


@pytest.mark.long
class TestWholeLife:
    @pytest.fixture(scope="class")
    @classmethod
    def life(cls, s3_server, fuse, userfaultfd, tmp_path_factory):
        yield from live(story.WHOLE, s3_server, tmp_path_factory.mktemp("firecracker"))

    def test_process_and_files_are_intact_after_a_cold_resume_from_a_mount(self, seen):
        assert len(seen["original"].splitlines()) == 3
        assert seen["by mount"] == (seen["original"], "second")

    def test_process_and_files_are_intact_after_a_cold_resume_from_userfaultfd(self, seen):
        assert seen["by userfaultfd"] == (seen["original"], "third\nkept\nkept\nlast")

    def test_a_new_process_gets_a_full_first_and_diffs_after_that(self, seen):
        assert (seen["third capture"].memory, seen["Diff after a load"].memory) == ("Full", "Diff")
        assert "not this Firecracker's last capture" in seen["third capture"].why_full

    def test_a_disk_on_a_mount_is_taken_from_its_layer(self, seen):
        assert seen["Diff after a load"].saved.read_bytes < 24 << 20
        assert seen["unmount"] == (0, "")

    def test_a_failed_save_resumes_the_vm_and_makes_the_next_capture_a_full(self, seen):
        assert seen["failed capture"] == ("Superseded", "Running")
        assert seen["capture after the failure"].memory == "Full"

    def test_a_capture_to_a_new_branch_descends_from_the_mounted_snapshot(self, seen):
        assert seen["capture to a new branch"].saved.parent == seen["Diff after a load"].saved.id

    def test_firecracker_is_killed_when_its_handler_crashes(self, seen):
        assert seen["Firecracker's status after its handler's crash"] == -signal.SIGKILL

    def test_two_forks_run_at_once_with_disks_of_their_own(self, seen):
        for name in ("plain", "jailed"):
            assert seen[name] == (seen["original"], f"fourth\n{name}")

    def test_e2fsck_passes_on_the_disk_of_a_jailed_fork(self, life, tmp_path):
        assert story.check_disk(life[0], "jailed", tmp_path) == (0, "fourth\njailed\n")

    if not kvm.works():

        def test_real_huge_pages_are_served(self, seen):
            served, stored = seen["huge pages"]
            assert served == stored
