"""Samples, and how they are printed."""

import statistics
from collections import defaultdict

ROUNDS = 5
OURS = "gsyncinvoke"


class Results:
    def __init__(self):
        self.samples = defaultdict(lambda: defaultdict(list))

    def add(self, measure, who, value):
        self.samples[measure][who].append(value)

    def print_new(self, printed):
        """Each line's ratio is to the first line of its measure."""
        for measure in list(self.samples)[printed:]:
            print(f"\n{measure}")
            base = statistics.median(next(iter(self.samples[measure].values())))
            for who, values in self.samples[measure].items():
                median = statistics.median(values)
                spread = f"{figure(min(values))} to {figure(max(values))}"
                ratio = f"{median / base:.2f}x" if base else ""
                print(f"  {who:28}{figure(median):>10}  {spread:24}{ratio:>9}", flush=True)
        return len(self.samples)


def figure(value):
    return f"{float(f'{value:.3g}'):,g}" if value < 1000 else f"{float(f'{value:.3g}'):,.0f}"
