"""The `snapstore` command, in the foreground and in the background."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.kvm import SLOWDOWN

PATIENCE_S = 60 * SLOWDOWN


def eventually(condition):
    give_up = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < give_up, "the condition never came true"
        time.sleep(0.02)
    return value


class Running:
    """A command that has printed its first line."""

    def __init__(self, command, log, environment):
        self._log = log
        with log.open("wb") as errors:
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, env=environment)
        first = self.process.stdout.readline()
        assert first, self.errors
        self.ready = json.loads(first)

    @property
    def errors(self):
        return self._log.read_text()

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.wait()

    def wait(self):
        self.reports = [
            json.loads(line) for line in self.process.communicate(timeout=PATIENCE_S)[0].splitlines()
        ]
        assert "Traceback" not in self.errors, self.errors
        return self.process.returncode


class Commands:
    def __init__(self, folder):
        self._folder = folder
        self._running = []

    def run(self, location, *words, prefix=(), **environment):
        command = [*prefix, *self._command(location, words)]
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=PATIENCE_S, env=os.environ | environment
        )
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def start(self, location, *words, **environment):
        """Each starts with an empty cache."""
        node = Path(tempfile.mkdtemp(dir=self._folder))
        environment = os.environ | {"SNAPSTORE_CACHE": str(node / "cache")} | environment
        self._running.append(Running(self._command(location, words), node / "log", environment))
        return self._running[-1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for running in self._running:
            running.process.terminate()
        for running in self._running:
            try:
                running.process.wait(PATIENCE_S)
            finally:
                running.process.kill()
                running.process.stdout.close()

    @staticmethod
    def _command(location, words):
        return [sys.executable, "-m", "snapstore", "--json", "--store", location, *map(str, words)]
