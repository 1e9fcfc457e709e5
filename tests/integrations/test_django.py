import shlex
import shutil

import pytest
import sqlalchemy as sa
from databases import execute
from django_projects import BARE, MANAGE, start_project, succeed
from harness import CLI, ROOT, Site, free_port, wait_until
from manual import write_code

CARRIED = [["de", "Asia/Tokyo"], ["en-us", "UTC"]]
TABLE = "CREATE TABLE shop_row (id integer PRIMARY KEY)"


@pytest.fixture
def project(request, sandbox, copy):
    """As `startproject` makes it, with one application. Returns what adds to its settings."""
    configure = start_project(sandbox)
    copy("projects/django")
    if "no_glue" not in request.node.name:
        configure(BARE)
    configure("INSTALLED_APPS += ['shop']\nROOT_URLCONF = 'shop.urls'")
    execute(f"sqlite:///{sandbox.path}/db.sqlite3", TABLE)
    return configure


@pytest.fixture
def on_postgresql(project, postgresql):
    execute(url := postgresql.new_database(), TABLE)
    # A name that starts with "test" would hide a mistake.
    name = sa.make_url(url).database
    execute(postgresql.url("postgres"), f"ALTER DATABASE {name} RENAME TO real_{name}")
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": f"real_{name}", "USER": "test"}
    project(f"DATABASES['default'] = {database | {'HOST': str(postgresql.home)}}")
    return postgresql.url(f"real_{name}")


def count_rows(sandbox, url=None):
    url = url or f"sqlite:///{sandbox.path}/db.sqlite3"
    return execute(url, "SELECT count(*) FROM shop_row")[0][0]


@pytest.mark.parametrize("config", ["python:gsyncinvoke.conf", "named.py"])
def test_a_new_project_starts_with_no_glue(sandbox, project, config):
    sandbox.write(
        "named.py", "import gsyncinvoke as g\ng.attach(globals(), 'shop.pools', run_tasks=False)"
    )
    (sandbox.path / "manage.py").unlink()
    server = sandbox.gunicorn(app="mysite.wsgi", config=config)
    assert [server.get("/ping").json for _ in range(2)] == [[*CARRIED, 1], [*CARRIED, 2]]


def test_runserver(sandbox, project):
    sandbox.write("mysite/other.py", "from .settings import *\nTIME_ZONE = 'Europe/Oslo'")
    project(
        "import tools; tools.note('settings', __import__('os').environ['DJANGO_SETTINGS_MODULE'])"
    )
    site = Site(free_port())
    runserver = (*MANAGE, "runserver", site.port, "--settings=mysite.other", "--noreload")
    process = sandbox.start(*CLI, "run", "--no-tasks", "-A", "shop.pools", "--", *runserver)
    assert wait_until(site.answers).json == [CARRIED[0], ["en-us", "Europe/Oslo"], 1]
    assert set((sandbox.path / "settings").read_text().split()) == {"mysite.other"}
    process.stop()


def test_with_split_settings_the_workers_have_those_of_the_command(sandbox, project):
    sandbox.write("mysite/production.py", "from .settings import *\nTIME_ZONE = 'Europe/Oslo'")
    asgi = (sandbox.path / "mysite/asgi.py").read_text()
    sandbox.write("mysite/asgi.py", asgi.replace("mysite.settings", "mysite.production"))
    project("import os, tools; tools.note('settings', os.environ['DJANGO_SETTINGS_MODULE'])")
    site = Site(free_port())
    uvicorn = ("uvicorn", "mysite.asgi:application", "--port", site.port)
    process = sandbox.start(*CLI, "run", "--no-tasks", "-A", "shop.pools", "--", *uvicorn)
    assert wait_until(site.answers).json == [CARRIED[0], ["en-us", "Europe/Oslo"], 1]
    assert set((sandbox.path / "settings").read_text().split()) == {"mysite.production"}
    process.stop()


