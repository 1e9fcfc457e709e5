"""The way to the database: from a gevent web worker, and within the user's own transaction."""

import contextlib
import json
import sqlite3
import sys

import pytest
import sqlalchemy as sa
from databases import Proxy, execute, make_engine

from gsyncinvoke import ConfigError

on_postgresql = pytest.mark.parametrize("database", ["postgresql"], indirect=True)
with_each_driver = pytest.mark.parametrize(
    ("database", "driver"),
    [
        ("sqlite", "pysqlite"),
        *(("postgresql", driver) for driver in ("psycopg2", "psycopg", "pg8000")),
        *(("mariadb", driver) for driver in ("mysqldb", "pymysql")),
    ],
    indirect=["database"],
)


def with_driver(url, driver):
    url = sa.make_url(url)
    if driver == "pg8000":
        url = url.set(query={"unix_sock": f"{url.query['host']}/.s.PGSQL.5432"})
    return str(url.set(drivername=f"{url.get_backend_name()}+{driver}"))


def in_a_web_worker(sandbox, url, *steps):
    result = sandbox.run(sys.executable, "-m", "submitting", url, *steps)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@with_each_driver
def test_first_submits_are_all_answered_and_a_burst_is_given_back(sandbox, database, url, driver):
    with contextlib.ExitStack() as stack:
        # These drivers wait through gevent themselves, also for the address of a host.
        is_patched = driver in ("psycopg", "pg8000", "pymysql")
        if is_patched:
            proxy = stack.enter_context(contextlib.closing(Proxy(database.socket)))
            url = proxy.url(url, f"{url.partition('+')[0]}+{driver}")
            url = url.replace("127.0.0.1", "localhost")
        first, bursts = in_a_web_worker(sandbox, url, "first_use", "bursts")
    assert first == {"ids": 23, "imported": []}
    assert bursts["threads"] > 1
    assert is_patched or not bursts["hubs"]


def test_a_submit_can_be_given_up_and_a_wait_lets_other_greenlets_run(sandbox):
    found, statuses = in_a_web_worker(sandbox, "sqlite:///tasks.db", "giving_up", "waiting")
    assert statuses == ["cancelled"] * 50
    assert "Nothing was sent" in found["error"]
    assert found["stored"] == ["last", "first"]


@pytest.mark.quick
def test_an_old_sqlite_is_refused_by_name(make_shop, monkeypatch):
    monkeypatch.setattr(sqlite3.dbapi2, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(ConfigError, match=r"SQLite 3\.34\.1, and tasks need SQLite 3\.35"):
        make_shop().submit()


def test_an_old_sqlalchemy_is_refused_by_name(make_shop, sandbox):
    make_shop()
    code = "import sqlalchemy, jobs; sqlalchemy.__version__ = '1.4.54'; jobs.tasks.search()"
    assert (
        "SQLAlchemy 2.0.16 or later, and 1.4.54" in sandbox.run(sys.executable, "-c", code).stderr
    )


@on_postgresql
@pytest.mark.parametrize("driver", ["psycopg2", "psycopg", "pg8000"])
@pytest.mark.parametrize("level", ["REPEATABLE READ", "SERIALIZABLE", "AUTOCOMMIT"])
def test_a_key_that_changed_after_the_snapshot_spoils_no_transaction(shop, level, driver):
    shop.sql("CREATE TABLE orders (id INTEGER)")
    changed = shop.tasks.submit("Count", key="changed")
    with make_engine(with_driver(shop.url, driver), isolation_level=level).begin() as connection:
        connection.exec_driver_sql("INSERT INTO orders VALUES (1)")
        shop.tasks.pause(changed)
        unseen = shop.tasks.submit("Count", key="unseen")
        keys = ("changed", "unseen", "new", "new")
        ids = [shop.tasks.submit("Count", key=key, connection=connection) for key in keys]
    assert ids == [changed, unseen, *[shop.tasks.submit("Count", key="new")] * 2]
    assert (len(shop.tasks.search()), shop.sql("SELECT * FROM orders")) == (3, [(1,)])


@on_postgresql
def test_a_connection_is_asked_which_database_it_leads_to(make_shop, database):
    names = [sa.make_url(database.new_database()).database for _ in range(2)]
    for name in names:
        execute(database.url("postgres"), f"CREATE ROLE {name} LOGIN SUPERUSER")
    ours, other = (database.url("").replace("test@", f"{name}@") for name in names)
    tasks = make_shop(ours).tasks
    make_shop(other).submit()
    for engine in (make_engine(other), make_engine(ours, connect_args={"dbname": names[1]})):
        with engine.begin() as connection, pytest.raises(ConfigError, match="leads to"):
            tasks.submit("Count", connection=connection)
    with make_engine(ours).begin() as connection:
        assert tasks.submit("Count", connection=connection) == 1


@on_postgresql
@pytest.mark.parametrize("driver", ["psycopg2", "pg8000"])
def test_a_label_that_the_encoding_lacks_is_refused(make_shop, database, driver):
    options = "ENCODING 'LATIN1' LOCALE 'C' TEMPLATE template0"
    shop = make_shop(with_driver(database.new_database(options), driver))
    arguments = {"client_encoding": "utf8"} if driver == "psycopg2" else {}
    with make_engine(shop.url, connect_args=arguments).begin() as theirs:
        for connection in (None, theirs):
            for label in ("key", "owner", "lock"):
                with pytest.raises(ConfigError, match="encoding lacks"):
                    shop.tasks.submit("Count", connection=connection, **{label: "北京"})
        task_id = shop.tasks.submit("Count", {"city": "北京"}, key="Zürich", connection=theirs)
    assert [(t.id, t.key, t.params) for t in shop.tasks.search()] == [
        (task_id, "Zürich", {"city": "北京"})
    ]


@pytest.mark.parametrize("database", ["mariadb"], indirect=True)
def test_the_servers_own_defaults_stop_nothing(mail, url):
    # As the server's defaults would, but only for this test's connections.
    settings = "SET sql_safe_updates = 1, sql_select_limit = 1"
    shop = mail(job={}, url=str(sa.make_url(url).update_query_dict({"init_command": settings})))
    shop.url = url
    task_id, job_id = shop.submit("Mail", n=3), shop.submit("send")
    shop.dispatcher()
    shop.assert_each_ran_once(task_id, 3)
    shop.wait_for(job_id)
    assert len(shop.tasks.search()) == 2


@on_postgresql
def test_a_connection_that_the_server_has_just_closed_is_not_used(shop):
    shop.submit()
    others = "datname = current_database() AND pid != pg_backend_pid()"
    shop.sql(f"SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE {others}")
    assert shop.submit() == 2
