"""Users' names, and the names of objects."""

import re

from snapstore.errors import InvalidInput
from snapstore.formats.fields import is_hex
from snapstore.limits import MAX_NAME_BYTES

CONFIG = "config"
STATE = "collector"
BRANCHES = "branches/"
BUNDLES = "bundles/"
CATALOGUES = "catalogues/"
CHANGES = "changes/"
"""Only under `LIVE`."""
DATA = "data/"
HINTS = "hints/"
LIVE = "live/"
MARKERS = "pending/"
PACKS = "packs/"
PINS = "pins/"
PROBE = "probe/"
RECORDS = "records/"
RESERVE = "reserve/"
SCRATCH = "tmp/"
SNAPSHOTS = "snapshots/"

ID_DIGITS = 32
MARKER_DIGITS = 18
TICKET_DIGITS = MARKER_DIGITS
JOINED_SEQUENCE = 0xFFFFFF
"""The sequence number of a pack that was written as one object: its table, and then its frames."""
JOINED_GENERATION = "0" * 10
"""How such a pack's generation starts, until its frames move to a data object. The rest is their offset."""

_PLAIN = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_."
_SPELLINGS = {byte: f"={byte:02x}" for byte in range(256) if byte not in _PLAIN} | {ord("/"): ","}
_FORBIDDEN = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_PART_CHARS = 200
_JOINT = "~/~"
_ID = "[0-9a-f]{32}"
_SHAPES = {
    BUNDLES: _ID + r"\." + _ID,
    CATALOGUES: _ID + r"(\.ledger)?",
    DATA: _ID + r"\.[0-9a-f]{16}",
    HINTS: _ID,
    MARKERS: "[0-9a-f]{18}",
    PACKS: _ID,
    PINS: _ID + r"\.(lease-)?[0-9a-f]{16,32}",
    PROBE: "[0-9a-f]{16}-[0-9]+",
    SCRATCH: "[0-9a-f]{24}",
    SNAPSHOTS: _ID,
}
"""What follows the folder in the names that we give. gc and verify leave any other name alone."""


def is_id(text: str) -> bool:
    return len(text) == ID_DIGITS and is_hex(text)


def pack_id(marker: str, epoch: int, sequence: int) -> str:
    """A pack's id says who wrote it, and which collection that writer had last seen."""
    return f"{marker}{epoch:08x}{sequence:06x}"


def marker_of(pack: str) -> str:
    return pack[:MARKER_DIGITS]


def birth_of(pack: str) -> int:
    return int(pack[MARKER_DIGITS : MARKER_DIGITS + 8], 16)


def is_joined(pack: str) -> bool:
    return pack.endswith(f"{JOINED_SEQUENCE:06x}")


def data_name(pack: str, generation: str) -> str:
    """Name the object that holds a pack's frames."""
    if is_joined(pack) and generation.startswith(JOINED_GENERATION):
        return PACKS + pack
    return f"{DATA}{pack}.{generation}"


def bundle_name(snapshot: str, bundle: str) -> str:
    """A bundle's name says for which snapshot it was first written."""
    return f"{BUNDLES}{snapshot}.{bundle}"


def id_in(name: str) -> str | None:
    """Return the id that an object's name starts with, or None for a file that is not ours."""
    found = name.partition("/")[2].partition(".")[0]
    return found if is_id(found) else None


def _fault(name: str) -> str | None:
    if not name:
        return "it is empty"
    if len(name) > MAX_NAME_BYTES or len(name.encode(errors="replace")) > MAX_NAME_BYTES:
        return f"it is longer than {MAX_NAME_BYTES} bytes"
    if _FORBIDDEN.search(name):
        return "it holds a control character, or is not UTF-8"
    if not {"", ".", ".."}.isdisjoint(name.split("/")):
        return "a part between slashes is empty, '.' or '..'"
    return "it holds '~'" if "~" in name else None


def _refuse(kind: str, name: str, fault: str | None) -> str:
    if fault:
        raise InvalidInput(f"{name[: MAX_NAME_BYTES + 1]!r} cannot name {kind}: {fault}")
    return name


def check_branch(name: str) -> str:
    reserved = "it would read as a snapshot id" if is_id(name) else None
    return _refuse(
        "a branch", name, _fault(name) or reserved or ("it means 'no parent'" if name == "none" else None)
    )


def check_record(name: str) -> str:
    return _refuse("a record", name, _fault(name))


def check_owner(name: str) -> str:
    return _refuse("an owner", name, None if 0 < len(name) <= MAX_NAME_BYTES else "it is empty or too long")


def check_image(name: str) -> str:
    return _refuse("an image", name, "it holds '/' or '='" if "/" in name or "=" in name else _fault(name))


def quote(name: str) -> str:
    """Spell a user's name in characters that every file system and S3 server keeps.

    No result is a folder of another, which some servers cannot store. A prefix stays a prefix.
    """
    text = name.encode(errors="replace").decode("latin-1").translate(_SPELLINGS)
    return _JOINT.join(text[at : at + _PART_CHARS] for at in range(0, len(text), _PART_CHARS))


def unquote(text: str) -> str | None:
    """The reverse of `quote`; None for text that it cannot have produced."""
    first, *escaped = text.replace(_JOINT, "").replace(",", "/").split("=")
    try:
        name = b"".join(
            [first.encode(), *(bytes.fromhex(part[:2]) + part[2:].encode() for part in escaped)]
        ).decode()
    except ValueError:
        return None
    return name if quote(name) == text and not _fault(name) else None


def entry_prefix(folder: str, prefix: str) -> str:
    """Each kind of record has a folder of its own, so that a directory lists one without reading the rest."""
    return LIVE + folder + (quote(prefix).replace(",", ",/", 1) if folder == RECORDS else quote(prefix))


def entry_name(folder: str, name: str, ticket: str) -> str:
    return f"{entry_prefix(folder, name)}~{ticket}"


def parse_entry(folder: str, entry: str) -> tuple[str, str] | None:
    """Return the name and the ticket; None for a file that is not an entry of the roster."""
    quoted, _, ticket = entry.removeprefix(LIVE + folder).rpartition("~")
    name = unquote(quoted.replace(",/", ",", 1))
    if (
        not name
        or len(ticket) != TICKET_DIGITS
        or not is_hex(ticket)
        or entry_name(folder, name, ticket) != entry
    ):
        return None
    return (name, ticket) if folder == RECORDS or is_id(name) == (folder == SNAPSHOTS) else None


def is_ours(name: str) -> bool:
    """Whether an object of a store could have this name."""
    folder, slash, rest = name.partition("/")
    if folder + slash in (BRANCHES, RECORDS):
        return unquote(rest) is not None
    if folder + slash == LIVE:
        return any(parse_entry(kind, name) for kind in (BRANCHES, CHANGES, RECORDS, SNAPSHOTS))
    shape = _SHAPES.get(folder + slash)
    return re.fullmatch(shape, rest) is not None if shape else name in (CONFIG, STATE)


def is_our_folder(folder: str) -> bool:
    """A long name lies in folders of its own, which end as `_JOINT` starts."""
    return folder.removeprefix(LIVE) in ("", BRANCHES, CHANGES, RECORDS, *_SHAPES) or folder.endswith(
        ("~/", ",/")
    )


def is_lease(name: str) -> bool:
    return name.startswith(PINS) and ".lease-" in name
