"""Sizes and ages as people type and read them."""

import re

from snapstore.errors import InvalidInput

_SIZE = r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:([kmgtp])(i?))?(b?)"
_AGE_PART = r"(\d{1,12}(?:\.\d{1,12})?)\s*([a-z]+)[\s,]*"
_AGE_UNITS = {
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3600: "h hr hrs hour hours",
    86400: "d day days",
    7 * 86400: "w week weeks",
    365 * 86400: "y year years",
}


def parse_size(text: str | int) -> int:
    """Read `4096`, `512M`, `1.5 GiB` (powers of 1,024) or `2 GB` (powers of 1,000) as bytes."""
    match = re.fullmatch(_SIZE, str(text).strip().lower(), re.ASCII)
    if not match:
        raise InvalidInput(f"{text!r} is not a size; write one like 4096, 512M or 1.5 GiB")
    number, prefix, binary, suffix = match.groups()
    whole, _, fraction = number.partition(".")
    base = 1000 if suffix and not binary else 1024
    scale: int = base ** ("kmgtp".index(prefix) + 1) if prefix else 1
    return int(int(whole + fraction) * scale // 10 ** len(fraction))


def parse_age(text: str | float) -> float:
    """Read `90s`, `2d` or `1h 30m` as seconds. A number, but not a string of digits, is seconds."""
    if not isinstance(text, str):
        if text >= 0:
            return float(text)
    elif re.search(r"\d\s*(M|(?i:mo|mos|mon|months?))(?![A-Za-z])", text):
        raise InvalidInput(
            f"{text!r} is ambiguous: write minutes as 'min', and months as days or weeks, such as 180d"
        )
    elif re.fullmatch(f"(?:{_AGE_PART}){{1,8}}", typed := text.strip().lower(), re.ASCII):
        seconds = {word: length for length, names in _AGE_UNITS.items() for word in names.split()}
        parts = re.findall(_AGE_PART, typed)
        if all(unit in seconds for _, unit in parts):
            return sum(float(number) * seconds[unit] for number, unit in parts)
    raise InvalidInput(f"{text!r} is not an age; write one like 90s, 15m, 12h or 2d")


def format_age(seconds: float) -> str:
    """In the largest unit that the age fills, spelled out."""
    length = max((length for length in _AGE_UNITS if length <= seconds), default=1)
    number = round(seconds / length, 2)
    return f"{number:g} {_AGE_UNITS[length].split()[-2 if number == 1 else -1]}"


def format_size(size: float) -> str:
    if abs(size) < 1024:
        return f"{size:.0f} B"
    for unit in ("KiB", "MiB", "GiB", "TiB", "PiB"):  # noqa: B007
        size /= 1024
        if abs(size) < 1024:
            break
    return f"{size:.1f} {unit}"
