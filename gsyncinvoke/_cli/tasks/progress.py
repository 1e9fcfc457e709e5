"""A task's progress: a bar on a terminal, and plain lines anywhere else."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from time import monotonic

from rich.progress import BarColumn, Progress, TextColumn

from ..output import duration, make_console

# Status, total, succeeded, failed.
Show = Callable[[str, int, int, int], None]

_RATE_WINDOW = 10.0
_LINE_INTERVAL = 1.0


class _ProgressText:
    """Describes progress, with the rate of the last few seconds and the time left."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, int]] = deque()

    def describe(self, status: str, total: int, success: int, fail: int) -> str:
        now, ended, samples = monotonic(), success + fail, self._samples
        text = f"{status}  {ended}/{total}  {success} succeeded  {fail} failed"
        if status == "pending":
            return f"{text}  waiting for a dispatcher"
        if not total:
            return f"{status}  listing its items" if status == "running" else text
        samples.append((now, ended))
        # For slow items the window grows, so that it always holds some progress.
        while len(samples) > 2 and now - samples[1][0] > _RATE_WINDOW and samples[1][1] < ended:
            samples.popleft()
        if ended <= samples[0][1]:
            return text
        rate = (ended - samples[0][1]) / (now - samples[0][0])
        text += f"  {rate:,.{0 if rate >= 10 else 2}f}/s"
        if status != "running" or ended == total:
            return text
        return f"{text}  {duration(max(1.0, (total - ended) / rate))} left"


@contextlib.contextmanager
def show_progress(title: str) -> Iterator[Show]:
    console, progress_text = make_console(), _ProgressText()
    if not console.is_terminal:
        last: tuple[float, str, int] = (0.0, "", 0)

        def line(status: str, total: int, success: int, fail: int) -> None:
            nonlocal last
            text = progress_text.describe(status, total, success, fail)
            has_moved = success + fail != last[2] and monotonic() - last[0] >= _LINE_INTERVAL
            if status != last[1] or has_moved:
                last = (monotonic(), status, success + fail)
                console.print(f"{title}  {text}")

        yield line
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(None),
        TextColumn("{task.fields[text]}", markup=False),
    )
    with Progress(*columns, console=console, auto_refresh=False) as progress:
        bar = progress.add_task(title, total=None, text="")

        def draw(status: str, total: int, success: int, fail: int) -> None:
            text = progress_text.describe(status, total, success, fail)
            progress.update(
                bar, total=total or None, completed=success + fail, text=text, refresh=True
            )

        yield draw
