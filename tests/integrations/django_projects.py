"""Making Django projects for the tests."""

import sys
from pathlib import Path

import django
import sqlalchemy as sa

MANAGE = (sys.executable, "manage.py")
# Django's own applications take longer to import than most tests take to run.
BARE = "INSTALLED_APPS = []; MIDDLEWARE = []; TEMPLATES = []"


def succeed(result):
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def start_project(sandbox):
    """Writes what `django-admin startproject mysite .` does. Returns what adds to its settings."""
    from django.template import Context, Engine

    template = Path(django.__file__).parent / "conf/project_template"
    values = Context({"project_name": "mysite", "secret_key": "secret"}, use_l10n=False)
    for source in template.rglob("*-tpl"):
        name = str(source.relative_to(template)).replace("project_name", "mysite")
        text = Engine().from_string(source.read_text()).render(values)
        sandbox.write(name.removesuffix("-tpl"), text)

    def configure(text):
        with (sandbox.path / "mysite/settings.py").open("a") as settings:
            print(text, file=settings)

    return configure


def django_database(url):
    """The entry of DATABASES for one of the tests' URLs."""
    url = sa.make_url(url)
    return {
        "ENGINE": f"django.db.backends.{url.get_backend_name().replace('sqlite', 'sqlite3')}",
        "NAME": url.database,
        "USER": url.username or "",
        "HOST": url.query.get("host") or url.query.get("unix_socket") or "",
    }
