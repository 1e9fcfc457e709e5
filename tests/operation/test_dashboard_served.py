"""The dashboard in real servers: gunicorn, Flask, Django and `gsyncinvoke web`."""

import re
import shutil
import socket
import sys

import pytest
import requests
from databases import make_engine
from harness import CLI, PATIENCE, Server, Site, free_port, need, wait_until
from manual import write_code

from gsyncinvoke.tasks import Task, TaskQueue

NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {}
http {
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .;
    scgi_temp_path .;
    server {
        listen 127.0.0.1:PORT;
        location /bare/ {
            proxy_pass http://127.0.0.1:BACKEND/;
            proxy_set_header Host $host;
            proxy_set_header X-Forwarded-Prefix /bare/;
        }
        location / {
            proxy_pass http://127.0.0.1:BACKEND/;
            proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
            proxy_set_header X-Forwarded-Proto $scheme;
            proxy_set_header X-Forwarded-Host $host;
            proxy_set_header X-Forwarded-Prefix /;
        }
    }
}
"""
FLASK_SITE = """
from flask_ops import app, session
from werkzeug.middleware.proxy_fix import ProxyFix

app.add_url_rule("/login", "login", lambda: session.update(role="admin") or "")
app.wsgi_app = ProxyFix(app.wsgi_app, x_for=1, x_proto=1, x_host=1, x_prefix=1)
"""
DJANGO_SITE = """
import django
from django.conf import settings

def read_forms(view):
    return lambda request: (request.POST.get("language"), view(request))[1]

settings.configure(
    ROOT_URLCONF="urls", SECRET_KEY="test", ALLOWED_HOSTS=["*"],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "site.db"}},
    INSTALLED_APPS=[f"django.contrib.{name}" for name in ("auth", "contenttypes", "sessions")],
    MIDDLEWARE=[
        "django.contrib.sessions.middleware.SessionMiddleware",
        "django.middleware.csrf.CsrfViewMiddleware",
        "django.contrib.auth.middleware.AuthenticationMiddleware",
        "site_app.read_forms",
    ],
)
django.setup()
import urls
from django.contrib.auth import login, models
from django.core import asgi, management, wsgi

def log_in(request):
    management.call_command("migrate", verbosity=0)
    login(request, models.User.objects.create_superuser("ada"))
    return urls.HttpResponse()

urls.urlpatterns.append(urls.re_path("^login$", log_in))
app, asgi_app = wsgi.get_wsgi_application(), asgi.get_asgi_application()
"""


@pytest.fixture
def manual(sandbox):
    for page in (
        "docs/reference/calls.rst",
        "docs/reference/tasks.rst",
        "docs/reference/dashboard.rst",
        "docs/reference/metrics.rst",
    ):
        write_code(sandbox, page)


def start_nginx(sandbox, backend):
    program = need(shutil.which("nginx", path="/usr/sbin:/usr/local/bin"), "needs nginx")
    site = Site(free_port())
    settings = NGINX.replace("PORT", str(site.port)).replace("BACKEND", str(backend.port))
    sandbox.start(program, "-p", sandbox.path, "-c", sandbox.write("nginx.conf", settings))
    wait_until(site.answers)
    return site


@pytest.mark.parametrize(
    ("source", "worker", "app", "prefixes"),
    [
        (FLASK_SITE, "gevent", "app", ["/ops", "/bare/ops"]),
        (DJANGO_SITE, "sync", "app", ["/ops"]),
        (DJANGO_SITE, "uvicorn_worker.UvicornWorker", "asgi_app", ["/ops"]),
    ],
    ids=["flask", "django", "django-asgi"],
)
def test_the_manuals_mounts_behind_nginx(sandbox, manual, session, source, worker, app, prefixes):
    def ask(path, form=None, origin="ops.lan"):
        """As a browser asks a host that is not loopback, on plain HTTP."""
        headers = {"Host": f"ops.lan:{port}", "Origin": f"http://{origin}:{port}"}
        method, url = "POST" if form else "GET", f"http://127.0.0.1:{port}{path}"
        options = {"headers": headers, "allow_redirects": False, "timeout": PATIENCE}
        response = session.request(method, url, data=form, cookies=cookies, **options)
        cookies.update(response.cookies)
        return response

    sandbox.write("site_app.py", source)
    command = ("gunicorn", "-k", worker, f"site_app:{app}", "-b")
    server = Server(sandbox, lambda fd: (*command, f"fd://{fd}"), env={"FLASK_SECRET_KEY": "test"})
    port, cookies = start_nginx(sandbox, server).port, {}
    tasks = TaskQueue(f"sqlite:///{sandbox.path}/tasks.db")
    tasks.register(type("SendCoupon", (Task,), {"items": list, "do": print}))
    assert (ask("/ops/").status_code, ask("/login").status_code) == (403, 200)
    for prefix in prefixes:
        path = f"{prefix}/tasks/{(task_id := tasks.submit('SendCoupon'))}"
        links = re.findall('(?:href|src|action)="([^"#]+)"', ask(path).text)
        assert f"{path}/pause" in links
        assert all(re.fullmatch(f"{prefix}/([^/].*)?", link) for link in links), links
        assert ask(f"{prefix}/static/live.js").headers["Content-Type"].startswith("text/javascript")
        assert ask(f"{path}/failures.csv").text.endswith("in_doubt\r\n")
        assert ask(f"{prefix}/tasks/€").status_code == 404
        form = {"csrf": cookies["gsyncinvoke_csrf"]}
        assert ask(f"{path}/pause", form, origin="other.lan").status_code == 403
        assert "Paused." in ask(ask(f"{path}/pause", form).headers["Location"]).text
        assert tasks.get(task_id).status == "paused"
    tasks._access.close()
    assert server.stop() == 0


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
