"""A task's progress: a bar on a terminal, and plain lines anywhere else."""

import contextlib
from collections.abc import Callable, Iterator
from time import monotonic

from rich.progress import BarColumn, Progress, TextColumn

from ..._core.text import printable
from ..._core.throughput import Throughput
from ..output import duration, make_console

# Status, total, succeeded, failed, and what the task waits for.
Show = Callable[[str, int, int, int, str | None], None]

_LINE_INTERVAL = 1.0


class _ProgressText:
    """Describes progress, with the rate of the last few seconds and the time left."""

    def __init__(self) -> None:
        self._throughput = Throughput()

    def describe(
        self, status: str, total: int, success: int, fail: int, waits_for: str | None
    ) -> str:
        ended = success + fail
        text = f"{status}  {ended}/{total}  {success} succeeded  {fail} failed"
        if waits_for:
            return f"{text}  waiting for {printable(waits_for)}"
        if not total:
            return f"{status}  listing its items" if status == "running" else text
        if (rate := self._throughput.measure(ended)) is None:
            return text
        text += f"  {rate:,.{0 if rate >= 10 else 2}f}/s"
        if status != "running" or ended == total:
            return text
        return f"{text}  {duration(max(1.0, (total - ended) / rate))} left"


@contextlib.contextmanager
def show_progress(title: str) -> Iterator[Show]:
    console, progress_text = make_console(), _ProgressText()
    if not console.is_terminal:
        last: tuple[float, object, int] = (0.0, None, 0)

        def line(status: str, total: int, success: int, fail: int, waits_for: str | None) -> None:
            nonlocal last
            text = progress_text.describe(status, total, success, fail, waits_for)
            has_moved = success + fail != last[2] and monotonic() - last[0] >= _LINE_INTERVAL
            if (status, waits_for) != last[1] or has_moved:
                last = (monotonic(), (status, waits_for), success + fail)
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

        def draw(status: str, total: int, success: int, fail: int, waits_for: str | None) -> None:
            text = progress_text.describe(status, total, success, fail, waits_for)
            progress.update(
                bar, total=total or None, completed=success + fail, text=text, refresh=True
            )

        yield draw
