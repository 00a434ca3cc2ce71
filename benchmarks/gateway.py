"""The egress gateway beside mitmproxy, in namespaces with no route out: python -m benchmarks.gateway"""

import argparse
import json
import os
import re
import shutil
import ssl
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.gateway_load import CREDENTIAL, HOST
from benchmarks.report import Table
from gateway.policy.addresses import placeholder
from gateway.tls.authority import Authority
from tests.gateway.netns import Netns, plug_in
from tests.gateway.process import GatewayProcess
from tests.gateway.rig import eventually, injecting

_PEER_HOME = Path.home() / ".cache/snapstore-dev/mitmproxy"
_PEER_PORT = 8080
_LOAD = [sys.executable, "-m", "benchmarks.gateway_load"]
_ADDON = f"""
def requestheaders(flow):
    if flow.request.host == {HOST!r}:
        flow.request.headers["Authorization"] = "Bearer {CREDENTIAL}"

def responseheaders(flow):
    flow.response.stream = flow.request.path != "/"
"""
_SHAPES = [
    ("16 kept-alive connections", ("rate", 16, False, None), 5),
    ("1 kept-alive connection", ("rate", 1, False, None), 5),
    ("HTTP/2, 16 streams on 1 connection", ("rate_http2", 16), 5),
    ("HTTP/2, 1 stream at a time", ("rate_http2", 1), None),
    ("a new connection each, 4 at once", ("rate", 4, True, None), 3),
    ("a new connection each, from a client that offers only X25519", ("rate", 4, True, "X25519"), 3),
]


def _can_choose_x25519() -> bool:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ecdh_curve("X25519")
    except ssl.SSLError:
        return False
    return True


class Proxy(NamedTuple):
    pid: int
    clients: Netns
    target: list[object]

    def measure(self, what: str, *arguments: object) -> Any:
        return json.loads(
            subprocess.check_output(
                [*self.clients.prefix, *_LOAD, what, json.dumps([self.target, arguments])]
            )
        )

    def rate(self, *load: Any) -> tuple[float, float]:
        """Requests a second, and the proxy's processor time for each, which other jobs disturb less."""
        before = self._processor_s()
        count, seconds = self.measure(*load)
        return count / seconds, (self._processor_s() - before) / count

    def _processor_s(self) -> float:
        user, system = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    def download(self, mebibytes: int) -> tuple[float, float]:
        """MiB by which the peak of resident memory rose, and MiB a second."""
        Path(f"/proc/{self.pid}/clear_refs").write_text("5")
        before = self._mebibytes("VmRSS")
        speed = self.measure("download", mebibytes, 2)
        return self._mebibytes("VmHWM") - before, speed

    def _mebibytes(self, field: str) -> float:
        return int(re.findall(rf"{field}:\s+(\d+)", Path(f"/proc/{self.pid}/status").read_text())[0]) / 1024


def install_peer() -> Path:
    """In an environment of its own, since it pins many libraries. A newer Python gets a newer release."""
    program = _PEER_HOME / "bin/mitmdump"
    if not program.exists():
        for python in filter(shutil.which, ("python3.13", "python3.12", sys.executable)):
            if not subprocess.run(
                [python, "-m", "venv", "--clear", _PEER_HOME], capture_output=True
            ).returncode:
                break
        subprocess.run([_PEER_HOME / "bin/pip", "install", "--quiet", "mitmproxy"], check=True)
    return program


@contextmanager
def running(command: list[str | Path]) -> Iterator["subprocess.Popen[bytes]"]:
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


def start(stack: ExitStack, peer_program: Path) -> tuple[Proxy, Proxy]:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    node, authority = Netns(), Authority.generate()
    node.ip("link set lo up")
    (folder / "site.pem").write_bytes(authority.issue(HOST))
    (ca_file := folder / "ca.pem").write_text(authority.certificate_pem)
    server = stack.enter_context(running([*node.prefix, *_LOAD, "serve", folder / "site.pem"]))
    assert server.stdout
    port = int(server.stdout.readline())

    policy = f'version = 1\nallow_private = ["127.0.0.1"]\n[upstream]\nca_file = "{ca_file}"'
    network = {"allowOut": [HOST], "rules": injecting(HOST, "Bearer ${e2b.secrets.token}")}
    gateway = stack.enter_context(
        GatewayProcess(node, folder / "node", policy, network, "benchmarks.gateway_node")
    )
    ours = Proxy(
        gateway.pid, plug_in(gateway.namespace), [str(placeholder(HOST)), port, None, gateway.ca_pem]
    )

    (folder / "addon.py").write_text(_ADDON)
    settings = [f"confdir={folder}", f"ssl_verify_upstream_trusted_ca={ca_file}"]
    options = ["-q", "--listen-host", "127.0.0.1", "-p", str(_PEER_PORT), "-s", str(folder / "addon.py")]
    peer = stack.enter_context(
        running([*node.prefix, peer_program, *options, *(f"--set={s}" for s in settings)])
    )

    def listens() -> bool:
        with node.socket() as probe:
            return bool(probe.connect_ex(("127.0.0.1", _PEER_PORT)) == 0)

    eventually(listens)
    peer_ca = (folder / "mitmproxy-ca-cert.pem").read_text()
    return ours, Proxy(peer.pid, node, ["127.0.0.1", port, _PEER_PORT, peer_ca])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3, help="of each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--download-mib", type=int, default=1024)
    args = parser.parse_args()
    program = install_peer()
    table = Table("Egress gateway")
    versions = subprocess.check_output([program, "--version"], text=True).splitlines()[:2]
    table.note(" ".join(f"The peer is {', '.join(versions)}.".split()))
    with ExitStack() as stack:
        proxies = start(stack, program)
        for proxy in proxies:
            proxy.measure("rate", 1, False, None, 0.3)
        # First, while no earlier load has grown the heap.
        (our_growth, our_speed), (growth, speed) = (proxy.download(args.download_mib) for proxy in proxies)
        for name, load, target in _SHAPES:
            if "X25519" in load and not _can_choose_x25519():
                table.note(f"Left out, since this Python cannot choose that group: {name}.")
                continue
            rounds = [
                [*proxies[0].rate(*load, args.seconds), *proxies[1].rate(*load, args.seconds)]
                for _ in range(args.rounds)
            ]
            ours, our_cost, peer, cost = map(statistics.median, zip(*rounds, strict=True))
            met = ours >= target * peer if target else None
            goal = f"{target} times" if target else ""
            table.add(
                f"HTTPS requests a second, {name}", f"{ours:.0f}", f"{peer:.0f}", ours / peer, goal, met
            )
            table.add(
                "… processor time for each",
                f"{our_cost * 1e6:.0f} µs",
                f"{cost * 1e6:.0f} µs",
                cost / our_cost,
            )
    download = f"{args.download_mib} MiB download"
    gained = f"{our_growth:.1f} MiB", f"{growth:.1f} MiB"
    table.add(f"{download}, memory gained", *gained, None, "under 32 MiB", our_growth < 32)
    table.add(f"{download}, speed", f"{our_speed:.0f} MiB/s", f"{speed:.0f} MiB/s", our_speed / speed)
    table.print()


if __name__ == "__main__":
    main()
