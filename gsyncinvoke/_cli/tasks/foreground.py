"""`tasks run`, `tasks work` and `tasks watch`, which stay until they are done or stopped."""

import contextlib
import logging
import math
import os
import signal
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import click

from ..._core import discovery
from ..._core.context import RUNTIME_VARIABLE
from ..._core.text import printable, printable_lines
from ..._launcher.serving import serve
from ..._os.log import LogFile, LogTarget
from .progress import Show, show_progress
from .queues import Application

if TYPE_CHECKING:
    from ...tasks import TaskInfo

_WATCH_INTERVAL = 0.2
_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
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
    info = app.queue.get(task_id)
    with show_progress(_title(info)) as show:
        while _show(show, info).ended_at is None:
            time.sleep(_WATCH_INTERVAL)
            info = app.queue.get(task_id)
    _conclude(info)


@click.command()
@task_id
@_temp_dir
@click.pass_obj
def run(app: Application, task_id: int, temp_dir: str | None) -> None:
    """Run one task here, in the foreground.

    Declines a task that has finished, is paused or has a live owner. Ctrl-C hands the task back
    after its running items.
    """
    queue = app.queue
    from ...tasks._db.lease import new_holder
    from ...tasks._run.runner import Runner

    spec = replace(app.spec, run_tasks=False, log=LogTarget(level=logging.WARNING))
    LogFile(spec.log).install()
    title = _title(queue.get(task_id))
    suspended: list[bool] = []

    def mind() -> None:
        if suspended:
            # Ctrl-Z, held back until now so that the database is not left locked.
            suspended.clear()
            os.kill(os.getpid(), signal.SIGSTOP)
        try:
            if books := runner.books:
                show("running", books.total, books.success, books.fail)
        except (OSError, SystemExit):
            # The terminal or the pipe has closed, which is no reason to cut items off.
            runner.drain()

    runner = Runner(queue._config, task_id, spec, temp_dir, mind)
    with contextlib.ExitStack() as stack:
        if any(isinstance(each, discovery.PoolDefinition) for each in app.definitions):
            os.environ[RUNTIME_VARIABLE] = stack.enter_context(serve(spec, temp_dir)).runtime.path
        _on_stop(runner.drain, runner.hurry)
        signal.signal(signal.SIGTSTP, lambda *_: suspended.append(True))
        show = stack.enter_context(show_progress(title))
        runner.run(new_holder())
        info = _show(show, queue.get(task_id))
    _conclude(info)


@click.command()
@_temp_dir
@click.pass_obj
def work(app: Application, temp_dir: str | None) -> None:
    """Run a dispatcher, without a web server.

    TERM or Ctrl-C lets the running items finish, and hands their tasks back.
    """
    queues = app.queues
    import sqlalchemy

    for queue in queues:
        # A wrong setting ends the command here. A database that is down is waited for.
        with contextlib.suppress(sqlalchemy.exc.OperationalError):
            queue.search(limit=0)
        queue._access.close()
    stopping: list[bool] = []
    with serve(app.spec, temp_dir, longest_stop=math.inf) as generation:
        _on_stop(lambda: stopping.append(True), generation.hurry)
        while not stopping:
            time.sleep(_WATCH_INTERVAL)
            generation.mind()


def _on_stop(drain: Callable[[], None], hurry: Callable[[], None]) -> None:
    def first(number: int, _: object) -> None:
        signal.signal(signal.SIGINT, lambda *_: hurry())
        if number == signal.SIGINT:
            os.write(2, f"\n{_DRAINING}\n".encode())
        drain()

    for number in _STOPS:
        # nohup has asked for HUP to be ignored.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, first)


def _title(info: "TaskInfo") -> str:
    return f"{printable(info.name)} {info.id}"


def _show(show: Show, info: "TaskInfo") -> "TaskInfo":
    show(info.status.value, info.total, info.success, info.fail)
    return info


def _conclude(info: "TaskInfo") -> None:
    if info.status != "done":
        memo = info.memo and f": {printable_lines(info.memo)}"
        raise click.ClickException(
            f"Task {info.id} is not done, but {info.status.value}{memo or '.'}"
        )
