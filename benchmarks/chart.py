"""The README's chart, of the section `real_work`."""

import statistics

from matplotlib.figure import Figure
from results import OURS, figure

MEASURES = ("A 5 ms query, requests/s", "An indexed look-up, requests/s")
NAMES = {
    OURS: "gsyncinvoke",
    "psycogreen": "psycogreen",
    "threads": "gevent's thread pool",
    "gthread": "gthread worker",
    "dirty": "dirty arbiters",
    "blocking": "a blocking call",
}


def draw(samples, path):
    chart = Figure(figsize=(9, 2.9), layout="constrained")
    chart.suptitle("Flask and psycopg2 on PostgreSQL, with one web worker (more is better)")
    for axes, measure in zip(chart.subplots(1, 2, sharey=True), MEASURES, strict=True):
        names = list(NAMES)[::-1]
        medians = [statistics.median(samples[measure][name]) for name in names]
        colours = ["#1f6feb" if name == OURS else "#b0b8c1" for name in names]
        bars = axes.barh([NAMES[name] for name in names], medians, color=colours)
        axes.bar_label(bars, map(figure, medians), padding=3)
        axes.set(xticks=[], xlim=(0, max(medians) * 1.25))
        axes.set_title(measure, fontsize=10, loc="left")
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    chart.savefig(path, dpi=110)
