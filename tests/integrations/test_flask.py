import shutil
import sys

import pytest
from databases import execute
from harness import CLI, Site, free_port, lines, wait_until
from manual import write_code

PROD = "shop:create_app('prod')"
PRELUDE = """
import pytest, gsyncinvoke
from gsyncinvoke import ConfigError, serving
from gsyncinvoke.testing import inline
from shop import create_app
from shop.pools import Add, sync, tasks
app = create_app("test")
"""


@pytest.fixture(autouse=True)
def project(copy):
    copy("projects/flask")


def count_rows(sandbox, name):
    return execute(f"sqlite:///{sandbox.path}/{name}.db", "SELECT count(*) FROM row")[0][0]


def run_test(sandbox, body, **env):
    sandbox.write("check.py", PRELUDE + body)
    result = sandbox.run(sys.executable, "check.py", env=env)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("app", [PROD, "wrapped:application"])
def test_workers_have_the_application_that_gunicorn_was_given(sandbox, app):
    sandbox.write(
        "wrapped.py",
        "import shop, werkzeug.middleware.proxy_fix as fix\n"
        "application = fix.ProxyFix(shop.create_app('prod'))",
    )
    # So that no two processes race to create the table.
    execute(f"sqlite:///{sandbox.path}/prod.db", "CREATE TABLE row (id integer PRIMARY KEY)")
    sandbox.write("no_tasks.py", "import gsyncinvoke as g\ng.attach(globals(), run_tasks=False)")
    server = sandbox.gunicorn(app=app, config="no_tasks.py")
    for _ in range(2):
        assert server.get("/ping").json == ["prod", "prod", False, False]
    runs = lines(sandbox.path / "factory")
    assert len(runs) == len(set(runs))
    assert not (sandbox.path / "dev.db").exists()


def test_flask_run_and_its_workers_have_one_application(sandbox):
    site = Site(free_port())
    flask = ("flask", "--app", PROD, "run", "-p", site.port)
    sandbox.start(*CLI, "run", "--no-tasks", "-A", "shop.pools", "--", *flask)
    assert wait_until(site.answers).json[:2] == ["prod", "prod"]


def test_the_tasks_command_takes_a_factory(sandbox):
    for command in (("submit", "Add"), ("run", "1")):
        result = sandbox.cli("tasks", "-A", PROD, *command)
        assert result.returncode == 0, result.stderr
    assert count_rows(sandbox, "prod") == 2


def test_with_no_application_the_error_says_how_to_name_one(sandbox):
    result = sandbox.cli("run", "-A", "shop.pools", "--", "true")
    assert result.returncode == 1
    assert "FLASK_APP=" in result.stderr


def test_inline_uses_the_tests_application(sandbox):
    run_test(
        sandbox,
        """
with inline(sync):
    assert sync.invoke().describe() == ["test", "test", False, False]
    other = create_app("other", TESTING=True)
    assert other.test_client().get("/ping").json == ["other", "test", False, False]
    with pytest.raises(ConfigError, match="app.app_context"):
        sync.invoke().add()
with inline(tasks), app.app_context():
    assert tasks.get(tasks.submit(Add)).success == 2
app.testing = other.testing = False
with pytest.raises(ConfigError, match="Enter inline"), inline(sync):
    pass
""",
        FLASK_APP=PROD,
    )
    assert not (sandbox.path / "prod.db").exists()
    assert count_rows(sandbox, "test") == 2


def test_workers_reach_the_test_database_or_refuse(sandbox):
    run_test(
        sandbox,
        """
def check_refused(module):
    with pytest.raises(ConfigError, match="another database"), serving(module, run_tasks=False):
        pass
check_refused("shop.pools")
check_refused("shop:create_app(TESTING=True)")
app.config["ANY_NAME"] = {"default": "mongodb://127.0.0.1/test"}
check_refused("shop:create_app('test')")
del app.config["ANY_NAME"]
with serving("shop:create_app('test')"):
    sync.invoke(60).add()
    tasks.wait(tasks.submit(Add), 60)
""",
        FLASK_APP=PROD,
    )
    assert [count_rows(sandbox, name) for name in ("prod", "dev", "test")] == [0, 0, 4]


def test_a_test_cannot_use_the_real_queue(sandbox):
    run_test(
        sandbox,
        """
with app.app_context(), pytest.raises(ConfigError, match="may be the real one"):
    tasks.submit(Add)
with pytest.raises(ConfigError, match="run_tasks=False"), serving("shop:create_app('test')"):
    pass
""",
        TASKS="sqlite:////nowhere/latest.db",
    )


def test_workers_that_are_older_than_the_tests_application_refuse(sandbox):
    run_test(
        sandbox,
        """
app.testing = False
with serving("shop.pools"):
    app = create_app("test")
    with pytest.raises(ConfigError, match="another database"):
        sync.invoke(60).add()
    with pytest.raises(ConfigError, match="Build the application first"):
        tasks.submit(Add)
""",
        FLASK_APP=PROD,
    )


def test_only_the_pool_that_has_flask_runs_the_factory(sandbox):
    sandbox.write(
        "two.py",
        """
import os, flask, gsyncinvoke
made = []
class Asked(gsyncinvoke.Driver):
    def applications(self):
        return len(made)
plain = gsyncinvoke.SyncInvoker(Asked, name="plain", workers=1)
with_flask = gsyncinvoke.SyncInvoker(Asked, name="flask", workers=1, integrations=["flask"])
def make():
    made.append(app := flask.Flask(__name__))
    app.get("/")(lambda: [each.invoke(60).applications() for each in (plain, with_flask)])
    return app
""",
    )
    assert sandbox.gunicorn(app="two:make()").get("/").json == [0, 1]


def test_an_application_that_names_no_framework_is_not_loaded_further(sandbox):
    sandbox.write(
        "plain.py",
        "import flask, gsyncinvoke, tools\nsync = gsyncinvoke.SyncInvoker(workers=1)\n"
        "def make():\n  tools.note('factory', 1)\n  return flask.Flask(__name__)",
    )
    assert sandbox.gunicorn(app="plain:make()").get("/").status == 404
    assert lines(sandbox.path / "factory") == ["1"]


def test_the_manuals_application_and_its_tests(sandbox):
    shutil.rmtree(sandbox.path / "shop")
    write_code(sandbox, "docs/reference/flask.rst")
    result = sandbox.run(
        "pytest", "-q", "test_shop.py", env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    )
    assert result.returncode == 0, result.stdout
    assert sandbox.gunicorn(app=PROD).get("/users/1").json == {"name": None}
