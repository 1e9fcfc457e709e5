"""``gsyncinvoke.django.Backend``."""

import json

import pytest
import sqlalchemy as sa
from databases import make_engine
from django_projects import BARE, MANAGE, django_database, start_project, succeed
from manual import write_code

OURS = {"BACKEND": "gsyncinvoke.django.Backend"}


@pytest.fixture
def project(sandbox, copy):
    copy("projects/django_backend")
    return start_project(sandbox)


def test_a_new_project_needs_only_the_setting(sandbox, project, url, background):
    project(
        f"INSTALLED_APPS += ['shop']\nROOT_URLCONF = 'shop.urls'\nTASKS = {{'default': {OURS}}}"
    )
    project(f"DATABASES['default'] = {django_database(url)}")
    rows = sa.Table("shop_row", sa.MetaData(), sa.Column("id", sa.Integer, primary_key=True))
    rows.create(make_engine(url))
    server = sandbox.gunicorn(app="mysite.wsgi")
    replies = [background(server.get, "/order") for _ in range(20)]
    assert [each.result().body for each in replies] == [b"true"] * 20
    listed = json.loads(succeed(sandbox.cli("tasks", "list", "--json", "--limit", "100")))
    assert [(each["name"], each["status"]) for each in listed] == [
        ("shop.tasks.finds", "done")
    ] * 20


def test_it_is_found_beside_a_pool_that_knows_nothing_of_django(sandbox, project):
    project(f"{BARE}\nINSTALLED_APPS = ['shop']\nROOT_URLCONF = 'shop.urls'")
    project(f"TASKS = {{'default': {OURS}}}")
    succeed(sandbox.run(*MANAGE, "migrate", "--run-syncdb"))
    sandbox.write("plain.py", "import gsyncinvoke\nsync = gsyncinvoke.SyncInvoker(workers=1)")
    sandbox.write("named.py", "import gsyncinvoke\ngsyncinvoke.attach(globals(), 'plain')")
    assert sandbox.gunicorn(app="mysite.wsgi", config="named.py").get("/order").body == b"true"


def test_results_errors_signals_and_late_names(sandbox, project):
    project(f"{BARE}\nINSTALLED_APPS = ['shop']\nROOT_URLCONF = 'shop.urls'")
    project("DATABASES['default']['TEST'] = {'NAME': 'test.sqlite3'}")
    options = "{'job_workers': 1, 'retries': 1, 'retry_delay': 0, 'retry_on': OSError}"
    project(
        f"TASKS = {{'default': {OURS} | {{'QUEUES': ['default', 'slow'], 'OPTIONS': {options}}}}}"
    )
    succeed(sandbox.run(*MANAGE, "test", "shop.checks"))
    assert list(sandbox.path.glob("*.sqlite3*")) == []


def test_the_manuals_settings_and_task(sandbox, project):
    write_code(sandbox, "docs/reference/django-jobs.rst")
    project(f"{BARE}\nROOT_URLCONF = None\nfrom .task_settings import TASKS")
    enqueue = "from shop.reports import report; print(report.enqueue(2030).id)"
    job_id = succeed(sandbox.run(*MANAGE, "shell", "-v", "0", "-c", enqueue)).strip()
    succeed(sandbox.cli("tasks", "run", job_id))
    assert "2030, at attempt 1" in succeed(sandbox.cli("tasks", "show", job_id))
