"""AWS Signature Version 4, for requests to S3. Importing botocore's signer takes longer than a resume."""

import functools
import hashlib
import hmac
import time
from typing import NamedTuple

_PAYLOAD = "UNSIGNED-PAYLOAD"
"""Every upload carries a signed Content-MD5, so a second digest of it buys nothing."""


class Keys(NamedTuple):
    access_key: str
    secret_key: str
    token: str | None = None

    def __repr__(self) -> str:
        return f"Keys({self.access_key!r})"


def sign(
    method: str, target: str, headers: dict[str, str], keys: Keys, region: str, service: str, now: float
) -> dict[str, str]:
    """Return the headers with a signature of them all.

    Their names are in lower case, and include `host`. `target` is quoted, with its query sorted by name.
    """
    stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(now))
    signed = {**headers, "x-amz-content-sha256": _PAYLOAD, "x-amz-date": stamp}
    if keys.token:
        signed["x-amz-security-token"] = keys.token
    names = sorted(signed)
    listed = ";".join(names)
    path, _, query = target.partition("?")
    lines = "".join([f"{name}:{' '.join(signed[name].split())}\n" for name in names])
    request = f"{method}\n{path}\n{query}\n{lines}\n{listed}\n{_PAYLOAD}"
    scope = f"{stamp[:8]}/{region}/{service}/aws4_request"
    digest = hashlib.sha256(request.encode()).hexdigest()
    signer = _signer(keys.secret_key, scope).copy()
    signer.update(f"AWS4-HMAC-SHA256\n{stamp}\n{scope}\n{digest}".encode())
    signed["authorization"] = (
        f"AWS4-HMAC-SHA256 Credential={keys.access_key}/{scope}, SignedHeaders={listed}, "
        f"Signature={signer.hexdigest()}"
    )
    return signed


@functools.lru_cache(maxsize=8)
def _signer(secret_key: str, scope: str) -> hmac.HMAC:
    key = f"AWS4{secret_key}".encode(errors="surrogateescape")
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    return hmac.new(key, digestmod="sha256")
