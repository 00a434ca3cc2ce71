"""A node's egress in a process of its own, so that it can be killed or measured."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path


class GatewayProcess:
    """Serves one sandbox, whose namespace is at `.namespace`."""

    def __init__(self, netns, folder, policy, network, secrets=None):
        folder.mkdir(parents=True)
        (folder / "policy.toml").write_text(policy)
        command = [*netns.prefix, sys.executable, "-m", __name__, folder]
        root = Path(__file__).parents[2]
        self._process = subprocess.Popen(
            command, cwd=root, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.pid = self._process.pid
        print(json.dumps([network, secrets or {}]), file=self._process.stdin, flush=True)
        self.namespace, self.ca_pem = json.loads(self._process.stdout.readline())

    def kill(self):
        self._process.kill()
        self._process.wait()
        self._process.stdin.close()
        self._process.stdout.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


async def _serve(folder):
    import httpx
    from fastapi import FastAPI
    from snapstore.store import Store

    from lifecycle.egress.node import Egress

    network, secrets = json.loads(sys.stdin.readline())
    with Store.init(folder / "store", cache=folder / "cache", spool=folder / "spool") as store:
        egress = Egress(store, folder, node="node", policy_file=folder / "policy.toml")
        await egress.start()
        assert egress.unavailable is None, egress.unavailable
        for name, value in secrets.items():
            app = FastAPI()
            app.include_router(egress.router)
            async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as api:
                reply = await api.post("http://127.0.0.1/secrets", json={"name": name, "value": value})
                reply.raise_for_status()
        link = await egress.attach("sandbox", await egress.seal(network))
        print(json.dumps([link.namespace, egress.ca_pem]), flush=True)
        await asyncio.to_thread(sys.stdin.read)
        await egress.close()


if __name__ == "__main__":
    import uvloop

    uvloop.run(_serve(Path(sys.argv[1])))
