import sys

import pytest
from harness import ROOT, Server
from manual import write_code
from test_real_drivers import DRIVER, SLOW

# The driver's clock starts at 2 s and loses 10 ms at each look, whatever the machine's speed.
SCRIPTED_CLOCK = """
import gsyncinvoke, itertools
looks = itertools.count()
gsyncinvoke.Request.remaining = Database.left = lambda _: max(0, 2 - next(looks) / 100)
"""
LIMIT_IN_MS = {
    "postgresql": "SELECT setting::int FROM pg_settings WHERE name = 'statement_timeout'",
    "mysql": "SELECT round(@@max_statement_time * 1000)",
}


def test_it_builds_without_warnings(sandbox):
    result = sandbox.run("sphinx-build", "-W", "-q", ROOT / "docs", "html")
    assert result.returncode == 0, result.stderr


def test_every_page_with_code_is_named_by_a_test(sandbox):
    tests = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    pages = [path.name for path in ROOT.glob("docs/*.rst") if write_code(sandbox, path)]
    assert pages
    assert [page for page in pages if f"docs/{page}" not in tests] == []


@pytest.mark.parametrize(
    ("page", "output"),
    [
        ("docs/calls.rst", ""),
        ("docs/tasks.rst", "from shop-1 to user 20"),
        ("docs/recipes.rst", "['a1b2'] charging 500"),
    ],
)
def test_a_pages_script_runs(sandbox, page, output):
    write_code(sandbox, page)
    result = sandbox.run(sys.executable, "main.py")
    assert result.returncode == 0, result.stderr
    assert output in result.stdout + result.stderr


def test_its_tests_pass(sandbox):
    write_code(sandbox, "docs/calls.rst")
    result = sandbox.run("pytest", "-q", *write_code(sandbox, "docs/testing.rst"))
    assert result.returncode == 0, result.stdout


def test_its_gunicorn_configuration_works(sandbox):
    write_code(sandbox, "docs/calls.rst")
    write_code(sandbox, "docs/running.rst")
    sandbox.write("app.py", "from web import app\nimport drivers, web\nweb.sync = drivers.sync")
    assert (
        Server(sandbox, lambda fd: ("gunicorn", "-b", f"fd://{fd}", "app:app")).value("square", 3)
        == 9
    )


def test_its_statement_timeouts_stop_the_query_in_time(serve, sandbox, url):
    write_code(sandbox, "docs/timeouts.rst")
    dialect = url.split(":")[0].split("+")[0]
    base, words = {
        "sqlite": ("SQLite", "interrupted"),
        "postgresql": ("PostgreSQL", "statement timeout"),
        "mysql": ("MariaDB", "max_statement_time"),
    }[dialect]
    source = DRIVER.format(url=url, kill_after=1).replace("(Driver)", f"(bounded.{base})")
    sandbox.write("real.py", f"import bounded\n{source}{SCRIPTED_CLOCK}")
    sync = serve("real")
    if dialect in LIMIT_IN_MS:
        assert sync.invoke().query(LIMIT_IN_MS[dialect]) == 1800
    with pytest.raises(Exception, match=words):
        sync.invoke(60).query(SLOW[dialect][1])
    assert sync.invoke().left() > 0
