"""The dashboard in real servers: gunicorn, Flask, Django and `gsyncinvoke web`."""

import re
import socket
import sys

import pytest
import requests
from databases import make_engine
from harness import CLI, PATIENCE, wait_until
from manual import write_code

FLASK_VISITS = """
from flask_ops import app, tasks

client = app.test_client()
assert client.get("/ops/").status_code == 403
with client.session_transaction() as session:
    session["role"] = "admin"
"""
DJANGO_VISITS = """
import django
from django.conf import settings

settings.configure(
    ROOT_URLCONF="urls", SECRET_KEY="test", ALLOWED_HOSTS=["testserver"],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "site.db"}},
    INSTALLED_APPS=[f"django.contrib.{name}" for name in ("auth", "contenttypes", "sessions")],
    MIDDLEWARE=[
        "django.contrib.sessions.middleware.SessionMiddleware",
        "django.middleware.csrf.CsrfViewMiddleware",
        "django.contrib.auth.middleware.AuthenticationMiddleware",
    ],
)
django.setup()
from django.contrib.auth.models import User
from django.core.management import call_command
from jobs import tasks
from django.core.wsgi import get_wsgi_application
from django.test import Client as Login
from werkzeug.test import Client

call_command("migrate", verbosity=0)
settings.ALLOWED_HOSTS.append("localhost")
client = Client(get_wsgi_application())
assert client.get("/ops/").status_code == 403
login = Login()
login.force_login(User.objects.create_superuser("ada"))
client.set_cookie("sessionid", login.cookies["sessionid"].value)
"""
THEN_PAUSE = """
task_id = tasks.submit("SendCoupon")
assert 'action="/ops/tasks/1/pause"' in client.get("/ops/tasks/1").text
assert client.get("/ops/static/live.js").mimetype == "text/javascript"
assert client.get("/ops/tasks/1/failures.csv").text.endswith("in_doubt\\r\\n")
assert client.get("/ops/tasks/€").status_code == 404
form = {"csrf": client.get_cookie("gsyncinvoke_csrf").value}
assert "Paused." in client.post("/ops/tasks/1/pause", data=form, follow_redirects=True).text
assert tasks.get(task_id).status == "paused"
"""


@pytest.fixture
def manual(sandbox):
    for page in ("docs/calls.rst", "docs/tasks.rst", "docs/dashboard.rst"):
        write_code(sandbox, page)


@pytest.mark.parametrize("visits", [FLASK_VISITS, DJANGO_VISITS], ids=["flask", "django"])
def test_the_manuals_mounts(sandbox, manual, visits):
    script = sandbox.write("visit.py", visits + THEN_PAUSE)
    result = sandbox.run(sys.executable, script, env={"FLASK_SECRET_KEY": "test"})
    assert result.returncode == 0, result.stderr


def test_the_manuals_metrics(sandbox, manual):
    result = sandbox.run(sys.executable, "main.py")
    assert 'gsyncinvoke_tasks{status="pending"} 1.0' in result.stdout, result.stderr


def test_pools_alone_need_no_sqlalchemy_and_a_missing_extra_is_named(sandbox):
    program = """
import sys
sys.modules[sys.argv[1]] = None
import gsyncinvoke.metrics, kit
from gsyncinvoke.web import dashboard
from werkzeug.test import Client
print(Client(dashboard(kit.sync, authorize=lambda _: "read")).get("/").status)
"""
    assert sandbox.run(sys.executable, "-c", program, "sqlalchemy").stdout == "200 OK\n"
    assert '".[web]"' in sandbox.run(sys.executable, "-c", program, "jinja2").stderr


def test_a_page_that_waits_for_the_database_does_not_block_the_hub(
    make_shop, postgresql, sandbox, background
):
    shop = make_shop(url := postgresql.new_database())
    shop.submit()
    sandbox.write("conf.py", "import gsyncinvoke\ngsyncinvoke.attach(globals(), 'kit')")
    server = sandbox.gunicorn(app="operated:app", config="conf.py")
    wait_until(lambda: server.get("/ops/tasks").status == 200)
    with make_engine(url).begin() as connection:
        connection.exec_driver_sql("LOCK TABLE gsyncinvoke_tasks")
        page = background(server.get, "/ops/tasks")
        wait_until(lambda: shop.sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
        assert server.value("echo", 1) == 1
        assert b"echo" in server.get("/ops/pools").body
        assert (page.result().status, b"did not answer" in page.result().body) == (503, True)
    wait_until(lambda: server.get("/ops/tasks").status == 200)


@pytest.fixture
def session():
    with requests.Session() as session:
        session.trust_env = False
        yield session


def start_web(sandbox, *options, **env):
    process = sandbox.start(*CLI, "web", "--port", 0, "--temp-dir", sandbox.temp, *options, env=env)
    found = wait_until(lambda: re.search(r"(http://\S+)\?token=(\S+)\n", process.output))
    return process, *found.groups()


def test_the_command_needs_its_token_and_its_own_host(make_shop, sandbox, session):
    def get(path="", **options):
        return session.get(base + path, timeout=PATIENCE, **options)

    shop = make_shop()
    task_id = shop.submit()
    process, base, token = start_web(sandbox, "-A", "jobs", "-A", "kit")
    assert base.startswith("http://127.0.0.1:")
    for path in ("", "static/live.js", "tasks/1", "?token=", "?token=é", f"?token={token}x"):
        assert get(path).status_code == 403
    for host in ("shop.example", "localhost.shop.example:80", "127.0.0.1:80@shop.example"):
        assert get(f"?token={token}", headers={"Host": host}).status_code == 403
    assert "No server of this user runs this pool" in get(f"?token={token}").text
    assert get(headers={"Host": "shop.example"}, cookies=dict(session.cookies)).status_code == 403

    form = {"csrf": session.cookies["gsyncinvoke_csrf"]}
    assert "Paused." in session.post(f"{base}tasks/1/pause", form, timeout=PATIENCE).text
    assert shop.tasks.get(task_id).status == "paused"
    server = sandbox.gunicorn()
    assert server.value("echo", 1) == 1
    wait_until(lambda: "<code>echo</code>" in get("pools").text)
    assert f"server {server.pid}" in get("pools").text
    assert process.output.count(token) == 1


def test_the_command_can_be_read_only_with_a_fixed_token(make_shop, sandbox, session):
    make_shop().submit()
    _, base, token = start_web(sandbox, "--read-only", GSYNCINVOKE_WEB_TOKEN="0123456789abcdef")
    assert token == "0123456789abcdef"
    page = session.get(f"{base}tasks/1?token={token}", timeout=PATIENCE).text
    assert ("Count" in page, "<form" in page) == (True, False)


def test_the_commands_mistakes_get_a_message(sandbox):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = sandbox.cli("web", "-A", "kit", "--port", taken.getsockname()[1])
    assert "Choose another with --port" in result.stderr
    assert "made no SyncInvoker" in sandbox.cli("web", "-A", "json").stderr
    assert "too short" in sandbox.cli("web", "-A", "kit", env={"GSYNCINVOKE_WEB_TOKEN": "a"}).stderr
