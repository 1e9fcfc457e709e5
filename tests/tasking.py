"""A queue on one of the three databases, and its dispatchers."""

import contextlib
import importlib
import json
import os
import sys
from collections import Counter
from typing import NamedTuple

import psutil
import pytest
from databases import execute, make_engine
from harness import CLI, lines, wait_for_death, wait_until
from tools import BRIEF

from gsyncinvoke.tasks._admin import Admin
from gsyncinvoke.tasks._db import leases, rows

LEASE = BRIEF

on_sqlite = pytest.mark.parametrize("database", ["sqlite"], indirect=True)
on_servers = pytest.mark.parametrize("database", ["postgresql", "mariadb"], indirect=True)


def on_any(name):
    """For a test that is not about the SQL. With $EVERY_DATABASE, it runs on all three."""
    names = ["sqlite", "postgresql", "mariadb"] if os.environ.get("EVERY_DATABASE") else [name]
    return pytest.mark.parametrize("database", names, indirect=True)


def kill_at_once(processes):
    for strike in ("suspend", "kill"):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                getattr(process, strike)()
    wait_for_death(*(process.pid for process in processes))


class Try(NamedTuple):
    """One start of an item of `mailing`."""

    item: int
    time: float
    pid: int


class Shop:
    """An application's queue in this process, and what its tasks have left in the sandbox."""

    def __init__(self, sandbox, url, monkeypatch, module="jobs", **settings):
        self.sandbox, self.url = sandbox, url
        queue = json.dumps({"url": url, "lease": 1000, **settings})
        monkeypatch.setenv("QUEUE", queue)
        sandbox.env.update(QUEUE=queue, GSYNCINVOKE_APP=module)
        sys.modules.pop(module, None)
        self.tasks = importlib.import_module(module).tasks
        self.admin = Admin(self.tasks)
        self.config = self.admin.config

    def submit(self, name="Count", **params):
        return self.tasks.submit(name, params)

    def cli(self, *arguments):
        return self.sandbox.cli("tasks", *arguments)

    def dispatcher(self, *prefix, **options):
        process = self.sandbox.start(*prefix, *CLI, "tasks", "work", **options)
        process.wait_for_output("The dispatcher started")
        return process

    def wait_for(self, task_id, status="done"):
        def arrived():
            is_free, info = self.is_free(task_id), self.tasks.get(task_id)
            assert info.status == status or info.ended_at is None, info
            return info if info.status == status and is_free else None

        return wait_until(arrived, f"task {task_id} to be {status}")

    def is_free(self, task_id):
        return not self.column(task_id, "held")

    def column(self, task_id, name):
        return getattr(self.read(lambda connection: rows.fetch(connection, task_id)), name)

    def read(self, work):
        return self.tasks._access.run("read", lambda store: store.database.run(work))

    def lease_until(self):
        return max(lease.lease_until for lease in self.read(leases.find_all))

    def sql(self, statement, **parameters):
        return execute(self.url, statement, **parameters)

    def runs(self, task_id):
        pairs = (map(int, line.split()) for line in lines(self.sandbox.path / "done"))
        return Counter(item for task, item in pairs if task == task_id)

    def tries(self, task_id):
        """In order. Those of jobs have the task id 0."""
        rows = map(str.split, lines(self.sandbox.path / "tries"))
        return [Try(int(n), float(at), int(pid)) for of, n, at, pid in rows if int(of) == task_id]

    def let_an_hour_pass(self):
        """With the jitter of a retry, and for all that waits in the database."""
        self.sql("UPDATE gsyncinvoke_retries SET due_at = due_at - 4500000")
        self.sql("UPDATE gsyncinvoke_rates SET next_at = next_at - 4500000000")
        self.sql("UPDATE gsyncinvoke_tasks SET wake_at = wake_at - 4500000")

    def let_leases_pass(self, count):
        """The holder renews its lease all the while, which is what is waited on."""
        start = self.lease_until()
        wait_until(lambda: self.lease_until() > start + count * LEASE * 1000)

    def let_the_lease_expire(self):
        """As if its holder had been silent for all that time. A live one renews it at once."""
        self.sql("UPDATE gsyncinvoke_shares SET lease_until = 1")

    def assert_each_ran_once(self, task_id, count):
        info = self.wait_for(task_id)
        assert (info.total, info.success, info.fail) == (count, count, 0)
        assert self.runs(task_id) == Counter(range(count))

    def runner(self):
        (process,) = self.sandbox.processes("gsyncinvoke: task ")
        return process

    @contextlib.contextmanager
    def locked(self):
        """Others can read the tasks, and not write them."""
        statements = {
            "sqlite": ["BEGIN IMMEDIATE"],
            "postgresql": ["BEGIN", "LOCK TABLE gsyncinvoke_tasks IN EXCLUSIVE MODE"],
            "mysql": ["LOCK TABLES gsyncinvoke_tasks READ"],
        }
        with make_engine(self.url, isolation_level="AUTOCOMMIT").connect() as connection:
            for statement in statements[connection.dialect.name]:
                connection.exec_driver_sql(statement)
            yield connection


@pytest.fixture
def make_shop(sandbox, gate, monkeypatch):
    shops = []

    def make(url=None, **settings):
        url = url or f"sqlite:///{sandbox.path}/tasks.db"
        shops.append(Shop(sandbox, url, monkeypatch, **settings))
        return shops[-1]

    yield make
    gate.open()
    for shop in shops:
        shop.tasks._access.close()


@pytest.fixture
def shop(make_shop, url):
    return make_shop(url)


@pytest.fixture
def mail(make_shop, url, sandbox, monkeypatch):
    """Makes a shop of `mailing`, with these options for its task and its job."""

    def make(task=None, job=None, schedules=(), url=url, **settings):
        setup = json.dumps({"task": task or {}, "job": job, "schedules": schedules})
        monkeypatch.setenv("SETUP", setup)
        sandbox.env["SETUP"] = setup
        return make_shop(url, module="mailing", **settings)

    return make


@pytest.fixture
def leased_shop(make_shop, url):
    """For tests that outwait a lease. Under any other, a stall must not change the owner."""
    return make_shop(url, lease=LEASE)
