"""Debian's Chromium, kept to loopback, and a tab of it that fails a test if the console misbehaves."""

import contextlib
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

AXE = Path.home() / ".cache/snapstore-dev/console/node_modules/axe-core/axe.min.js"
WIDE, NARROW = {"width": 1360, "height": 860}, {"width": 375, "height": 740}
PATIENCE_MS = 120_000
_ONLY_LOOPBACK = (
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP *.localhost 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


@contextlib.contextmanager
def chromium():
    if (program := shutil.which("chromium")) is None:
        pytest.skip("chromium is not on PATH; run scripts/setup test")
    expect.set_options(timeout=PATIENCE_MS)
    with (
        sync_playwright() as playwright,
        contextlib.closing(
            playwright.chromium.launch(executable_path=program, args=_ONLY_LOOPBACK)
        ) as browser,
    ):
        yield browser


@contextlib.contextmanager
def console_demo(*arguments):
    """Runs `snapbox demo --console`, and gives what it prints: `link`, `url` and `key`."""
    command = [sys.executable, "-m", "lifecycle", "demo", "--console", "--json", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as demo:
        try:
            yield json.loads(demo.stdout.readline())
        finally:
            demo.send_signal(signal.SIGTERM)
    assert demo.returncode == 0


class Tab:
    """A page with cookies of its own. `faults` has its script errors and its breaches of the CSP."""

    def __init__(self, browser, url, **options):
        self.url, self.faults = url, []
        self.context = browser.new_context(**{"viewport": WIDE, "reduced_motion": "reduce", **options})
        self.context.set_default_timeout(PATIENCE_MS)
        self.page = self.context.new_page()
        self.page.on("pageerror", lambda error: self.faults.append(error.stack))
        self.page.on("console", self._note)

    def _note(self, message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            self.faults.append(message.text)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.context.close()
        assert not self.faults

    def open(self, path=""):
        self.page.goto(f"{self.url}/console{path}")
        return self

    def sign_in(self, key, path=""):
        self.open(path).page.get_by_label("API key").fill(key)
        self.press("Sign in")
        expect(self.button("Sign out")).to_be_visible()
        return self

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def link(self, name):
        return self.page.get_by_role("link", name=name, exact=True)

    def press(self, name):
        self.button(name).click()

    def follow(self, *names):
        for name in names:
            self.link(name).click()

    def row(self, text):
        """Of the timeline."""
        return self.page.locator(".timeline li", has_text=text).first

    def pick(self, text):
        self.row(text).locator(".row").click()

    def sees(self, *texts, within="main"):
        for text in texts:
            expect(self.page.locator(within)).to_contain_text(text)

    def enter(self, label, text):
        field = self.page.get_by_label(label, exact=True)
        field.fill(text)
        field.press("Enter")

    def confirm(self, verb, **fields):
        """Fills in the open dialog by its fields' names, sends it, and waits for it to close."""
        dialog = self.page.locator("dialog")
        for name, text in fields.items():
            dialog.locator(f"[name={name}]").fill(text)
        dialog.get_by_role("button", name=verb, exact=True).click()
        expect(self.page.locator("dialog:not(:has([role=alert]))")).to_have_count(0)
        assert not dialog.count(), dialog.inner_text()

    def settled(self):
        expect(self.page.locator(".loading")).to_have_count(0)

    def findings(self):
        """What axe-core calls serious or critical, and whether the page is wider than its window."""
        if not AXE.exists():
            pytest.skip("axe-core is not installed; run scripts/setup test")
        if not self.page.evaluate("'axe' in window"):
            self.page.evaluate(AXE.read_text())
        found = self.page.evaluate(
            "axe.run({preload: false, resultTypes: ['violations']}).then(r => r.violations)"
        )
        grave = [one for one in found if one["impact"] in ("serious", "critical")]
        wider = self.page.evaluate("document.documentElement.scrollWidth > innerWidth")
        return [(one["id"], one["nodes"][0]["html"][:200]) for one in grave] + ["too wide"] * wider

    def check_screen(self):
        """Narrow and dark, then wide and light."""
        self.settled()
        for viewport, scheme in ((NARROW, "dark"), (WIDE, "light")):
            self.page.set_viewport_size(viewport)
            self.page.emulate_media(color_scheme=scheme)
            assert not (found := self.findings()), f"{self.page.url}, {scheme}: {found}"
