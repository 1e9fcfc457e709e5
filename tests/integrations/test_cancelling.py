import contextlib
import os
import sys

import pytest
import sqlalchemy as sa
from databases import execute
from harness import lines, wait_until

from gsyncinvoke import InvokeTimeout

COUNT = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n {}) SELECT {} FROM n"
ENDLESS = {
    "sqlite": COUNT.format("", "max(i)"),
    "postgresql": "SELECT pg_sleep(1000)",
    "mysql": "SELECT SLEEP(1000)",
}
# Each gives 0 unless it is cancelled. The first takes some 30 ms, and the second outlasts a repeat.
SHORT = {
    "sqlite": [COUNT.format(f"LIMIT {rows}", "max(i) * 0") for rows in (100_000, 400_000)],
    "postgresql": [f"SELECT 0 FROM pg_sleep({seconds})" for seconds in (0.03, 0.08)],
    "mysql": [f"SELECT SLEEP({seconds})" for seconds in (0.03, 0.08)],
}
RUNNING = {
    "postgresql": "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'",
    "mysql": "SELECT 1 FROM information_schema.processlist WHERE state = 'User sleep'",
}
SERVERS = {"psycopg2": "postgresql", "psycopg": "postgresql", "pg8000": "postgresql"}
SERVERS |= {"mysqldb": "mariadb", "pymysql": "mariadb", "pysqlite": None}
LAYERS = ("sqlalchemy", "django")
EVERY = [(a, b) for a in LAYERS for b in SERVERS if (a, b) != ("django", "pg8000")]


class Subject:
    def __init__(self, request, layer, module, **pool):
        get = request.getfixturevalue
        self.server = SERVERS[module] and get(SERVERS[module])
        path = get("sandbox").path
        self.url = self.server.new_database() if self.server else f"sqlite:///{path}/db"
        url = sa.make_url(self.url)
        self.kind = url.get_backend_name()
        url = url.set(drivername=f"{self.kind}+{module}")
        if module == "pg8000":
            url = url.set(query={"unix_sock": f"{url.query['host']}/.s.PGSQL.5432"})
        get("copy")("apps/queries.py")
        get("monkeypatch").setenv("LAYER", layer)
        get("monkeypatch").setenv("URL", url.render_as_string())
        self.sync = get("serve")("queries", **pool)
        self.call = self.sync.invoke(60)
        self.pid = self.sync.worker_info()[0].pid

    def running(self):
        return self.server and execute(self.url, RUNNING[self.kind])

    def check_worker_is_kept(self):
        assert self.call.value("SELECT 42") == 42
        assert self.sync.worker_info()[0].pid == self.pid
        assert not self.running()


@pytest.mark.parametrize(("layer", "module"), EVERY)
def test_a_query_is_cancelled_at_its_deadline_and_the_next_never_is(
    request, sandbox, layer, module
):
    subject = Subject(request, layer, module)
    call, (short, longer) = subject.call, SHORT[subject.kind]
    # With no time left, the first cancel comes before the query does.
    for left in (0.1, 0):
        with pytest.raises(InvokeTimeout):
            call.value(ENDLESS[subject.kind], left)
        subject.check_worker_is_kept()

    with pytest.raises(InvokeTimeout):
        call.with_a_hook(ENDLESS[subject.kind], longer)
    assert lines(sandbox.path / "hook") == ["0"]

    seconds = min(call.seconds(short) for _ in range(3))
    for percent in range(80, 125, 4):
        with contextlib.suppress(InvokeTimeout):
            assert call.value(short, seconds * percent / 100) == 0
        assert call.value(longer) == 0
    subject.check_worker_is_kept()


@pytest.mark.parametrize(("layer", "module"), [each for each in EVERY if each[1] != "pg8000"])
def test_the_query_of_a_killed_caller_is_cancelled(request, sandbox, layer, module):
    subject = Subject(request, layer, module, cancel_abandoned=True)
    script = "import gsyncinvoke, queries, sys\nwith gsyncinvoke.connect(sys.argv[2]):\n"
    script += "  queries.sync.invoke(1000).announced(sys.argv[1])"
    env = {name: os.environ[name] for name in ("LAYER", "URL", "POOL")}
    caller = sandbox.start(
        sys.executable, "-c", script, ENDLESS[subject.kind], sandbox.temp, env=env
    )
    wait_until(lambda: lines(sandbox.path / "begun") and subject.running() != [])
    caller.popen.kill()
    subject.check_worker_is_kept()


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("module", ["psycopg2", "psycopg"])
def test_a_commit_or_a_fetch_that_blocks_is_cancelled(request, layer, module):
    subject = Subject(request, layer, module)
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
    if layer == "sqlalchemy":
        with pytest.raises(InvokeTimeout):
            subject.call.fetch("SELECT pg_sleep(n / 99 * 1000) FROM generate_series(1, 99) n")
        subject.check_worker_is_kept()


@pytest.mark.parametrize("layer", LAYERS)
def test_sqlite_is_interrupted_in_a_fetch_and_not_for_ever(request, layer):
    subject = Subject(request, layer, "pysqlite")
    with pytest.raises(InvokeTimeout):
        subject.call.fetch(COUNT.format("", "i") + " WHERE i < 10")
    subject.check_worker_is_kept()
    with pytest.raises(InvokeTimeout):
        subject.call.with_a_half_read_cursor(ENDLESS["sqlite"])
    subject.check_worker_is_kept()


def count_failures(calls):
    failures = 0
    for call in calls:
        try:
            call()
        except Exception as error:
            assert type(error).__name__ == "OperationalError"
            failures += 1
    return failures


@pytest.mark.parametrize("layer", [*LAYERS, "session"])
@pytest.mark.parametrize("module", ["psycopg2", "mysqldb"])
def test_after_a_restart_a_worker_fails_one_call(request, layer, module):
    subject = Subject(request, layer, module)
    calls = [lambda: subject.call.value("SELECT 1")] * 3
    if layer == "django":
        calls.append(lambda: subject.call.use("other"))
    assert count_failures(calls) == 0
    subject.server.stop()
    subject.server.start()
    assert count_failures(calls) == 1


def test_djangos_own_pool_fails_one_call_too(request, monkeypatch):
    monkeypatch.setenv("DJANGO_POOL", "1")
    subject = Subject(request, "django", "psycopg")
    subject.call.fill_pool()
    subject.server.stop()
    subject.server.start()
    assert count_failures([lambda: subject.call.value("SELECT 1")] * 5) == 1


def test_an_atomic_block_that_a_call_leaves_open_is_rolled_back(request):
    subject = Subject(request, "django", "psycopg")
    execute(subject.url, "CREATE TABLE t (n int)")
    subject.call.begin("INSERT INTO t VALUES (1)")
    assert subject.call.value("SELECT count(*) FROM t") == 0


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
