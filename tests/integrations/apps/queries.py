"""One driver over SQLAlchemy or Django, on the database and the DB-API module that URL names."""

import contextlib
import json
import os
import sys
import time

import tools

from gsyncinvoke import Driver, SyncInvoker
from gsyncinvoke._core import context
from gsyncinvoke._core.driver import current_call

LAYER, URL = os.environ["LAYER"], os.environ["URL"]
# No other process needs the library, which is slow to import.
IS_WORKER = context.worker_of is not None

if IS_WORKER and os.environ.get("PATCH"):
    from gevent import monkey

    monkey.patch_all()
if IS_WORKER and LAYER != "django":
    # `make matrix` names a folder with SQLAlchemy 1.4, on which the tests themselves cannot run.
    if folder := os.environ.get("WORKERS_SQLALCHEMY"):
        sys.path.insert(0, folder)
    import sqlalchemy as sa

    assert not folder or sa.__version__.startswith("1.4.")


class OverSQLAlchemy:
    def __init__(self):
        # That dialect ignores the URL's query in older versions.
        query = dict(sa.engine.make_url(URL).query) if "+mariadbconnector:" in URL else {}
        self.engine = sa.create_engine(
            URL, connect_args=query, poolclass=sa.pool.QueuePool, pool_size=1, max_overflow=0
        )

    @contextlib.contextmanager
    def transaction(self):
        with self.engine.begin() as connection:
            yield lambda sql: connection.execute(sa.text(sql))

    @contextlib.contextmanager
    def streaming(self, sql):
        with self.engine.connect() as connection:
            yield connection.execution_options(stream_results=True).execute(sa.text(sql))


class OverDjango:
    @contextlib.contextmanager
    def transaction(self):
        from django.db import connection, transaction

        def execute(sql):
            cursor.execute(sql)
            return cursor

        with transaction.atomic(), connection.cursor() as cursor:
            yield execute

    @contextlib.contextmanager
    def streaming(self, sql):
        from django.db import connection

        with connection.chunked_cursor() as cursor:
            cursor.execute(sql)
            yield cursor


def configure_django():
    from django.conf import settings

    if "+psycopg2:" in URL:
        sys.modules["psycopg"] = None
    if "+pymysql:" in URL:
        import pymysql

        pymysql.install_as_MySQLdb()
    database = json.loads(os.environ["DJANGO_DATABASE"]) | {"CONN_MAX_AGE": None}
    if os.environ.get("DJANGO_POOL"):
        database |= {"CONN_MAX_AGE": 0, "OPTIONS": {"pool": {"min_size": 4}}}
    settings.configure(DATABASES={"default": database, "other": dict(database)})


if IS_WORKER:
    from gsyncinvoke._worker import canceller

    # However busy the machine is, a cancelled call gets to end by itself.
    canceller._GRACE = 100
    if LAYER == "django":
        configure_django()


def expire(seconds):
    tools.expire(seconds)
    # The canceller looks at the deadline when a callback is added.
    with current_call.get().cancelled_by(lambda: None):
        pass


class Queries(Driver):
    def on_worker_start(self, worker):
        self.db = OverDjango() if LAYER == "django" else OverSQLAlchemy()
        self.last_sql = None

    def after_request(self):
        if sql := self.last_sql:
            self.last_sql = None
            tools.note("hook", self.value(sql))

    def value(self, sql, left=None):
        with self.db.transaction() as execute:
            if left is not None:
                expire(left)
            return execute(sql).fetchone()[0]

    def announced(self, sql):
        with self.db.transaction() as execute:
            tools.note("begun", sql)
            execute(sql)

    def seconds(self, sql):
        began = time.monotonic()
        self.value(sql)
        return time.monotonic() - began

    def commit(self, sql):
        with self.db.transaction() as execute:
            execute(sql)
            expire(0.05)

    def fetch(self, sql):
        with self.db.streaming(sql) as rows:
            rows.fetchone()
            expire(0.05)
            rows.fetchall()

    def with_a_half_read_cursor(self, sql):
        with self.db.streaming("SELECT 1 UNION ALL SELECT 2 UNION ALL SELECT 3") as rows:
            self.kept = getattr(rows, "cursor", rows).connection.execute("VALUES (1), (2), (3)")
            expire(0.05)
            self.kept.connection.execute(sql)

    def with_a_hook(self, sql, last_sql):
        self.last_sql = last_sql
        self.value(sql, 0.05)

    def use(self, *aliases):
        from django.db import connections

        for alias in aliases:
            connections[alias].cursor().execute("SELECT 1")

    def fill_pool(self):
        from django.db import connection, connections

        connection.pool.open(wait=True)
        assert connections["other"].pool.closed

    def begin(self, sql):
        from django.db import connection, transaction

        transaction.atomic().__enter__()
        connection.cursor().execute(sql)


class KeptSession(Driver):
    def on_worker_start(self, worker):
        from sqlalchemy.orm import Session

        self.session = Session(sa.create_engine(URL))

    def value(self, sql):
        return self.session.scalar(sa.text(sql))

    def insert(self, number, slow=None):
        self.session.execute(sa.text(f"INSERT INTO t VALUES ({number})"))
        if slow:
            expire(0.05)
            self.session.execute(sa.text(slow))
        self.session.commit()


options = {"workers": 1, "kill_after": 200, **json.loads(os.environ["POOL"])}
if IS_WORKER and LAYER == "session":
    options |= {"integrations": ["sqlalchemy"], "reset_on": sa.exc.OperationalError}
elif IS_WORKER:
    options |= {"integrations": [LAYER]}
sync = SyncInvoker(KeptSession if LAYER == "session" else Queries, **options)
