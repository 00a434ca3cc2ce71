"""Seals credentials under SNAPBOX_SECRET_KEY, which never enters the store."""

import base64
import hmac
import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from lifecycle.errors import BadRequest
from snapstore.errors import Damaged, WrongKey

KEY_VARIABLE = "SNAPBOX_SECRET_KEY"
_NONCE_BYTES = 12


class Sealer:
    def __init__(self, key: bytes) -> None:
        self._cipher = AESGCM(hmac.digest(key, b"snapbox sealing", "sha256"))
        self.key_id = hmac.digest(key, b"snapbox key id", "sha256")[:8].hex()

    def seal(self, plain: bytes, purpose: str) -> str:
        """The result opens only for the same purpose, so one sealed value cannot stand in for another."""
        nonce = os.urandom(_NONCE_BYTES)
        sealed = nonce + self._cipher.encrypt(nonce, plain, purpose.encode())
        return f"{self.key_id}:{base64.b64encode(sealed).decode()}"

    def open(self, text: str, purpose: str) -> bytes:
        key_id, _, encoded = text.partition(":")
        if key_id != self.key_id:
            raise WrongKey(f"{purpose} was sealed under another {KEY_VARIABLE}; all nodes need the same one")
        try:
            sealed = base64.b64decode(encoded)
            return self._cipher.decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], purpose.encode())
        except (InvalidTag, ValueError):
            raise Damaged(purpose, "its seal is broken") from None


def configured_key() -> bytes | None:
    text = os.environ.get(KEY_VARIABLE)
    return None if text is None else _parse(text, KEY_VARIABLE)


def node_key(state_dir: Path) -> bytes:
    """The configured key, or else this node's own, made on first use."""
    if key := configured_key():
        return key
    path = state_dir / "secret-key"
    if not path.exists():
        state_dir.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=state_dir) as file, suppress(FileExistsError):
            print(os.urandom(32).hex(), file=file, flush=True)
            os.fsync(file.fileno())
            os.link(file.name, path)
        folder = os.open(state_dir, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    return _parse(path.read_text("utf-8-sig", errors="replace"), str(path))


def _parse(text: str, source: str) -> bytes:
    if not re.fullmatch(r"[0-9a-fA-F]{64}", text.strip()):
        raise BadRequest(f"{source} must be 64 hex digits; `openssl rand -hex 32` makes a key")
    return bytes.fromhex(text.strip())
