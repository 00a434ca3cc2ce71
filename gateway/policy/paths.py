"""Request paths, as path rules see them."""

import re
import unicodedata
from fnmatch import fnmatchcase
from urllib.parse import unquote

# Servers disagree on each of these, so no rule can tell which resource such a path means.
_ENCODED_SEPARATOR = re.compile(r"#|%2f|%(?![0-9a-f]{2})", re.IGNORECASE)
_AMBIGUOUS = re.compile(r"[\x00-\x1f\x7f\\;]|//|/[. ]+(/|$)|%[0-9a-fA-F]{2}")


def plain_path(path: str) -> str | None:
    """The path decoded, or None if servers could read it in more than one way."""
    if not path.startswith("/") or _ENCODED_SEPARATOR.search(path):
        return None
    try:
        decoded = unquote(path, errors="strict")
    except UnicodeDecodeError:
        return None
    return None if _AMBIGUOUS.search(unicodedata.normalize("NFKC", decoded)) else decoded


def parse_path_pattern(text: str) -> str:
    pattern = plain_path(text)
    if pattern is None or "?" in text or "#" in text:
        raise ValueError(f"{text!r} is not a plain path such as /simple/*; it may hold no query, .. or //")
    return pattern


def path_matches(pattern: str, path: str, *, loosely: bool) -> bool:
    """`*` is any text. Rules that restrict match loosely: without regard to case or a final slash."""
    pattern = re.sub(r"[\[?]", r"[\g<0>]", pattern)
    if not loosely:
        return fnmatchcase(path, pattern)
    pattern, path = pattern.casefold(), path.casefold().removesuffix("/")
    return fnmatchcase(path, pattern) or fnmatchcase(path + "/", pattern)
