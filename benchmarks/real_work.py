"""Flask with psycopg2 on a real PostgreSQL: one web worker, ten connections, 50 clients."""

import contextlib
import re
import shutil
import subprocess

import sqlalchemy as sa
from results import OURS
from servers import gunicorn, wait_until
from task_servers import cpu_seconds, database_server

ROUNDS = 3
SECONDS = 2
USERS = 100_000
CONNECTIONS = "10"
QUERIES = {"5ms": "A 5 ms query", "look-up": "An indexed look-up"}
# Each contender's options for gunicorn.
CONTENDERS = {
    OURS: (),
    "psycogreen": (),
    "gipc": (),
    "threads": (),
    "gthread": ("-k", "gthread", "--threads", CONNECTIONS),
    "dirty": ("--dirty-app", "shop_dirty:Shop", "--dirty-workers", CONNECTIONS),
    "blocking": (),
}
USERS_TABLE = f"""
CREATE TABLE users (id int PRIMARY KEY, name text, email text);
INSERT INTO users
    SELECT n, 'user ' || n, 'user' || n || '@example.com' FROM generate_series(1, {USERS}) AS n;
ANALYZE users
"""


def _start(stack, name, url):
    env = {"CONTENDER": name, "SHOP_DATABASE": url.replace("+psycopg2", ""), "USERS": str(USERS)}
    arguments = (*CONTENDERS[name], "--graceful-timeout", "2", "shop_app:app")
    attach = "shop" if name == OURS else None
    return stack.enter_context(gunicorn(*arguments, env=env, attach=attach))


def _load(server, path, seconds):
    """Requests a second, and the CPU time of the server's processes for each request."""
    command = ["wrk", "-t1", "-c50", f"-d{seconds}s", f"http://127.0.0.1:{server.port}/{path}"]
    before = cpu_seconds(server.process.pid)
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    used = cpu_seconds(server.process.pid) - before
    if "Non-2xx" in report or "Socket errors" in report:
        raise RuntimeError(f"Requests failed:\n{report}")
    # This waits behind the requests that wrk abandoned, so that they slow no other contender.
    user = server.get(f"/{path}")
    assert user["name"] == f"user {user['id']}"
    rate, count = re.findall(r"Requests/sec: *(\S+)", report), re.findall(r"(\d+) requests", report)
    return float(rate[0]), used / int(count[0])


def real_work(results):
    if shutil.which("wrk") is None:
        raise SystemExit("This benchmark needs wrk: apt-get install wrk")
    with contextlib.ExitStack() as stack:
        url = stack.enter_context(database_server("PostgreSQL", durable=False)).new_database()
        with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
            connection.exec_driver_sql(USERS_TABLE)
        servers = {name: _start(stack, name, url) for name in CONTENDERS}
        for server in servers.values():
            wait_until(lambda server=server: server.get("/look-up"))
        for server in servers.values():
            _load(server, "5ms", 1)
        for _ in range(ROUNDS):
            for path, title in QUERIES.items():
                rates = {}
                for name, server in servers.items():
                    rates[name], seconds = _load(server, path, SECONDS)
                    results.add(f"{title}, requests/s", name, rates[name])
                    results.add(f"{title}, µs of CPU for each request", name, seconds * 1e6)
                for name in (OURS, "gipc"):
                    ratio = rates[name] / rates["psycogreen"]
                    results.add(f"{title}, over psycogreen", name, ratio)
