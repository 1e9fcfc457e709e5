import gzip
import sys

import pytest
import requests
from databases import execute
from harness import PATIENCE, ROOT, Server, wait_until
from manual import write_code
from test_real_drivers import DRIVER, SLOW
from tools import BRIEF

from gsyncinvoke import InvokeTimeout

USE_THE_BANK = """
import decimal, bank, gsyncinvoke, traced
with gsyncinvoke.serving("bank", "traced"):
    bank.transfer(1, 2, 10)
    traced.request_id.set("a1")
    decimal.getcontext().prec = 3
    print(traced.billing.invoke().share(100, 3))
"""
WHOLE_SITE = """
import app, monitoring, uploads
from werkzeug.middleware.dispatcher import DispatcherMiddleware
site = DispatcherMiddleware(app.app, {"/uploads": uploads.app, "/metrics": monitoring.metrics_app})
"""
WELCOME = """
from gsyncinvoke.testing import inline
from jobs import tasks, welcome
with inline(tasks):
    print(tasks.get(welcome.submit(3)).result)
"""
# The server ends the statement just before the deadline. A stall must not let the alarm in between.
LATE_ALARM = """
import tools
Database.query_with_late_alarm = lambda self, sql: tools.expire(1000) or self.query(sql)
"""


def run_pytest(sandbox, *files):
    result = sandbox.run("pytest", "-q", *files, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    assert result.returncode == 0, result.stdout
    return result.stdout


def test_it_builds_without_warnings(sandbox):
    result = sandbox.run("sphinx-build", "-W", "-q", ROOT / "docs", "html")
    assert result.returncode == 0, result.stderr


def test_every_page_with_code_is_named_by_a_test(sandbox):
    tests = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    pages = [path for path in ROOT.glob("docs/**/*.rst") if write_code(sandbox, path)]
    assert pages
    assert [page for page in pages if str(page.relative_to(ROOT)) not in tests] == []


@pytest.mark.parametrize(
    ("page", "output"),
    [
        ("docs/reference/calls.rst", ""),
        ("docs/reference/tasks.rst", "from shop-1 to user 20"),
        ("docs/reference/task-options.rst", ""),
        ("docs/reference/jobs.rst", ""),
    ],
)
def test_a_pages_script_runs(sandbox, page, output):
    write_code(sandbox, page)
    result = sandbox.run(sys.executable, "main.py")
    assert result.returncode == 0, result.stderr
    assert output in result.stdout + result.stderr


def test_the_guides_tests_pass(sandbox):
    # Both pages have an app.py, so each runs in its turn.
    write_code(sandbox, "docs/guide/offloading.rst")
    assert "4 passed" in run_pytest(sandbox, *write_code(sandbox, "docs/guide/testing.rst"))
    write_code(sandbox, "docs/guide/jobs.rst")
    assert "3 passed" in run_pytest(sandbox, "test_jobs.py")


def test_the_guides_script_runs(sandbox):
    write_code(sandbox, "docs/guide/offloading.rst")
    result = sandbox.run(sys.executable, *write_code(sandbox, "docs/guide/where.rst"))
    assert result.stdout == "Ada\n", result.stderr


def test_the_guides_server_packs_an_upload_runs_a_job_and_has_metrics(sandbox):
    write_code(sandbox, "docs/guide/offloading.rst")
    (sandbox.path / "app.py").rename(sandbox.path / "uploads.py")
    for page in ("docs/guide/jobs.rst", "docs/guide/deploying.rst", "docs/guide/watching.rst"):
        write_code(sandbox, page)
    sandbox.write("whole.py", WHOLE_SITE)
    server = Server(sandbox, lambda fd: ("gunicorn", "-b", f"fd://{fd}", "whole:site"))
    url, log = f"http://127.0.0.1:{server.port}", b"GET /\n" * 500_000
    with requests.Session() as client:
        client.trust_env = False
        packed = client.post(f"{url}/uploads/pack", files={"log": log}, timeout=PATIENCE)
        job = client.post(f"{url}/signup", {"address": "ada"}, timeout=PATIENCE).json()["job"]
    assert gzip.decompress(packed.content) == log
    wait_until(lambda: server.get(f"/jobs/{job}").json["status"] == "done")
    metrics = server.get("/metrics").body.decode()
    assert 'gsyncinvoke_up{pool="cpu"} 1.0' in metrics
    assert "gsyncinvoke_dispatchers 1.0" in metrics


def test_the_readmes_job_runs(sandbox):
    write_code(sandbox, "README.rst")
    result = sandbox.run(sys.executable, "-c", WELCOME)
    assert result.stdout == "Welcome, user 3\n", result.stderr


def test_its_gunicorn_configuration_works(sandbox):
    write_code(sandbox, "docs/reference/calls.rst")
    write_code(sandbox, "docs/reference/running.rst")
    sandbox.write("app.py", "from web import app\nimport drivers, web\nweb.sync = drivers.sync")
    assert (
        Server(sandbox, lambda fd: ("gunicorn", "-b", f"fd://{fd}", "app:app")).value("square", 3)
        == 9
    )


def test_its_session_and_its_integrations_work(sandbox):
    write_code(sandbox, "docs/reference/calls.rst")
    result = sandbox.run(sys.executable, "-c", USE_THE_BANK)
    assert result.stdout == "('a1', Decimal('33.3'))\n", result.stderr
    entries = execute(f"sqlite:///{sandbox.path}/bank.db", "SELECT * FROM entries")
    assert entries == [(1, -10), (2, 10)]


def test_its_asyncio_script_runs(sandbox):
    write_code(sandbox, "docs/reference/calls.rst")
    write_code(sandbox, "docs/reference/asyncio.rst")
    result = sandbox.run(sys.executable, "main.py")
    assert result.stdout == "10 rows\n", result.stderr


def test_its_recipes_stop_the_query_and_keep_the_driver(serve, sandbox, url, wide_margin):
    write_code(sandbox, "docs/reference/timeouts.rst")
    dialect = url.split(":")[0].split("+")[0]
    base, error = {
        "sqlite": ("cancelling.SQLite", InvokeTimeout),
        "postgresql": ("cancelling.PostgreSQL", InvokeTimeout),
        "mysql": ("bounded.MariaDB", Exception),
    }[dialect]
    slow = SLOW[dialect][1].replace("30", "1000")
    if dialect == "mysql" and "MariaDB" not in execute(url, "SELECT version()")[0][0]:
        # There, a statement that only sleeps reports no error when it is interrupted.
        base, slow = "bounded.MySQL", "SELECT 1 FROM mysql.user WHERE SLEEP(1000)"
    source = DRIVER.format(url=url, kill_after=1000).replace("(Driver)", f"({base})")
    sandbox.write("real.py", f"import bounded, cancelling\n{source}{LATE_ALARM}")
    sync = serve("real")
    before = sync.invoke().connection()
    if dialect == "mysql":
        with pytest.raises(error, match=r"max_statement_time|exceeded"):
            sync.invoke(BRIEF).query_with_late_alarm(slow)
        is_mariadb = "MariaDB" in base
        limit = "@@max_statement_time" if is_mariadb else "@@max_execution_time / 1000"
        assert 0 < sync.invoke(60).query(f"SELECT {limit}") < 55
    else:
        with pytest.raises(error, match="'query'"):
            sync.invoke(BRIEF).query(slow)
    assert sync.invoke(60).query("SELECT 1") == 1
    assert sync.invoke().connection() == before
