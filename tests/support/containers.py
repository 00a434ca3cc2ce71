"""Container images made in the test, and a registry on loopback to serve them."""

import base64
import contextlib
import gzip
import hashlib
import io
import json
import subprocess
import tarfile
from pathlib import Path

import httpx
import pytest
import pyzstd

from lifecycle.images.errors import MissingTool
from lifecycle.images.programs import find_program
from tests.support.proxy import free_ports
from tests.support.service import eventually

USERNAME, PASSWORD = "tester", "s3cret-of-the-registry"
_HASHED = "$2b$04$1gXtUyw9.aXLjpVy5aWeX.CMbpAsqd834FxMRZG1hO7U3hoThbLMG"
_TYPES = "application/vnd.oci.image."
_PACKINGS = {"": bytes, "+gzip": lambda data: gzip.compress(data, 1, mtime=0), "+zstd": pyzstd.compress}


def program(name, package=None):
    try:
        return find_program(name, package or name)
    except MissingTool as error:
        pytest.skip(str(error))


def entry(name, data=b"", **fields):
    info = tarfile.TarInfo(name)
    info.size = len(data)
    for key, value in fields.items():
        setattr(info, key, value)
    return info, data


def link(name, target, kind=tarfile.SYMTYPE):
    return entry(name, type=kind, linkname=str(target))


def folder(name, **fields):
    return entry(name, **{"type": tarfile.DIRTYPE, "mode": 0o755, **fields})


def tar_of(*entries):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for info, data in entries:
            archive.addfile(info, io.BytesIO(data))
    return packed.getvalue()


def busybox_layer():
    """Debian's static BusyBox as a whole system, with no bash and no C library."""
    busybox = program("busybox", "busybox-static")
    applets = subprocess.run([busybox, "--list"], capture_output=True, text=True, check=True).stdout.split()
    return tar_of(
        folder("bin"),
        folder("etc"),
        entry("bin/busybox", Path(busybox).read_bytes(), mode=0o755),
        *(link(f"bin/{name}", "busybox") for name in applets if name != "busybox"),
        entry("etc/passwd", b"root:x:0:0::/root:/bin/sh\n"),
        entry("etc/group", b"root:x:0:\nstaff:x:50:\n"),
        entry("etc/profile", b'PATH=/bin\nfor script in /etc/profile.d/*.sh; do . "$script"; done\n'),
    )


class Layout:
    """An OCI layout in a folder."""

    def __init__(self, path):
        self.path = Path(path)
        (self.path / "blobs/sha256").mkdir(parents=True)
        (self.path / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
        self._named = []

    def blob(self, descriptor):
        return self.path / "blobs" / descriptor["digest"].replace(":", "/")

    def put(self, kind, content):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        descriptor = {"mediaType": _TYPES + kind, "digest": _digest(data), "size": len(data)}
        self.blob(descriptor).write_bytes(data)
        return descriptor

    def layer(self, tar, packing="+gzip"):
        return {**self.put(f"layer.v1.tar{packing}", _PACKINGS[packing](tar)), "diff_id": _digest(tar)}

    def image(self, layers, architecture="amd64", **config):
        layers = [self.layer(one) if isinstance(one, bytes) else dict(one) for one in layers]
        platform = {"os": "linux", "architecture": architecture}
        rootfs = {"type": "layers", "diff_ids": [one.pop("diff_id") for one in layers]}
        described = self.put("config.v1+json", {**platform, "rootfs": rootfs, "config": config})
        manifest = {"schemaVersion": 2, "mediaType": _TYPES + "manifest.v1+json", "config": described}
        return {**self.put("manifest.v1+json", {**manifest, "layers": layers}), "platform": platform}

    def index(self, *images):
        listed = {"schemaVersion": 2, "mediaType": _TYPES + "index.v1+json", "manifests": images}
        return self.put("index.v1+json", listed)

    def name(self, descriptor, name="latest"):
        self._named.append({**descriptor, "annotations": {"org.opencontainers.image.ref.name": name}})
        (self.path / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": self._named}))
        return f"oci:{self.path}:{name}"

    def archive(self):
        with tarfile.open(path := self.path.with_suffix(".tar"), "w") as archive:
            archive.add(self.path, ".")
        return path


def _digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


class Registry:
    """Debian's docker-registry, without TLS. It lets in only USERNAME with PASSWORD."""

    def __init__(self, path):
        self.path = Path(path)
        self.path.mkdir(parents=True, exist_ok=True)
        self.host = f"127.0.0.1:{free_ports(1)[0]}"
        (self.path / "users").write_text(f"{USERNAME}:{_HASHED}\n")
        settings = {
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": str(self.path / "data")}},
            "http": {"addr": self.host},
            "auth": {"htpasswd": {"realm": "test", "path": str(self.path / "users")}},
        }
        (self.path / "settings.yml").write_text(json.dumps(settings))
        auth = base64.b64encode(f"{USERNAME}:{PASSWORD}".encode()).decode()
        (self.path / "config.json").write_text(json.dumps({"auths": {self.host: {"auth": auth}}}))
        self.logged_in = {"DOCKER_CONFIG": str(self.path)}
        """The environment of someone who has run `docker login`."""

    def __enter__(self):
        command = [program("docker-registry"), "serve", self.path / "settings.yml"]
        self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

        def answers():
            with contextlib.suppress(httpx.TransportError):
                return httpx.get(f"http://{self.host}/v2/").status_code == 401

        try:
            eventually(answers, 30)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def push(self, source, name):
        options = ["--all", "--quiet", "--dest-tls-verify=false", f"--authfile={self.path / 'config.json'}"]
        subprocess.run(
            [program("skopeo"), "copy", *options, source, f"docker://{self.host}/{name}"], check=True
        )
        return f"{self.host}/{name}"
