"""Things to do inside a guest, and a QEMU that can be made to fail."""

import os
import shutil

# The notes live in this process's memory alone.
_NOTEBOOK = """mkfifo /tmp/ask /tmp/answer
setsid bash -c 'while read -r word < /tmp/ask; do notes+=($word); echo "${notes[*]}" > /tmp/answer; done' \
    < /dev/null &> /dev/null &"""


def run(sandbox, command, **options):
    return sandbox.commands.run(command, **{"timeout": 240, **options}).stdout.strip()


def start_notebook(sandbox, word):
    run(sandbox, f"{_NOTEBOOK}\necho {word} > /tmp/ask; cat /tmp/answer")


def note(sandbox, word=""):
    """Adds a word to the notebook's, and returns them all."""
    return run(sandbox, f"echo {word} > /tmp/ask; cat /tmp/answer")


def routed(sandbox, port=49983, **headers):
    return {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": str(port), **headers}


def state_of(node, sandbox):
    reply = node.http.get(f"/sandboxes/{sandbox.sandbox_id}")
    return "gone" if reply.status_code == 404 else reply.json()["state"]


class FaultyQemu:
    """The real QEMU behind a script that can refuse to start it, or report another version."""

    def __init__(self, folder, version=None):
        folder.mkdir(parents=True)
        self.refusals = folder / "refusals"
        self.refusals.mkdir()
        banner = f'[ "$1" = --version ] && exec echo "QEMU emulator version {version}"' if version else ""
        script = folder / "qemu-system-x86_64"
        script.write_text(
            f"#!/bin/sh\n{banner}\n"
            f'for ticket in "{self.refusals}"/*; do\n'
            '  if rm "$ticket" 2> /dev/null; then echo "told to fail" >&2; exit 1; fi\n'
            "done\n"
            f'exec "{shutil.which("qemu-system-x86_64")}" "$@"\n'
        )
        script.chmod(0o755)
        self.env = {"PATH": f"{folder}:{os.environ['PATH']}"}

    def refuse_next(self, starts=1):
        for number in range(starts):
            (self.refusals / str(number)).touch()
