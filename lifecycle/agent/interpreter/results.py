"""Turning IPython's display data into E2B's results. pandas and Matplotlib are never imported here."""

from __future__ import annotations

import contextlib
import json
import sys
from typing import Any

from IPython.core.formatters import DisplayFormatter
from jupyter_client.jsonutil import json_default

from ..frames import Message
from . import charts

MAX_DATA_CELLS = 100_000

_FIELDS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    "e2b/data": "data",
    "e2b/chart": "chart",
}


def is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


class Formatter(DisplayFormatter):  # type: ignore[misc]
    """Adds the forms of a value that E2B gives and Jupyter does not."""

    def format(self, obj: Any, include: Any = None, exclude: Any = None) -> tuple[Message, Message]:
        data, metadata = super().format(obj, include, exclude)
        if not data:  # The value has displayed itself.
            return data, metadata
        if type(obj) is str:
            data["text/plain"] = repr(obj)[1:-1]
        elif is_a(obj, "matplotlib.figure", "Figure"):
            data["e2b/chart"] = charts.describe(obj)
        with contextlib.suppress(TypeError, ValueError, RecursionError):  # JSON cannot carry it.
            if isinstance(obj, (dict, list)):
                data["application/json"] = json.loads(json.dumps(obj, allow_nan=False))
            elif is_a(obj, "pandas", "DataFrame") and obj.size <= MAX_DATA_CELLS:
                data["e2b/data"] = _columns(obj)
        return data, metadata


def _columns(frame: Any) -> Message:
    table = json.loads(frame.to_json(orient="split", date_format="iso", double_precision=15))
    return {str(name): [row[index] for row in table["data"]] for index, name in enumerate(table["columns"])}


def event(data: Message, *, main: bool) -> Message:
    result: Message = {"type": "result", "is_main_result": main}
    for kind, content in data.items():
        content = _plain(content)
        if kind in _FIELDS:
            result[_FIELDS[kind]] = content
        else:
            result.setdefault("extra", {})[kind] = content
    return result


def _plain(content: object) -> object:
    """What ipykernel's own transport would make of bytes, dates and NumPy's numbers."""
    return content if isinstance(content, str) else json.loads(json.dumps(content, default=json_default))
