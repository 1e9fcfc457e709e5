"""`tasks run`, `tasks work` and `tasks watch`, which run until they are done or stopped."""

import contextlib
import logging
import math
import os
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import click
from rich.progress import BarColumn, Progress, TextColumn

from ..._core import discovery
from ..._core.context import RUNTIME_VARIABLE
from ..._core.errors import ConfigError, Error
from ..._core.text import printable, printable_lines
from ..._core.throughput import Throughput
from ..._launcher.serving import serve
from ..._os.log import LogFile, LogTarget, log
from ..output import duration, make_console
from .queues import Application

if TYPE_CHECKING:
    from ...tasks import TaskInfo
    from ...tasks._db.reports import TaskReport

# Status, total, succeeded, failed, and what the task waits for.
Show = Callable[[str, int, int, int, str | None], None]

_WATCH_INTERVAL = 0.2
_LINE_INTERVAL = 1.0
_DRAINING = "Letting the running items finish. Ctrl-C stops them."

task_id = click.argument("task_id", metavar="ID", type=int)
_temp_dir = click.option("--temp-dir", metavar="DIR", help="Where to keep the tables and sockets.")


@click.command()
@task_id
@click.pass_obj
def watch(app: Application, task_id: int) -> None:
    """Show a task's progress until it has finished.

    Exits with 1 if it has failed or was cancelled.
    """
    with show_progress(_title(app.queue.get(task_id))) as show:
        while (info := _show(show, app.admin.report(task_id))).ended_at is None:
            time.sleep(_WATCH_INTERVAL)
    _fail_unless_done(info)


@click.command()
@task_id
@_temp_dir
@click.pass_obj
def run(app: Application, task_id: int, temp_dir: str | None) -> None:
    """Run one task here, in the foreground.

    Declines a task that has finished, is paused or is running elsewhere. Ctrl-C hands the task back
    after its running items.
    """
    queue = app.queue
    from ...tasks._run.foreground import ForegroundRun

    spec = replace(app.spec, run_tasks=False, log=LogTarget(level=logging.WARNING))
    LogFile(spec.log).install()
    title = _title(queue.get(task_id))
    suspended: list[bool] = []

    def on_tick() -> None:
        if suspended:
            # Ctrl-Z, held back until now so that the database is not left locked.
            suspended.clear()
            os.kill(os.getpid(), signal.SIGSTOP)
        try:
            if progress := runner.progress:
                show("running", progress.total, progress.success, progress.fail, None)
        except (OSError, SystemExit):
            # The terminal or the pipe has closed. The running items may still finish.
            runner.drain()

    runner = ForegroundRun(app.admin.config, task_id, spec, temp_dir, on_tick)
    with contextlib.ExitStack() as stack:
        if any(isinstance(each, discovery.PoolDefinition) for each in app.definitions):
            generation = stack.enter_context(serve(spec, temp_dir)).current
            assert generation is not None
            os.environ[RUNTIME_VARIABLE] = generation.runtime.path
        # nohup asks for HUP to be ignored.
        hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
        _on_stop(runner.drain, runner.stop_now, *hangup)
        signal.signal(signal.SIGTSTP, lambda *_: suspended.append(True))
        show = stack.enter_context(show_progress(title))
        runner.run()
        info = _show(show, app.admin.report(task_id))
    _fail_unless_done(info)


@click.command()
@click.option(
    "--queue",
    "queues",
    multiple=True,
    metavar="NAME",
    help="Serve only this named queue. Tasks are in `default`. May be repeated.",
)
@_temp_dir
@click.pass_obj
def work(app: Application, queues: tuple[str, ...], temp_dir: str | None) -> None:
    """Run a dispatcher, without a web server.

    HUP loads the code again. TERM or Ctrl-C lets the running items finish, and hands their tasks
    back.
    """
    # Lists, not events: a signal handler must take no lock.
    reloading: list[bool] = []
    stopping: list[bool] = []
    signal.signal(signal.SIGHUP, lambda *_: reloading.append(True))
    known = {"default": 0}
    app.check_settings()
    for queue in app.queues:
        known |= queue._access.config().job_workers
    if unknown := [name for name in queues if name not in known]:
        raise ConfigError(f"There is no queue named {unknown[0]!r}, only {', '.join(known)}.")
    spec = replace(app.spec, queues=list(queues) or None)
    LogFile(app.spec.log).install()

    def during_reload() -> None:
        if stopping:
            raise ConfigError("The command is stopping.")
        generations.ensure_supervisor()

    with serve(spec, temp_dir, longest_stop=math.inf) as generations:
        _on_stop(lambda: stopping.append(True), generations.stop_now)
        while not stopping:
            if reloading:
                reloading.clear()
                log.info("Reloading")
                try:
                    spec = replace(spec, started=time.monotonic())
                    generations.start_next(spec, temp_dir, meanwhile=during_reload)
                except (Error, OSError) as error:
                    log.error("The reload failed, so the old code stays. %s", error)
            time.sleep(_WATCH_INTERVAL)
            generations.ensure_supervisor()


def _on_stop(drain: Callable[[], None], stop_now: Callable[[], None], *also: int) -> None:
    """The first signal lets the running items finish. A Ctrl-C after that stops them."""

    def first(number: int, _: object) -> None:
        signal.signal(signal.SIGINT, lambda *_: stop_now())
        if number == signal.SIGINT:
            os.write(2, f"\n{_DRAINING}\n".encode())
        drain()

    for number in (signal.SIGINT, signal.SIGTERM, *also):
        signal.signal(number, first)


def _title(info: "TaskInfo") -> str:
    return f"{printable(info.name)} {info.id}"


def _show(show: Show, report: "TaskReport") -> "TaskInfo":
    info = report.task
    show(info.status.value, info.total, info.success, info.fail, report.waits_for)
    return info


def _fail_unless_done(info: "TaskInfo") -> None:
    if info.status != "done":
        memo = info.memo and f": {printable_lines(info.memo)}"
        raise click.ClickException(
            f"Task {info.id} is not done, but {info.status.value}{memo or '.'}"
        )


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
    """A bar on a terminal, and plain lines anywhere else."""
    console, progress_text = make_console(), _ProgressText()
    if not console.is_terminal:
        last: tuple[float, object, int] = (0.0, None, 0)

        def line(status: str, total: int, success: int, fail: int, waits_for: str | None) -> None:
            nonlocal last
            text = progress_text.describe(status, total, success, fail, waits_for)
            has_moved = success + fail != last[2] and time.monotonic() - last[0] >= _LINE_INTERVAL
            if (status, waits_for) != last[1] or has_moved:
                last = (time.monotonic(), (status, waits_for), success + fail)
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
