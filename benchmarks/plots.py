"""Draw docs/plots from what the last run of `benchmarks.engine` kept."""

import json
from pathlib import Path

from matplotlib import rcParams
from matplotlib.figure import Figure

from benchmarks.report import FIGURES

PLOTS = Path(__file__).parents[1] / "docs/plots"
MIB = 1 << 20


def corpus() -> Figure:
    runs = dict(json.loads(path.read_text()) for path in FIGURES.glob("corpus-*.json"))
    figure = Figure((10, 2.6), layout="constrained")
    panels = {
        "save_s": ("Saving the six steps, s", 1),
        "restore_s": ("Restoring the last, s", 1),
        "later_bytes": ("Added after the first step, MiB", MIB),
    }
    tools = sorted(runs, key=lambda tool: -runs[tool]["save_s"])
    colours = ["tab:orange" if tool == "snapstore" else "tab:gray" for tool in tools]
    for axes, (field, (title, unit)) in zip(figure.subplots(1, 3, sharey=True), panels.items(), strict=True):
        bars = axes.barh(tools, [runs[tool][field] / unit for tool in tools], color=colours)
        axes.bar_label(bars, fmt="%.3g", padding=3)
        axes.set(title=title, xticks=[], xmargin=0.2)
    return figure


def growth() -> Figure:
    found = json.loads((FIGURES / "growth.json").read_text())
    figure = Figure((10, 5), layout="constrained")
    columns = figure.subplots(2, len(found), sharex=True, sharey="row").T
    for (times, memory), (axis, commands) in zip(columns, found.items(), strict=True):
        for command, costs in commands.items():
            times.semilogy(["usual", "ten times"], [taken_s for taken_s, _ in costs], "o-", label=command)
            memory.plot(["usual", "ten times"], [peak_bytes / MIB for _, peak_bytes in costs], "o-")
        times.set(title=axis, xmargin=0.2)
        times.legend(frameon=False)
    columns[0][0].set_ylabel("seconds")
    columns[0][1].set(ylabel="peak private memory, MiB", ylim=0)
    return figure


if __name__ == "__main__":
    # Text stays text, and the same figures give the same file.
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "snapstore", "axes.titlesize": "medium"})
    PLOTS.mkdir(exist_ok=True)
    for draw in (corpus, growth):
        draw().savefig(PLOTS / f"{draw.__name__}.svg", metadata={"Date": None})
