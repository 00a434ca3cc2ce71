"""Making the guest trust the gateway's certificate authority."""

from __future__ import annotations

import os

from .network import read_file, replace_file

_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
_RED_HAT_BUNDLE = "/etc/pki/tls/certs/ca-bundle.crt"
# Kept here so that it survives update-ca-certificates, which is too slow to run at each start.
_SOURCE = "/usr/local/share/ca-certificates/snapbox.crt"

# Many tools carry a bundle of their own unless told otherwise.
ENVIRONMENT = dict.fromkeys(
    (
        "AWS_CA_BUNDLE",
        "CURL_CA_BUNDLE",
        "GIT_SSL_CAINFO",
        "NODE_EXTRA_CA_CERTS",
        "PIP_CERT",
        "REQUESTS_CA_BUNDLE",
        "SSL_CERT_FILE",
    ),
    _BUNDLE,
)

_installed: dict[str, tuple[int, int, int] | None] = {}


def _bundle_identity() -> tuple[int, int, int] | None:
    try:
        status = os.stat(_BUNDLE)
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def install(pem: str) -> None:
    """Add the certificate to the system's bundles, in place of the one added before."""
    if _installed.get(pem, ()) == _bundle_identity():
        return
    new, old = pem.strip().encode() + b"\n", read_file(_SOURCE)
    for path in (_BUNDLE, _RED_HAT_BUNDLE) if os.path.exists(_RED_HAT_BUNDLE) else (_BUNDLE,):
        path = os.path.realpath(path)
        bundle = read_file(path)
        if old and old != new and old in bundle:
            bundle = bundle.replace(old, b"")
            replace_file(path, bundle)
        if new not in bundle:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "ab") as file:  # Appending dirties one page of the disk, not fifty.
                file.write(new if bundle.endswith(b"\n") else b"\n" + new)
    replace_file(_SOURCE, new)
    _installed.clear()
    _installed[pem] = _bundle_identity()
