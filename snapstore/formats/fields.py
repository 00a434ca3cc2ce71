"""JSON bodies, and the checks that turn their untrusted values into typed ones."""

import json
from typing import Any, TypeVar

_T = TypeVar("_T")
_HEX = frozenset("0123456789abcdef")

MALFORMED = (ValueError, KeyError, TypeError, IndexError, RecursionError, OverflowError)
"""What a decoder raises for bytes that are not its format."""


def dump(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()


def load(body: bytes) -> dict[str, Any]:
    return typed(json.loads(body), dict)


def typed(value: object, kind: type[_T]) -> _T:
    if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
        raise ValueError(f"a {type(value).__name__} stands where a {kind.__name__} belongs")
    return value


def count(value: object, most: int = 1 << 62) -> int:
    if not 0 <= (number := typed(value, int)) <= most:
        raise ValueError(f"{number} is out of range")
    return number


def is_hex(text: str) -> bool:
    return _HEX.issuperset(text)


def hex_id(value: object, digits: int = 32) -> str:
    if len(text := typed(value, str)) != digits or not is_hex(text):
        raise ValueError("an id is malformed")
    return text


def optional_id(value: object) -> str | None:
    return None if value is None else hex_id(value)


def milliseconds(seconds: float) -> int:
    return round(seconds * 1000)


def seconds(value: object) -> float:
    return count(value, 1 << 47) / 1000
