import json
import os
import sys
from importlib.util import find_spec
from itertools import pairwise

import django
import psutil
import pytest
import sqlalchemy as sa
from databases import execute
from django_projects import django_database
from harness import lines, wait_until

from gsyncinvoke import InvokeTimeout

COUNT = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n {}) SELECT {} FROM n"
ENDLESS = {
    "sqlite": COUNT.format("", "max(i)"),
    "postgresql": "SELECT pg_sleep(1000)",
    "mysql": "SELECT SLEEP(1000)",
}
# Each gives 0 unless it is cancelled. The first takes some 10 ms, and the second outlasts a repeat.
SHORT = {
    "sqlite": [COUNT.format(f"LIMIT {rows}", "max(i) * 0") for rows in (40_000, 300_000)],
    "postgresql": [f"SELECT 0 FROM pg_sleep({seconds})" for seconds in (0.01, 0.07)],
    "mysql": [f"SELECT SLEEP({seconds})" for seconds in (0.01, 0.07)],
}
RUNNING = {
    "postgresql": "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'",
    "mysql": "SELECT 1 FROM information_schema.processlist WHERE state = 'User sleep'",
}
SERVERS = {"psycopg2": "postgresql", "psycopg": "postgresql", "pg8000": "postgresql"}
SERVERS |= {"mysqldb": "mariadb", "pymysql": "mariadb", "pysqlite": None}
# `make matrix` installs it. SQLAlchemy 1.4's dialect for it drops a URL's unix_socket.
if find_spec("mariadb") and "WORKERS_SQLALCHEMY" not in os.environ:
    SERVERS["mariadbconnector"] = "mariadb"
EVERY = [("sqlalchemy", module) for module in SERVERS]
EVERY += [("django", module) for module in SERVERS if module not in ("pg8000", "mariadbconnector")]


class Subject:
    """A pool of one worker, which uses a new database through `layer` and the DB-API `module`."""

    def __init__(self, request, layer, module, **pool):
        get = request.getfixturevalue
        self.layer, self.sandbox = layer, get("sandbox")
        self.server = SERVERS[module] and get(SERVERS[module])
        self.url = (
            self.server.new_database() if self.server else f"sqlite:///{self.sandbox.path}/db"
        )
        url = sa.make_url(self.url)
        self.kind = url.get_backend_name()
        url = url.set(drivername=f"{self.kind}+{module}")
        if module == "pg8000":
            url = url.set(query={"unix_sock": f"{url.query['host']}/.s.PGSQL.5432"})
        get("copy")("apps/queries.py")
        get("monkeypatch").setenv("LAYER", layer)
        get("monkeypatch").setenv("URL", url.render_as_string())
        get("monkeypatch").setenv("DJANGO_DATABASE", json.dumps(django_database(self.url)))
        self.sync = get("serve")("queries", **pool)
        self.call = self.sync.invoke(60)
        self.pid = self.sync.worker_info()[0].pid

    def running(self):
        return self.server and execute(self.url, RUNNING[self.kind])

    def restart_server(self):
        self.server.stop()
        self.server.start()

    def check_worker_is_kept(self):
        assert self.call.value("SELECT 42") == 42
        assert self.sync.worker_info()[0].pid == self.pid
        assert not self.running()


@pytest.mark.parametrize(("layer", "module"), EVERY)
def test_cancelling(request, layer, module):
    """The checks share a pool, because starting one costs more than they do."""
    subject = Subject(request, layer, module, cancel_abandoned=module != "pg8000")
    check_a_query_is_cancelled_at_its_deadline(subject)
    check_the_next_query_never_is(subject)
    if module != "pg8000":
        check_the_query_of_a_killed_caller_is_cancelled(subject)
    if module in ("psycopg2", "psycopg"):
        check_a_commit_or_a_fetch_that_blocks_is_cancelled(subject)
    if module == "pysqlite":
        check_sqlite_is_interrupted_in_a_fetch_and_not_for_ever(subject)
    if (layer, module) == ("django", "psycopg"):
        check_an_atomic_block_that_a_call_leaves_open_is_rolled_back(subject)
    if module in ("psycopg2", "mysqldb"):
        check_one_call_fails_after_a_restart(subject)


def check_a_query_is_cancelled_at_its_deadline(subject):
    # With no time left, the first cancel comes before the query does.
    for left in (0.05, 0):
        with pytest.raises(InvokeTimeout):
            subject.call.value(ENDLESS[subject.kind], left)
        subject.check_worker_is_kept()
    with pytest.raises(InvokeTimeout):
        subject.call.with_a_hook(ENDLESS[subject.kind], SHORT[subject.kind][1])
    assert lines(subject.sandbox.path / "hook") == ["0"]


def check_the_next_query_never_is(subject):
    """Each outcome moves the deadline towards the other, so it keeps crossing the query's end."""
    call, (short, longer) = subject.call, SHORT[subject.kind]
    left, timeouts = call.seconds(short), []
    while sum(a != b for a, b in pairwise(timeouts)) < 3:
        assert len(timeouts) < 200, "the deadline never crossed the end of the query"
        try:
            assert call.value(short, left) == 0
            timeouts.append(False)
        except InvokeTimeout:
            timeouts.append(True)
        assert call.value(longer) == 0
        step = 1.25 if len(set(timeouts[-2:])) == 1 else 1.1
        left *= step if timeouts[-1] else 1 / step
    subject.check_worker_is_kept()


