"""Databases and dispatchers for the task benchmarks."""

import contextlib
import importlib
import json
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import psutil
from servers import SUBJECT, family, running, wait_until

ROOT = Path(__file__).parent.parent
DATABASES = ("SQLite", "PostgreSQL", "MariaDB")
# The tests' servers do not wait for the disk. These options are what makes them skip it.
_NOT_DURABLE = ("-F", "--innodb-flush-log-at-trx-commit=2")


def chosen_databases():
    """All three, or those that $DATABASES names."""
    wanted = os.environ.get("DATABASES", "").lower()
    return [name for name in DATABASES if not wanted or name.lower() in wanted]


def from_tests(module):
    with mock.patch.object(sys, "path", [*sys.path, f"{ROOT}/tests", f"{ROOT}/tests/apps"]):
        return importlib.import_module(module)


class _SQLite:
    def __init__(self, home):
        self.home, self._count = home, 0

    def new_database(self):
        self._count += 1
        return f"sqlite:///{self.home}/tasks{self._count}.db"


@contextlib.contextmanager
def database_server(name, durable=True):
    """A private server, started as the tests start theirs. `new_database()` gives a URL."""
    if name == "SQLite":
        with tempfile.TemporaryDirectory(prefix="bench") as home:
            yield _SQLite(home)
        return
    server = getattr(from_tests("databases"), name)()
    try:
        if durable:
            server.stop()
            server.command = [each for each in server.command if each not in _NOT_DURABLE]
            server.start()
        yield server
    finally:
        server.remove()


@contextlib.contextmanager
def imported(module, **settings):
    """A fresh copy of a module in subject/. Processes that start meanwhile get its settings."""
    with (
        mock.patch.dict(os.environ, QUEUE=json.dumps(settings)),
        mock.patch.object(sys, "path", [str(SUBJECT), *sys.path]),
    ):
        try:
            yield importlib.import_module(module)
        finally:
            sys.modules.pop(module, None)


def work_command(module):
    return [sys.executable, "-m", "gsyncinvoke", "tasks", "-A", module, "work"]


@contextlib.contextmanager
def dispatcher(module):
    with (
        tempfile.TemporaryDirectory(prefix="bench") as directory,
        running(work_command(module), Path(directory)) as process,
    ):
        wait_until(lambda: "dispatcher started" in Path(directory, "log").read_text(), patience=60)
        yield process


def cpu_seconds(pid):
    """Of a process and all below it, those that have ended included."""
    total = 0.0
    for process in (psutil.Process(pid), *family(pid)):
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def wait_for_task(tasks, task_id, interval=0.05, on_look=lambda: None):
    wait_until(lambda: on_look() or tasks.get(task_id).ended_at, interval, patience=3600)
    info = tasks.get(task_id)
    assert (info.status, info.fail) == ("done", 0), info
    return info
