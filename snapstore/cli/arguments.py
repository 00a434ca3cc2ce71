"""Arguments as people type them. Each function here is an argparse `type`, but for `unique`."""

from __future__ import annotations

import os
from argparse import ArgumentTypeError

from snapstore.errors import InvalidInput

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable


class UsageError(Exception):
    """The arguments do not go together. The command exits with status 2."""


def path(text: str) -> str:
    """Shells leave the `~` of `--cache=~/x`, and of anything quoted, as it is."""
    if not text:
        raise ArgumentTypeError("the path is empty")
    return os.path.expanduser(text)


def input_path(text: str) -> str:
    """`-` is standard input, unless a file has that name."""
    return "/dev/stdin" if text == "-" and not os.path.lexists(text) else path(text)


def named_path(text: str) -> tuple[str, str]:
    name, _, file = text.partition("=")
    if not name or not file:
        raise ArgumentTypeError(f"{text!r} is not NAME=FILE, such as mem=vm.mem")
    return name, path(file)


def label(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return key, value


def size(text: str) -> int:
    from snapstore.units import parse_size

    try:
        return parse_size(text)
    except InvalidInput as error:
        raise ArgumentTypeError(str(error)) from None


def age(text: str) -> float:
    from snapstore.units import parse_age

    try:
        return parse_age(text)
    except InvalidInput as error:
        raise ArgumentTypeError(str(error)) from None


def count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) <= 18 and int(text) >= 1):
        raise ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def unique(pairs: Iterable[tuple[str, str]], kind: str) -> dict[str, str]:
    named: dict[str, str] = {}
    for name, value in pairs:
        if name in named:
            raise UsageError(f"the {kind} {name!r} is given twice")
        named[name] = value
    return named
