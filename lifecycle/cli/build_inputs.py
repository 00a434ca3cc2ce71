"""What `snapbox template build` reads on the caller's machine and sends: files, images and credentials."""

import base64
import hashlib
import json
import os
import subprocess
import tarfile
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any
from urllib.parse import urlsplit

from lifecycle.client import Client, segment
from lifecycle.images import steps
from lifecycle.images.context import pack_context
from lifecycle.images.dockerfile import MAX_DOCKERFILE_BYTES, parse_dockerfile
from lifecycle.images.references import DOCKER_HUB, LocalReference, parse_local, parse_reference, registry_of
from snapstore.errors import InvalidInput

_HUB_KEY = "https://index.docker.io/v1/"
"""Docker files its credentials for Docker Hub under this name."""
_HELPER_TIMEOUT_S = 60


class Sender:
    def __init__(self, client: Client, template: str, progress: Callable[[str], None]) -> None:
        self._client, self._template, self._progress = client, template, progress

    def upload(self, path: Path) -> str:
        """For one build, on the node that receives it."""
        if (path / "index.json").exists():
            raise InvalidInput(f"{path} is a container image's folder; use --image oci:{path}")
        with path.open("rb") as file:
            self._progress(f"Sending {path}")
            return self._upload(file)

    def share(self, path: Path) -> str:
        with path.open("rb") as file:
            return self._share(file, str(path))

    def dockerfile(
        self, path: Path, context: Path, arguments: Mapping[str, str]
    ) -> tuple[str, dict[str, Any]]:
        """Returns what FROM names, and the request's fields. Only what COPY can take is sent."""
        if path.is_dir():
            raise InvalidInput(f"{path} is a folder; name the file, as in --dockerfile {path / 'Dockerfile'}")
        if not context.is_dir():
            raise InvalidInput(f"the context {context} is not a folder")
        text = _read_text(path)
        base, definition = parse_dockerfile(text, arguments)
        fields: dict[str, Any] = {"dockerfile": text}
        if sources := [s for step in definition.steps if isinstance(step, steps.Copy) for s in step.sources]:
            lists = (Path(f"{path}.dockerignore"), context / ".dockerignore")
            ignored = next((_read_text(one).splitlines() for one in lists if one.exists()), [])
            with tempfile.TemporaryFile() as packed:
                pack_context(context, ignored, sources, packed)
                fields["context"] = self._share(packed, f"the files to copy from {context}")
        return base, fields

    def image(self, text: str) -> dict[str, Any]:
        """The request's fields for an image."""
        if local := parse_local(text):
            return {"imageArchive": self._archive(local)}
        if os.path.isfile(os.path.join(text, "index.json")):
            raise InvalidInput(f"{text} is a folder; to build from it, write --image oci:{text}")
        if os.path.isfile(text) and tarfile.is_tarfile(text):
            raise InvalidInput(
                f"{text} is a file; write --image docker-archive:{text} if `docker save` made it, "
                f"--image oci-archive:{text} for an OCI archive, or --tarball {text} for a root file system"
            )
        return {"image": text, **login_for(text)}

    def _archive(self, local: LocalReference) -> dict[str, str]:
        path = Path(local.path).expanduser()
        if path.is_dir() != (local.transport == "oci") and path.exists():
            raise InvalidInput(
                f"oci: takes a folder, and oci-archive: and docker-archive: a file; {path} is the other"
            )
        if local.transport != "oci":
            return {"upload": self.upload(path), "transport": local.transport, "name": local.name}
        if not (path / "index.json").is_file():
            raise InvalidInput(f"{path} is not an OCI layout: it has no index.json")
        self._progress(f"Sending {path}")
        names = [path / "index.json", *path.glob("oci-layout"), *sorted(path.glob("blobs/sha256/*"))]
        with self._client.stream("POST", "/uploads", content=_as_tar(path, names)) as reply:
            return {
                "upload": json.loads(reply.read())["uploadID"],
                "transport": "oci-archive",
                "name": local.name,
            }

    def _upload(self, file: IO[bytes]) -> str:
        with self._client.stream("POST", "/uploads", content=_chunks(file)) as reply:
            return str(json.loads(reply.read())["uploadID"])

    def _share(self, file: IO[bytes], what: str) -> str:
        """Puts a file in the team's build cache, unless it is there, and returns its hash."""
        file.seek(0)
        digest = hashlib.sha256()
        for chunk in _chunks(file):
            digest.update(chunk)
        name = segment(self._template.rpartition("/")[2])
        link = self._client.request("GET", f"/templates/{name}/files/{digest.hexdigest()}")
        if not link["present"]:
            self._progress(f"Sending {what}")
            file.seek(0)
            target = "{0.path}?{0.query}".format(urlsplit(link["url"]))
            with self._client.stream("PUT", target, content=_chunks(file), timeout=None):
                pass
        return digest.hexdigest()


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: file.read(1 << 20), b"")


