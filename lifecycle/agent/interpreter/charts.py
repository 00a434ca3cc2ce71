"""Reading the data back out of a Matplotlib figure, in the shape of E2B's `Result.chart`."""

from __future__ import annotations

import importlib
import math
import re
from collections.abc import Callable
from typing import Any

from ..frames import Message

MAX_ELEMENTS = 100_000
"""Points or bars in one chart. One with more is of unknown type, and comes with no data."""

_UNIT = re.compile(r"\s(?:\((.+)\)|\[(.+)\])$")


def describe(figure: Any) -> Message:
    charts = [_chart(axes) for axes in figure.axes if axes.get_label() != "<colorbar>"]
    title = figure._suptitle.get_text() if figure._suptitle else None
    if len(charts) == 1:
        return {**charts[0], "title": charts[0]["title"] or title}
    return {"type": "superchart" if charts else "unknown", "title": title, "elements": charts}


def _chart(axes: Any) -> Message:
    title = axes.get_title() or axes.get_title("left") or axes.get_title("right") or None
    chart: Message = {"type": "unknown", "title": title, "elements": []}
    if axes.name != "rectilinear":
        return chart
    try:
        found = _pie(axes) or _bars(axes) or _boxes(axes) or _points(axes)
    except Exception:  # Any library may have drawn on these axes, and the picture is still a result.
        return chart
    for name, label in (("x", axes.get_xlabel()), ("y", axes.get_ylabel())):
        unit = _UNIT.search(label)
        chart.update({f"{name}_label": label or None, f"{name}_unit": unit and (unit[1] or unit[2])})
    return {**chart, **(found or {})}


def _of_class(artists: Any, name: str) -> list[Any]:
    return [artist for artist in artists if any(kind.__name__ == name for kind in type(artist).__mro__)]


def _number(value: Any) -> float | None:
    return float(value) if math.isfinite(value) else None


def _label(artist: Any, fallback: str) -> str:
    """Matplotlib starts the label of an unnamed artist with an underscore."""
    label = str(artist.get_label() or "_")
    return fallback if label.startswith("_") else label


def _namer(axis: Any) -> Callable[[float], str]:
    """Names a bar or box by its position: after the nearest category, or else by the axis's value."""
    scale, value_at = _scale(axis)
    formatter = type(axis.get_major_formatter()).__name__
    ticks = dict(zip(axis.get_ticklocs(), (label.get_text() for label in axis.get_ticklabels())))  # noqa: B905
    if ticks and (scale == "categorical" or formatter in ("FixedFormatter", "FuncFormatter")):
        return lambda position: ticks[min(ticks, key=lambda tick: abs(tick - position))]
    return lambda position: f"{position:g}" if scale != "datetime" else str(value_at(position))


def _scale(axis: Any) -> tuple[str, Callable[[float], object]]:
    """The kind of an axis, and what a position on it stands for."""
    converter = axis.get_converter() if hasattr(axis, "get_converter") else axis.converter
    kind = type(converter).__name__
    if kind == "StrCategoryConverter":
        return "categorical", importlib.import_module("matplotlib.category").StrCategoryFormatter(
            axis.units._mapping
        )
    if kind == "PeriodConverter" and (
        freq := getattr(axis, "freq", None) or getattr(axis.axes, "freq", None)
    ):
        period = importlib.import_module("pandas").Period
        return "datetime", lambda at: period(ordinal=int(at), freq=freq).to_timestamp().isoformat()
    if "Date" in kind or kind == "PeriodConverter":
        dates = importlib.import_module("matplotlib.dates")
        return "datetime", lambda at: dates.num2date(at).isoformat()
    return axis.get_scale(), float


def _pie(axes: Any) -> Message | None:
    elements = [
        {
            "label": _label(wedge, ""),
            "angle": float(abs(wedge.theta2 - wedge.theta1)),
            "radius": float(wedge.r),
        }
        for wedge in _of_class(axes.patches, "Wedge")
    ]
    return {"type": "pie", "elements": elements} if elements else None


