import pytest
from harness import wait_until

from gsyncinvoke import InvokeTimeout

DRIVER = """
import os
import sqlalchemy, tools
from gsyncinvoke import Driver
from gsyncinvoke import SyncInvoker

class Database(Driver):
    def on_worker_start(self, worker):
        # Only to read the URL: the calls go straight to sqlite3, psycopg2 or mysqlclient.
        engine = sqlalchemy.create_engine({url!r})
        args, kwargs = engine.dialect.create_connect_args(engine.url)
        self.db = engine.dialect.loaded_dbapi.connect(*args, **kwargs)

    def connection(self):
        return vars(self).setdefault("token", os.urandom(8))

    def query(self, sql, with_left=None):
        if with_left is not None:
            tools.expire(with_left)
            tools.note("gate.reached", os.getpid())
        cursor = self.db.cursor()
        cursor.execute(sql)
        return cursor.fetchone()[0]

sync = SyncInvoker(Database, workers=1, kill_after={kill_after})
"""
COUNT = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n {}) SELECT max(i) FROM n"
SLOW = {
    "sqlite": (COUNT.format("LIMIT 3000000"), COUNT.format("")),
    "postgresql": ("SELECT pg_sleep(0.5)", "SELECT pg_sleep(30)"),
    "mysql": ("SELECT SLEEP(0.5)", "SELECT SLEEP(30)"),
}


@pytest.mark.parametrize("is_killed", [False, True])
def test_the_call_after_a_timeout_has_its_own_result(serve, sandbox, url, impatient, is_killed):
    sandbox.write("real.py", DRIVER.format(url=url, kill_after=0.3 if is_killed else 100))
    sync = serve("real")
    pid = sync.worker_info()[0].pid
    sql = SLOW[url.split(":")[0].split("+")[0]][is_killed]
    impatient()
    with pytest.raises(InvokeTimeout):
        sync.invoke(1000).query(sql, with_left=0.1)
    assert [sync.invoke(60).query(f"SELECT {n}") for n in (41, 42)] == [41, 42]
    assert (sync.worker_info()[0].pid != pid) is is_killed
    wait_until(lambda: sync.worker_info()[0].timeouts == 1)
