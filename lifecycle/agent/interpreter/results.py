"""Turning values and plots into results. matplotlib and pandas are used only if the code has loaded them."""

from __future__ import annotations

import base64
import contextlib
import importlib
import io
import json
import sys
import types
from collections.abc import Callable
from typing import Any

from ..frames import Message

MAX_DATA_CELLS = 100_000

_FORMATS = ("html", "markdown", "svg", "png", "jpeg", "pdf", "latex", "json", "javascript")
_BACKEND = "inline_results_backend"


def _is(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def describe(value: Any, *, main: bool) -> Message:
    # E2B gives a string's text without the quotes.
    text = repr(value)[1:-1] if type(value) is str else repr(value)
    result: Message = {"type": "result", "is_main_result": main, "text": text}
    for name in _FORMATS:
        with contextlib.suppress(Exception):
            if hasattr(type(value), f"_repr_{name}_"):
                content = getattr(value, f"_repr_{name}_")()
                content = content[0] if isinstance(content, tuple) else content
                result[name] = (
                    base64.b64encode(content).decode() if isinstance(content, bytes) else _plain(content)
                )
    if _is(value, "matplotlib.figure", "Figure"):
        result["png"] = base64.b64encode(_render(value)).decode()
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        if isinstance(value, (dict, list)):
            result["json"] = _plain(value)
        elif _is(value, "pandas", "DataFrame") and value.size <= MAX_DATA_CELLS:
            table = json.loads(value.to_json(orient="split", date_format="iso", double_precision=15))
            result["data"] = {
                str(column): [row[index] for row in table["data"]]
                for index, column in enumerate(table["columns"])
            }
    return result


def _plain(value: object) -> object:
    """Raises unless JSON can carry the value."""
    json.dumps(value, allow_nan=False)
    return value


def _render(figure: Any) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", bbox_inches="tight")
    return image.getvalue()


def show_figures(display: Callable[[object], None], but: object = None) -> None:
    if (pyplot := sys.modules.get("matplotlib.pyplot")) is not None:
        for number in pyplot.get_fignums():
            if (figure := pyplot.figure(number)) is not but:
                display(figure)
        pyplot.close("all")


def close_figures() -> None:
    with contextlib.suppress(Exception):
        sys.modules["matplotlib.pyplot"].close("all")


def capture_plots(display: Callable[[object], None]) -> None:
    """Make pyplot.show() give results. MPLBACKEND would reach child processes, which lack the backend."""

    class BeforePyplot:
        def find_spec(self, name: str, *_: object) -> None:
            if name == "matplotlib.pyplot":
                backend = sys.modules[_BACKEND] = types.ModuleType(_BACKEND)
                vars(backend).update(
                    FigureCanvas=importlib.import_module("matplotlib.backends.backend_agg").FigureCanvasAgg,
                    show=lambda *_, **__: show_figures(display),
                )
                sys.modules["matplotlib"].rcParams["backend"] = f"module://{_BACKEND}"

    finder: Any = BeforePyplot()
    sys.meta_path.insert(0, finder)


def preload() -> None:
    """Import and draw once: under emulation that takes many seconds, better spent in the template."""
    with contextlib.suppress(ImportError):
        importlib.import_module("pandas")
    with contextlib.suppress(ImportError):
        pyplot = importlib.import_module("matplotlib.pyplot")
        pyplot.plot([0, 1])
        _render(pyplot.gcf())
        pyplot.close("all")