def check_the_query_of_a_killed_caller_is_cancelled(subject):
    script = "import gsyncinvoke, queries, sys\nwith gsyncinvoke.connect(sys.argv[2]):\n"
    script += "  queries.sync.invoke(1000).announced(sys.argv[1])"
    env = {name: os.environ[name] for name in ("LAYER", "URL", "POOL")}
    sandbox, endless = subject.sandbox, ENDLESS[subject.kind]
    caller = sandbox.start(sys.executable, "-c", script, endless, sandbox.temp, env=env)
    wait_until(lambda: lines(sandbox.path / "begun") and subject.running() != [])
    caller.popen.kill()
    subject.check_worker_is_kept()


def check_a_commit_or_a_fetch_that_blocks_is_cancelled(subject):
    execute(
        subject.url,
        """CREATE TABLE t (n int);
        CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN PERFORM pg_sleep(1000); RETURN NULL; END';
        CREATE CONSTRAINT TRIGGER slow AFTER INSERT ON t INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION f()""",
    )
    with pytest.raises(InvokeTimeout):
        subject.call.commit("INSERT INTO t VALUES (1)")
    subject.check_worker_is_kept()
    assert subject.call.value("SELECT count(*) FROM t") == 0
    # Outside a transaction, Django has the server make every row before the first fetch.
    if subject.layer == "sqlalchemy":
        with pytest.raises(InvokeTimeout):
            subject.call.fetch("SELECT pg_sleep(n / 99 * 1000) FROM generate_series(1, 99) n")
        subject.check_worker_is_kept()


def check_sqlite_is_interrupted_in_a_fetch_and_not_for_ever(subject):
    with pytest.raises(InvokeTimeout):
        subject.call.fetch(COUNT.format("", "i") + " WHERE i < 10")
    subject.check_worker_is_kept()
    with pytest.raises(InvokeTimeout):
        subject.call.with_a_half_read_cursor(ENDLESS["sqlite"])
    subject.check_worker_is_kept()


def check_an_atomic_block_that_a_call_leaves_open_is_rolled_back(subject):
    execute(subject.url, "CREATE TABLE left_open (n int)")
    subject.call.begin("INSERT INTO left_open VALUES (1)")
    assert subject.call.value("SELECT count(*) FROM left_open") == 0


def check_one_call_fails_after_a_restart(subject):
    calls = [lambda: subject.call.value("SELECT 1")] * 3
    if subject.layer == "django":
        calls.append(lambda: subject.call.use("other"))
    assert count_failures(calls) == 0
    subject.restart_server()
    assert count_failures(calls) == 1


def count_failures(calls):
    failures = 0
    for call in calls:
        try:
            call()
        except Exception as error:
            assert type(error).__name__ == "OperationalError"
            failures += 1
    return failures


@pytest.mark.parametrize("module", ["psycopg2", "mysqldb", "pysqlite"])
def test_the_next_call_does_not_commit_half_of_a_cancelled_one(request, module):
    subject = Subject(request, "session", module)
    execute(subject.url, "CREATE TABLE t (n int)")
    # With no commit, this leaves a transaction open from before the cancelled call.
    subject.call.value("SELECT 1")
    # Alone, a SLEEP that is killed returns as if nothing had happened.
    slow = "SELECT 1 FROM t WHERE SLEEP(1000)" if module == "mysqldb" else ENDLESS[subject.kind]
    with pytest.raises(InvokeTimeout):
        subject.call.insert(1, slow)
    subject.call.insert(2)
    assert execute(subject.url, "SELECT n FROM t") == [(2,)]
    subject.check_worker_is_kept()
    if subject.server:
        check_one_call_fails_after_a_restart(subject)


@pytest.mark.parametrize("module", ["psycopg", "pg8000", "pymysql"])
def test_cancels_leak_no_descriptor_in_a_worker_that_gevent_has_patched(
    request, monkeypatch, module
):
    """These modules wait in Python, and the cancel comes from a thread of ours."""
    monkeypatch.setenv("PATCH", "1")
    subject = Subject(request, "sqlalchemy", module)
    counts = []
    for _ in range(5):
        with pytest.raises(InvokeTimeout):
            subject.call.value(ENDLESS[subject.kind], 0.01)
        subject.check_worker_is_kept()
        counts.append(psutil.Process(subject.pid).num_fds())
    assert len(set(counts)) == 1, counts


if django.VERSION >= (5, 1):

    def test_djangos_own_pool_fails_one_call_too(request, monkeypatch):
        """The pool of the alias "other" is never opened."""
        monkeypatch.setenv("DJANGO_POOL", "1")
        subject = Subject(request, "django", "psycopg")
        subject.call.fill_pool()
        subject.restart_server()
        assert count_failures([lambda: subject.call.value("SELECT 1")] * 5) == 1
