"""Signed file URLs, as the SDK's download_url and upload_url make them."""

import base64
import hashlib
import hmac
import time

from starlette.types import Scope

from lifecycle.channel import GuestError
from lifecycle.envd.exchange import query

_OPERATIONS = {"GET": "read", "POST": "write"}


def _parameters(scope: Scope) -> dict[str, str]:
    if scope["type"] != "http" or scope["path"] != "/files":
        return {}
    try:
        return query(scope)
    except GuestError:
        return {}


def is_signed(scope: Scope) -> bool:
    return "signature" in _parameters(scope)


def signature_opens(scope: Scope, token: str) -> bool:
    """Whether the URL was signed with this token, for this verb, path and user, and is still in date."""
    parameters = _parameters(scope)
    if "signature" not in parameters or scope["method"] not in _OPERATIONS:
        return False
    user = parameters.get("username", "")
    if ":" in user:  # Or part of a signed path could pass for the verb and user.
        return False
    fields = [parameters.get("path", ""), _OPERATIONS[scope["method"]], user, token]
    if (expiry := parameters.get("signature_expiration")) is not None:
        if not (expiry.isascii() and expiry.isdigit() and len(expiry) < 20) or int(expiry) < time.time():
            return False
        fields.append(expiry)
    digest = hashlib.sha256(":".join(fields).encode()).digest()
    return hmac.compare_digest(
        b"v1_" + base64.b64encode(digest).rstrip(b"="), parameters["signature"].encode()
    )