def _bars(axes: Any) -> Message | None:
    groups = _of_class(axes.containers, "BarContainer")
    if not 0 < sum(map(len, groups)) <= MAX_ELEMENTS:
        return None
    elements = []
    for index, group in enumerate(groups):
        upright = group.orientation != "horizontal"
        name_at = _namer(axes.xaxis if upright else axes.yaxis)
        for bar in group:
            middle = bar.get_x() + bar.get_width() / 2 if upright else bar.get_y() + bar.get_height() / 2
            value = _number(bar.get_height() if upright else bar.get_width())
            elements.append(
                {"label": name_at(middle), "group": _label(group, f"Group {index}"), "value": value}
            )
    return {"type": "bar", "elements": elements}


def _boxes(axes: Any) -> Message | None:
    """A box plot leaves only lines: for each box an outline, two whiskers, a median and the outliers."""
    if not any(len(line.get_xydata()) == 2 for line in axes.lines):
        return None
    outlines = [line.get_xydata() for line in axes.lines]
    outlines += [patch.get_path().vertices[:-1] for patch in _of_class(axes.patches, "PathPatch")]
    outlines = [points for points in outlines if len(points) in (5, 11) and all(points[0] == points[-1])]
    for axis, order in ((axes.xaxis, [0, 1]), (axes.yaxis, [1, 0])):
        boxes = [_box(outline[:, order], axes.lines, order, axis) for outline in outlines]
        if boxes and all(boxes):
            return {"type": "box_and_whisker", "elements": boxes}
    return None


def _box(outline: Any, lines: Any, order: list[int], axis: Any) -> Message | None:
    """Each point is a position across the box and then a value, once `order` has been applied."""
    middle = (outline[:, 0].min() + outline[:, 0].max()) / 2
    whiskers: list[float] = []
    crossings, outliers = [], []
    for line in lines:
        points = line.get_xydata()[:, order]
        if not len(points) or not math.isclose(points[:, 0].mean(), middle, abs_tol=1e-9):
            continue
        if line.get_linestyle() == "None":
            outliers = points[:, 1].tolist()  # They are drawn last, after any marker for the mean.
        elif len(points) == 2 and points[0, 0] == points[1, 0]:
            whiskers += points[:, 1].tolist()
        elif len(points) == 2 and points[0, 1] == points[1, 1]:
            crossings.append(float(points[0, 1]))
    if len(whiskers) != 4 or not crossings:
        return None
    least, low, high, most = sorted(whiskers)
    return {
        "label": _namer(axis)(middle),
        "min": least,
        "first_quartile": low,
        "median": crossings[2 if len(crossings) > 2 else 0],  # The whiskers' two caps are drawn first.
        "third_quartile": high,
        "max": most,
        "outliers": [value for value in outliers if not least <= value <= most],
    }


def _points(axes: Any) -> Message | None:
    # Rules such as `axhline` are not placed in the data's coordinates.
    lines = [line for line in axes.lines if line.get_transform() is axes.transData and len(line.get_xydata())]
    series = [(line, line.get_xydata()) for line in lines]
    series += [(dots, dots.get_offsets()) for dots in _of_class(axes.collections, "PathCollection")]
    if not 0 < sum(len(points) for _, points in series) <= MAX_ELEMENTS:
        return None
    joined = len(series) == len(lines) and any(line.get_linestyle() != "None" for line in lines)
    chart: Message = {"type": "line" if joined else "scatter", "elements": []}
    readers = []
    for name, axis in (("x", axes.xaxis), ("y", axes.yaxis)):
        scale, value_at = _scale(axis)
        readers.append(value_at)
        chart[f"{name}_scale"] = scale
        chart[f"{name}_ticks"] = [value_at(tick) for tick in axis.get_ticklocs()]
        chart[f"{name}_tick_labels"] = [label.get_text() for label in axis.get_ticklabels()]
    x_at, y_at = readers
    for index, (artist, points) in enumerate(series):
        drawn = [(x, y) for x, y in points.tolist() if None not in (x, y) and math.isfinite(x + y)]
        label = _label(artist, f"{'Line' if joined else 'Group'} {index}")
        chart["elements"].append({"label": label, "points": [[x_at(x), y_at(y)] for x, y in drawn]})
    return chart
