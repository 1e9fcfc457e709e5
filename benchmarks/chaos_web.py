"""Gevent web workers submit and read jobs, through reloads, bursts and waits for a lock.

Exits with 1 if a request gets no answer or a wrong one, if a job is lost or stored twice, or if the
web workers' descriptors, threads or connections grow.
"""

import argparse
import contextlib
import itertools
import json
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import sqlalchemy as sa
from servers import gunicorn, wait_until
from task_servers import DATABASES, database_server

WEB_WORKERS = 2
CLIENTS = 40
ACTIONS = {"submit": 12, "submit_in_thread": 2, "read": 3, "give_up": 1}
LOCKS = {
    "sqlite": ["BEGIN IMMEDIATE"],
    "postgresql": ["BEGIN", "LOCK TABLE gsyncinvoke_tasks IN EXCLUSIVE MODE"],
    "mysql": ["LOCK TABLES gsyncinvoke_tasks READ"],
}
CONNECTIONS = {
    "sqlite": "SELECT 0",
    "postgresql": "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()",
    "mysql": "SELECT count(*) FROM information_schema.processlist WHERE db = DATABASE()",
}


class Run:
    """The traffic and the faults, on one database."""

    def __init__(self, server, url, clients, seed):
        self.server, self.clients, self.chance = server, clients, random.Random(seed)
        self.engine = sa.create_engine(url, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT")
        self.tokens = itertools.count()
        self.counts, self.stored, self.broken = Counter(), {}, []

    def request(self, action, size=0):
        token = f"token-{next(self.tokens)}"
        path = f"/{action}?token={token}" + (f"&size={size}" if size else "")
        self.counts[action] += 1
        try:
            with contextlib.closing(HTTPConnection("127.0.0.1", self.server.port, 60)) as http:
                http.request("GET", path, headers={"Connection": "close"})
                value, echo = json.loads(http.getresponse().read())
        except (OSError, ValueError) as error:
            self.broken.append(f"{path} got no answer: {error!r}")
            return
        if echo != token:
            self.broken.append(f"{path} got the answer for {echo}")
        if action.startswith("submit"):
            self.stored[value] = token

    def burst(self, count, meanwhile=lambda: None):
        actions = self.chance.choices(list(ACTIONS), list(ACTIONS.values()), k=count)
        answers = self.clients.map(self.request, actions)
        meanwhile()
        list(answers)

    def hold_lock(self):
        with self.engine.connect() as connection:
            for statement in LOCKS[connection.dialect.name]:
                wait_until(lambda statement=statement: attempt(connection, statement))
            time.sleep(3)

    def reload(self):
        """The new web workers' first requests come many at once."""
        old = set(self.server.family())
        self.server.process.send_signal(signal.SIGHUP)
        while old & set(self.server.family()) or len(self.server.family()) != WEB_WORKERS:
            self.burst(CLIENTS)
        self.counts["HUP"] += 1

    def usage(self):
        workers = self.server.family()
        with self.engine.connect() as connection:
            connections = connection.scalar(sa.text(CONNECTIONS[connection.dialect.name]))
        return {
            "descriptors": max(each.num_fds() for each in workers),
            "threads": max(each.num_threads() for each in workers),
            "connections": connections,
            "MB": max(each.memory_info().rss for each in workers) >> 20,
        }

    def settle(self, seconds):
        """What the web workers hold after that much light traffic."""
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            self.request("submit")
            time.sleep(0.05)
        return self.usage()

    def audit(self):
        with self.engine.connect() as connection:
            query = sa.text("SELECT id, params FROM gsyncinvoke_tasks")
            found = {row[0]: json.loads(row[1])["token"] for row in connection.execute(query)}
        if lost := self.stored.items() - found.items():
            self.broken.append(f"{len(lost)} jobs are lost")
        if len(set(found.values())) != len(found):
            self.broken.append("a job was stored twice")


def attempt(connection, statement):
    with contextlib.suppress(sa.exc.OperationalError):
        return connection.exec_driver_sql(statement)


def unleash(database, driver, requests, reloads, seed):
    with database_server(database, durable=False) as home, ThreadPoolExecutor(CLIENTS) as clients:
        url = home.new_database()
        theirs = url.replace("psycopg2", driver).replace("mysqldb", driver)
        env = {"QUEUE": json.dumps({"url": theirs})}
        with gunicorn("-w", str(WEB_WORKERS), "chaos_web_app:app", env=env) as server:
            run, usages = Run(server, url, clients, seed), []
            run.burst(CLIENTS)
            for _ in range(reloads):
                run.reload()
            for _ in range(2):
                run.burst(requests // 2, run.hold_lock)
                list(clients.map(run.request, ["submit"] * 10, [900_000] * 10))
                # gevent's own pool keeps a thread for 5 s.
                usages.append(run.settle(8))
            run.audit()
    first, last = usages
    run.broken += [f"{name} grew" for name in first if name != "MB" and last[name] > first[name]]
    if last["connections"] > WEB_WORKERS + 1 or last["threads"] > 4:
        run.broken.append("a burst was not given back")
    return {"requests": run.counts, "held": usages, "broken": run.broken}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--database", choices=DATABASES, action="append", help="all by default")
    parser.add_argument("--requests", type=int, default=6000, help="with each driver")
    parser.add_argument("--reloads", type=int, default=10)
    parser.add_argument("--seed", type=int, default=1)
    arguments, is_broken = parser.parse_args(), False
    drivers = {"PostgreSQL": ("psycopg2", "psycopg"), "MariaDB": ("mysqldb", "pymysql")}
    for database in arguments.database or DATABASES:
        for driver in drivers.get(database, ("sqlite3",)):
            sizes = arguments.requests, arguments.reloads, arguments.seed
            for name, value in (report := unleash(database, driver, *sizes)).items():
                print(f"{database} with {driver}, {name}: {json.dumps(value)}", flush=True)
            is_broken |= bool(report["broken"])
    raise SystemExit(is_broken)


if __name__ == "__main__":
    main()