def test_a_caller_with_another_database_or_other_settings_is_refused(sandbox, project):
    project("import os; DATABASES['default']['NAME'] = os.environ.get('DB', 'db.sqlite3')")
    sandbox.write("mysite/other.py", "from .settings import *")
    shell = shlex.join((*MANAGE, "shell", "-c", "from shop.pools import *; sync.invoke(60).add()"))
    both = f"DB=other {shell}; DJANGO_SETTINGS_MODULE=mysite.other {shell}"
    result = sandbox.cli("run", "--no-tasks", "-A", "shop.pools", "--", "sh", "-c", both)
    assert "Give both the same settings" in result.stderr
    assert "Set DJANGO_SETTINGS_MODULE=mysite.other for `gsyncinvoke run`" in result.stderr
    assert count_rows(sandbox) == 0


def test_the_tasks_command_finds_the_settings_or_says_how_to_name_them(sandbox, project):
    succeed(sandbox.cli("tasks", "-A", "shop.pools", "submit", "add"))
    succeed(sandbox.cli("tasks", "-A", "mysite.wsgi", "run", "1"))
    assert count_rows(sandbox) == 1
    (sandbox.path / "manage.py").unlink()
    assert "Set DJANGO_SETTINGS_MODULE=" in sandbox.cli("tasks", "-A", "shop.pools", "list").stderr


def test_a_jobs_query_is_cancelled_at_its_timeout(sandbox, on_postgresql):
    succeed(sandbox.cli("tasks", "-A", "shop.pools", "submit", "hang"))
    assert sandbox.cli("tasks", "-A", "shop.pools", "run", "1").returncode == 1
    assert not execute(on_postgresql, "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'")


def test_tests_reach_the_test_database(sandbox, on_postgresql):
    succeed(sandbox.run(*MANAGE, "test", "shop.checks.Inline", "shop.checks.Served"))
    assert count_rows(sandbox, on_postgresql) == 0


@pytest.mark.parametrize("name", ["InMemory", "NoDatabase", "UnderRun", "RealQueue"])
def test_tests_that_cannot_reach_it_are_told_what_to_do(sandbox, project, name):
    before = (*CLI, "run", "--no-tasks", "-A", "shop.pools", "--") if name == "UnderRun" else ()
    env = {"TASKS": "sqlite:////nowhere/tasks.db"} if name == "RealQueue" else {}
    succeed(sandbox.run(*before, *MANAGE, "test", f"shop.checks.{name}", env=env))
    assert count_rows(sandbox) == 0


@pytest.fixture
def example(sandbox):
    ignore = shutil.ignore_patterns("*.db*", "__pycache__")
    shutil.copytree(ROOT / "examples/django_app", sandbox.path, ignore=ignore, dirs_exist_ok=True)


def test_the_examples_tests_pass(sandbox, example):
    succeed(sandbox.run(*MANAGE, "test"))
    assert list(sandbox.path.glob("*.db*")) == []


def test_the_example_sells_and_raises_prices(sandbox, example):
    succeed(sandbox.run(*MANAGE, "migrate"))
    succeed(sandbox.run(*MANAGE, "restock", "tea"))
    server = sandbox.gunicorn(app="mysite.wsgi")
    assert server.get("/buy/tea", "POST").json == {"sold": True}
    task_id = server.get("/prices", "POST").json["task_id"]
    wait_until(lambda: server.get(f"/prices/{task_id}").json == {"status": "done"})
    assert server.get("/").json["products"] == [{"name": "tea", "price": "1.10", "stock": 9}]


def test_the_manuals_pool_and_its_tests(sandbox, example):
    (sandbox.path / "mysite/urls.py").write_text("urlpatterns = []")
    write_code(sandbox, "docs/reference/django.rst")
    succeed(sandbox.run(*MANAGE, "test"))


def test_the_guide_adds_a_job_and_a_call_to_a_new_project(sandbox):
    start_project(sandbox)(f"{BARE}\nINSTALLED_APPS = ['shop']")
    sandbox.write("shop/__init__.py", "")
    shutil.copy(ROOT / "examples/django_app/shop/models.py", sandbox.path / "shop")
    write_code(sandbox, "docs/guide/django.rst")
    result = sandbox.run(*MANAGE, "test")
    assert (result.returncode, "Ran 4 tests" in result.stderr) == (0, True), result.stderr
