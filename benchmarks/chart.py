"""The manual's chart."""

import statistics

from matplotlib.figure import Figure
from results import OURS, figure

PANELS = {
    "plus(1, 2), µs": "One call, µs\n(less is better)",
    "50 greenlets, calls/s": "50 greenlets, calls/s\n(more is better)",
    "16 MiB there and back, ms": "16 MiB there and back, ms\n(less is better)",
}
NAMES = {
    OURS: "gsyncinvoke",
    "dirty": "dirty arbiters",
    "process_pool": "ProcessPoolExecutor",
    "pebble": "Pebble",
    "gipc": "bare gipc pipe",
}


def draw(samples, path):
    chart = Figure(figsize=(10, 2.6), layout="constrained")
    for axes, (measure, title) in zip(
        chart.subplots(1, 3, sharey=True), PANELS.items(), strict=True
    ):
        names = list(NAMES)[::-1]
        medians = [statistics.median(samples[measure][name]) for name in names]
        colours = ["#1f6feb" if name == OURS else "#b0b8c1" for name in names]
        bars = axes.barh([NAMES[name] for name in names], medians, color=colours)
        axes.bar_label(bars, map(figure, medians), padding=3)
        axes.set(xticks=[], xlim=(0, max(medians) * 1.25))
        axes.set_title(title, fontsize=10, loc="left")
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    chart.savefig(path, dpi=110)
