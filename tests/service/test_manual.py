"""The examples of the manual's pages on sandboxes, run as they are printed."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.service import service  # noqa: F401

pytestmark = [pytest.mark.guest, pytest.mark.slow]

DOCS = Path(__file__).parents[2] / "docs"


def example(page, language):
    return re.search(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)[1]


@pytest.fixture
def run(service):  # noqa: F811
    def run(*command):
        env = service.env | {"E2B_API_KEY": service.key}
        env |= dict.fromkeys(["E2B_API_URL", "E2B_SANDBOX_URL"], service.url)
        env["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_the_shell_example(run):
    # The fixture stands for the lines that choose a key and start the service.
    assert run("bash", "-ec", example("sandboxes.md", "sh").partition("&\n")[2]).endswith("draft\n")


def test_the_history_examples(run):
    printed = run(
        "bash", "-ec", "".join(re.findall(r"```sh\n(.*?)```", (DOCS / "history.md").read_text(), re.DOTALL))
    )
    assert re.search(r"Undid: rm notes\n.*\ndraft\n.*\nfinal\n$", printed), printed


def test_the_python_client_example(run):
    assert "('requested', 'good', True)" in run(sys.executable, "-c", example("sandboxes.md", "python"))


def test_the_e2b_example(run):
    assert "assert" in example("e2b.md", "python")
    run(sys.executable, "-c", example("e2b.md", "python"))


@pytest.mark.long
def test_the_time_travel_examples(run):
    shown = run("bash", "-ec", example("time-travel.md", "sh"))
    assert "after: echo oops > notes" in shown
    assert shown.endswith("-draft\n+oops\n--- /dev/null\n+++ b/home/user/other\ndraft\n"), shown
    assert "('removed', '/home/user/notes')" in run(sys.executable, "-c", example("time-travel.md", "python"))
