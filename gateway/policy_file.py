"""Reads the operator's policy from TOML."""

import codecs
import dataclasses
import hashlib
import os
import re
import ssl
import tomllib
import unicodedata
from pathlib import Path
from typing import Any

from gateway.errors import InvalidPolicy
from gateway.policy.decisions import ALL_PUBLIC, Limits, Policy
from gateway.policy.names import parse_authority, parse_pattern
from gateway.policy.rules import Rule, known_fields, parse_cidr, parse_entries, parse_rule, parse_rules

MAX_FILE_BYTES = 1 << 20
_KEYS = ("version", "allow_private", "allow_ranges", "default", "bounds", "secrets", "limits", "upstream")
_MAX_LIMIT = 1 << 20


def read_policy(path: Path) -> Policy:
    """Raises InvalidPolicy with the file, the place in it and the cause."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise InvalidPolicy("the file is larger than 1 MiB")
        policy = parse_policy(_decode(data), path.parent)
        return dataclasses.replace(policy, sha256=hashlib.sha256(data).hexdigest())
    except OSError as error:
        raise InvalidPolicy(f"{path}: {error.strerror}") from None
    except InvalidPolicy as error:
        raise InvalidPolicy(f"{path}: {error}") from None


def parse_policy(text: str, folder: Path = Path()) -> Policy:
    text = re.sub(r"\r\n?", "\n", text)
    # TOML tells [[Default]] from [[default]], which would split one ordered list into two.
    text = re.sub(r"(?m)^[ \t]*\[\[[ \t]*\w+[ \t]*\]\]", lambda header: header[0].lower(), text)
    try:
        document = tomllib.loads(text)
    except ValueError as error:
        raise InvalidPolicy(f"not valid TOML: {error}{_odd_character(str(error), text)}") from None
    except RecursionError:
        raise InvalidPolicy("values are nested too deeply") from None
    try:
        return _build(known_fields(document, _KEYS, "top level"), folder)
    except InvalidPolicy as error:
        raise InvalidPolicy(_with_line(str(error), text)) from None


def _decode(data: bytes) -> str:
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidPolicy(f"line {line} is not UTF-8; save the file as UTF-8") from None
    if "\0" in text:
        raise InvalidPolicy("the file holds NUL bytes, as UTF-16 and UTF-32 do; save it as UTF-8")
    return text


def _odd_character(message: str, text: str) -> str:
    """Curly quotes and no-break spaces come with pasted text, and look like the right ones."""
    place = re.search(r"line (\d+), column (\d+)", message)
    found = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1] if place else ""
    if found.isascii():
        return ""
    return f"; the character there is U+{ord(found):04X} {unicodedata.name(found, '')}, not plain ASCII"


def _build(fields: dict[str, Any], folder: Path) -> Policy:
    # An empty file would otherwise be a policy that allows everything.
    if "version" not in fields:
        raise InvalidPolicy("the file must start with `version = 1`")
    if fields["version"] not in (1, "1"):
        raise InvalidPolicy(f"version {fields['version']!r} is unknown; this release reads version 1")
    upstream = known_fields(fields.get("upstream", {}), ("resolvers", "ca_file"), "upstream")
    return Policy(
        default=parse_rules(fields["default"], "default") if "default" in fields else ALL_PUBLIC,
        bounds=parse_rules(fields["bounds"], "bounds") if "bounds" in fields else None,
        allow_private=parse_entries(fields.get("allow_private", []), parse_cidr, "allow_private"),
        secrets=_secrets(fields.get("secrets", {})),
        limits=_limits(fields.get("limits", {})),
        resolvers=parse_entries(upstream.get("resolvers", []), _resolver, "upstream, resolvers"),
        ca_file=_ca_file(folder / os.path.expanduser(str(upstream["ca_file"])))
        if "ca_file" in upstream
        else None,
        allow_ranges=frozenset(parse_entries(fields.get("allow_ranges", []), parse_pattern, "allow_ranges")),
    )


def _secrets(tables: object) -> dict[str, Rule]:
    if not isinstance(tables, dict):
        raise InvalidPolicy("secrets: expected tables such as [secrets.NAME]")
    rules = {}
    for name, table in tables.items():
        place = f"secrets.{name.lower()}"
        if name.lower() in rules:
            raise InvalidPolicy(f"{place} is given twice")
        fields = known_fields(table, ("hosts", "ports", "methods", "paths"), place)
        if "hosts" not in fields:
            raise InvalidPolicy(f"{place}: hosts is missing")
        rules[name.lower()] = parse_rule({**fields, "action": "allow"}, place)
    return rules


def _limits(table: object) -> Limits:
    fields = known_fields(table, [field.name for field in dataclasses.fields(Limits)], "limits")
    for key, value in fields.items():
        if type(value) is not int or not 0 < value <= _MAX_LIMIT:
            raise InvalidPolicy(f"limits, {key}: expected a whole number from 1 to {_MAX_LIMIT}")
    return Limits(**fields)


def _resolver(text: str) -> tuple[str, int]:
    address, port = parse_authority(text)
    if isinstance(address, str):
        raise ValueError(f"{text!r} is not an address")
    return str(address), port or 53


def _ca_file(path: Path) -> Path:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except ssl.SSLError:
        raise InvalidPolicy(f"upstream, ca_file: {path} holds no PEM certificate") from None
    except (OSError, ValueError) as error:
        raise InvalidPolicy(f"upstream, ca_file: cannot read {path}: {error}") from None
    return path.absolute()


def _with_line(message: str, text: str) -> str:
    """tomllib keeps no positions, so find the header of the table that the message names."""
    if rule := re.match(r"(default|bounds) rule (\d+)", message):
        header, skip = rf"\[\[ *{rule[1]} *\]\]", int(rule[2]) - 1
    else:
        key = re.escape(re.split(r"[,:]", message)[0])
        header, skip = rf"\[ *{key} *\]|{key} *=", 0
    lines = [n for n, line in enumerate(text.split("\n"), 1) if re.match(header, line.strip(), re.IGNORECASE)]
    return f"line {lines[skip]}: {message}" if skip < len(lines) else message
