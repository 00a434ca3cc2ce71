"""Fuzz a real node's API from its OpenAPI document: `python -m fuzz.api SECONDS` (needs schemathesis).

The node is on loopback, denies all egress and has no package mirror. One real sandbox is kept
running, and half of the requests that name a sandbox name that one.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from lifecycle.client import ApiError
from tests.support.service import Service, seeded_store

CHECKS = "not_a_server_error,content_type_conformance"
OFFLINE = {"AWS_EC2_METADATA_DISABLED": "true", "SNAPBOX_DEBIAN_MIRROR": "http://127.0.0.1:9/"}
# 501 is a clear "not supported". A kill would leave the other routes nothing to work on.
CONFIG = """
[checks.not_a_server_error]
expected-statuses = ["2xx", "3xx", "4xx", "501"]
{parameters}
[[operations]]
include-name = "DELETE /sandboxes/{{sandbox_id}}"
parameters = {{ "path.sandbox_id" = "00000000000000000000" }}
[[operations]]
include-name = "PUT /templates/{{name}}"
parameters = {{ "path.name" = "Not a name" }}
"""


def one_round(node: Service, folder: Path, seed: int) -> int:
    for shown in node.client.sandboxes():
        with suppress(ApiError):
            node.client.kill(shown["sandboxID"])
    node.client.request("PUT", "/templates/base", {})
    sandbox = node.client.create(timeout_s=3600)
    parameters = f'[parameters]\n"path.sandbox_id" = "{sandbox.id}"' if seed % 2 == 0 else ""
    (folder / "schemathesis.toml").write_text(CONFIG.format(parameters=parameters))
    program = Path(sys.executable).with_name("schemathesis")
    options = ["--checks", CHECKS, "--max-examples", "40", "--seed", str(seed), "--request-timeout", "120"]
    options += ["--phases", "coverage,fuzzing", "--header", f"X-API-Key: {node.key}"]
    return subprocess.run([program, "run", f"{node.url}/openapi.json", *options], cwd=folder).returncode


def main() -> int:
    os.environ.update(AWS_EC2_METADATA_DISABLED="true")
    failures = seed = 0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        store = seeded_store(folder / "store")
        with Service(store, folder / "node", "--max-sandboxes", "2", env=OFFLINE) as node:
            deadline = time.monotonic() + float(sys.argv[1])
            while time.monotonic() < deadline:
                failures += one_round(node, folder, seed) != 0
                seed += 1
            traces = [event["traceback"] for event in node.events() if "traceback" in event]
    print(*dict.fromkeys(traces), f"{seed} rounds, {failures} failed, {len(traces)} tracebacks", sep="\n")
    return int(bool(failures or traces))


if __name__ == "__main__":
    raise SystemExit(main())
