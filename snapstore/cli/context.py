"""What a command is handed: its store, and the ways to speak to whoever runs it."""

from __future__ import annotations

import os
import sys
import time

from snapstore.cli.arguments import UsageError

TYPE_CHECKING = False
if TYPE_CHECKING:
    import argparse
    from collections.abc import Sequence
    from contextlib import AbstractContextManager
    from typing import Any

    from snapstore.results import Progress
    from snapstore.store import Store


class Context:
    def __init__(self, args: argparse.Namespace) -> None:
        self.json: bool = args.json
        self._args = args
        self._store: Store | None = None
        self._key: bytes | None = None

    def __enter__(self) -> Context:
        return self

    def __exit__(self, *_: object) -> None:
        if self._store is not None:
            self._store.close()

    @property
    def given_location(self) -> str | None:
        # An empty --store, as from an unset shell variable, must not fall back to another store.
        location = os.environ.get("SNAPSTORE_STORE") if self._args.store is None else self._args.store
        return os.path.expanduser(location) if location else None

    @property
    def location(self) -> str:
        if self.given_location is None:
            raise UsageError(
                "no store is given: pass --store DIR or s3://BUCKET/PREFIX, or set SNAPSTORE_STORE"
            )
        return self.given_location

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments of `Store`."""
        if self._key is None and self._args.key_file:
            from snapstore.settings import read_key_file

            self._key = read_key_file(self._args.key_file)  # Once only: it may be a pipe.
        given = {name: getattr(self._args, name) for name in ("cache", "cache_size", "spool", "spool_size")}
        return {**given, "key": self._key}

    @property
    def store(self) -> Store:
        if self._store is None:
            location = self.location
            from snapstore.store import Store

            self._store = Store(location, **self.options)
        return self._store

    def report(self, value: object, text: str, *, aside: bool = False) -> None:
        """Print the result: `value` for programs, or `text` for people. `aside` keeps it off stdout."""
        if self.json:
            import json

            text = json.dumps(plain(value))
        if text:
            print(*map(printable, text.split("\n")), sep="\n", file=sys.stderr if aside else None, flush=True)

    def note(self, text: str) -> None:
        print(*map(printable, text.split("\n")), sep="\n", file=sys.stderr, flush=True)

    def warn(self, problem: object) -> None:
        self.note(f"snapstore: warning: {printable(str(problem))}")

    def show_warnings(self) -> None:
        """Print what the engine logs, as `warn` does."""
        import logging

        class Warnings(logging.Handler):
            def emit(_, record: logging.LogRecord) -> None:
                self.warn(record.getMessage())

        logging.getLogger("snapstore.collect").handlers = [Warnings()]

    def progress(self, title: str) -> AbstractContextManager[Progress | None]:
        if sys.stderr is None or not sys.stderr.isatty():
            from contextlib import nullcontext

            return nullcontext()
        from snapstore.cli.progress import progress_bar

        return progress_bar(title)


def plain(value: Any) -> Any:
    """Turn named tuples into objects, at any depth: `json` would make lists of them."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value


def printable(text: str) -> str:
    """Labels and names come from whoever can write to the store, and must not drive the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def columns(rows: Sequence[Sequence[str]]) -> str:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('ch') else 's'}"


def short(snapshot_id: str) -> str:
    return snapshot_id[:12]


def when(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))
