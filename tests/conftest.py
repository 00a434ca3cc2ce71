"""Defaults for every test: nothing leaves loopback, and nothing touches the user's own files."""

import os
import signal
from collections import Counter

import pytest

from tests.support.postgres import *  # noqa: F403 - fixtures
from tests.support.s3 import *  # noqa: F403 - fixtures

for name in [
    name for name in os.environ if name.startswith(("AWS_", "PG", "E2B_", "SNAPBOX_API", "SNAPBOX_SECRET"))
]:
    del os.environ[name]
for name in ("SNAPSTORE_STORE", "SNAPSTORE_KEY", "SNAPSTORE_KEY_FILE"):
    os.environ.pop(name, None)
for name in ("SNAPBOX_URL", "SNAPBOX_DATABASE", "SNAPBOX_NODE_SECRET", "SNAPBOX_PLACEMENT"):
    os.environ.pop(name, None)
for name in ("http_proxy", "https_proxy", "all_proxy"):
    os.environ.pop(name, None)
    os.environ.pop(name.upper(), None)
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    AWS_ACCESS_KEY_ID="test",
    AWS_SECRET_ACCESS_KEY="testsecret",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    E2B_API_URL="http://127.0.0.1:9",
    E2B_SANDBOX_URL="http://127.0.0.1:9",
    E2B_DOMAIN="localhost",
)
# A shell's background job ignores Ctrl-C, and so would every command that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _private_node_folders(tmp_path_factory):
    os.environ["SNAPSTORE_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["SNAPSTORE_SPOOL"] = str(tmp_path_factory.mktemp("spool"))


def pytest_collection_modifyitems(items):
    """Run the longest files first, so that the workers end together."""
    firecracker, guest = (
        {item.path for item in items if item.get_closest_marker(name)} for name in ("firecracker", "guest")
    )
    items.sort(key=lambda item: (item.path not in firecracker, item.path not in guest))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _forbid_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _forbid_skip((yield))


def _forbid_skip(report):
    """CI installs every real component, so there a skip means that set-up is broken."""
    if report.skipped and os.environ.get("SNAPSTORE_NO_SKIP"):
        report.outcome = "failed"
        report.longrepr = f"skipped, but SNAPSTORE_NO_SKIP is set: {report.longrepr}"
    return report


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter):
    """A run that passes with tests skipped has shown less than it seems to."""
    skipped = terminalreporter.stats.get("skipped", ())
    reasons = Counter(report.longrepr[2].removeprefix("Skipped: ") for report in skipped)
    if reasons:
        terminalreporter.section("what was skipped, and why", yellow=True)
    for reason, count in reasons.most_common():
        terminalreporter.line(f"{count:4} {reason}")
