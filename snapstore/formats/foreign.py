"""Telling a store's objects from the files that editors, desktops, rsync and NFS leave among them.

Branches and records are named by users, so almost any name could be one. A file there is foreign only if
its name is one that such programs use and its content is not a damaged object of ours. When in doubt it
counts as damage, which stops gc.
"""

import re
from collections.abc import Iterator

from snapstore.errors import Damaged
from snapstore.formats.envelope import HEADER_BYTES, Sealer

_LITTER = (
    r"\.DS_Store|\.localized|\.directory|\.(git|s3|bz)?(keep|ignore|Empty)|(?i:thumbs\.db|desktop\.ini)"
    r"|\._.*|\.nfs[0-9A-Fa-f]+|\.fuse_hidden[0-9a-f]+|\.smbdelete\w+|\.goutputstream-\w+|\.syncthing\..+"
    r"|\..+\.(sw[a-p]|swx|kate-swp|[A-Za-z0-9]{6})|.*_\$folder\$"
)
_COPY = r"(.+?)\.(bak|backup|orig|old|copy|save|swp|tmp|temp|part|partial|filepart|sync-conflict-[\w-]+)"
_RSYNC_COPY = r"\.(.+)\.[A-Za-z0-9]{6}"


def is_litter(file: str) -> bool:
    """Whether programs make files of this name unasked."""
    return re.fullmatch(_LITTER, file) is not None


def may_be_foreign(file: str) -> bool:
    """Whether a file among branches or records must be read to know what it is."""
    return "." in file and (is_litter(file) or re.fullmatch(_COPY, file) is not None)


def is_foreign(sealer: Sealer, name: str, stored: bytes) -> bool:
    """Judge a file for which `may_be_foreign` holds."""
    if _opens(sealer, name, stored):
        return False
    if any(_opens(sealer, original, stored) for original in _originals(name)):
        return True
    if sum(map(int.__eq__, stored, sealer.header)) > HEADER_BYTES - 3:
        return False
    # A crash or a bad disk leaves nothing, or zeros, so that is no sign that `vm.old` was never a branch.
    return any(stored) or is_litter(name.partition("/")[2])


def _originals(name: str) -> Iterator[str]:
    folder, _, file = name.partition("/")
    for pattern in (_COPY, _RSYNC_COPY):
        if found := re.fullmatch(pattern, file):
            yield f"{folder}/{found[1]}"


def _opens(sealer: Sealer, name: str, stored: bytes) -> bool:
    try:
        sealer.open(name, stored)
    except Damaged:
        return False
    return True