def _as_tar(folder: Path, paths: list[Path]) -> Iterator[bytes]:
    """With no times or owners, so that the same layout gives the same bytes and the cache knows it."""
    for path in paths:
        entry = tarfile.TarInfo(str(path.relative_to(folder)))
        entry.size = path.stat().st_size
        yield entry.tobuf()
        with path.open("rb") as file:
            yield from _chunks(file)
        yield bytes(-entry.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_DOCKERFILE_BYTES + 1)
    if len(data) > MAX_DOCKERFILE_BYTES:
        raise InvalidInput(f"{path} is longer than {MAX_DOCKERFILE_BYTES} bytes")
    try:
        return data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidInput(f"{path} is not UTF-8 text, at line {line}") from None


def login_for(image: str) -> dict[str, Any]:
    """The request's field with the credentials that `docker login` has stored for the image's registry."""
    registry = parse_reference(image).registry
    path = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker", "config.json")
    if not path.exists():
        return {}
    try:
        username, password = _stored_login(json.loads(_read_text(path).strip() or "{}"), registry)
    except InvalidInput:
        raise
    except json.JSONDecodeError as error:
        raise InvalidInput(
            f"{path} is not JSON: {error}; mend it, or delete it and run `docker login`"
        ) from None
    except (ValueError, KeyError, AttributeError, TypeError):
        raise InvalidInput(
            f"cannot read the credentials for {registry} from {path}; run `docker login`"
        ) from None
    return (
        {"registryLogin": {"type": "registry", "username": username, "password": password}}
        if password
        else {}
    )


def _stored_login(config: dict[str, Any], registry: str) -> tuple[str, str]:
    def find(section: str) -> Any:
        listed = (config.get(section) or {}).items()
        return next((value for key, value in listed if registry_of(key) == registry), None)

    entry, helper = find("auths"), find("credHelpers")
    if entry is not None and not helper:
        if entry.get("identitytoken"):
            return "<token>", entry["identitytoken"]
        if entry.get("auth"):
            # `echo NAME:PASSWORD | base64` encodes a line's end too.
            username, _, password = base64.b64decode(entry["auth"]).decode().rstrip("\r\n").partition(":")
            return username, password
        if entry.get("password") or entry.get("registrytoken"):
            return entry["username"], entry["password"]
        helper = config.get("credsStore")
    return _ask_helper(helper, _HUB_KEY if registry == DOCKER_HUB else registry) if helper else ("", "")


def _ask_helper(helper: str, registry: str) -> tuple[str, str]:
    program = f"docker-credential-{helper}"
    try:
        done = subprocess.run(
            [program, "get"], input=registry, capture_output=True, text=True, timeout=_HELPER_TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired):
        raise InvalidInput(f"{program}, which Docker's configuration names, does not run or answer") from None
    if done.returncode != 0:
        if "not found" in done.stdout:
            return "", ""
        raise InvalidInput(
            f"{program} gives no credentials for {registry}: {(done.stdout + done.stderr).strip()[:300]}"
        )
    try:
        answer = json.loads(done.stdout)
        return answer["Username"], answer["Secret"]
    except (ValueError, KeyError, TypeError):
        raise InvalidInput(f"{program} gives an answer for {registry} that holds no credentials") from None
