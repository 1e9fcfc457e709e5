"""``TaskQueue("django://")``."""

import django
import pytest
import sqlalchemy as sa
from databases import execute, make_engine
from django.db.utils import ConnectionHandler
from django_projects import BARE, MANAGE, django_database, start_project, succeed

from gsyncinvoke.tasks._store.django import url_of

POOL = {"pool": True} if django.VERSION >= (5, 1) else {}


@pytest.fixture
def project(sandbox, copy, url):
    configure = start_project(sandbox)
    copy("projects/django_jobs")
    configure(f"{BARE}\nINSTALLED_APPS = ['shop']\nROOT_URLCONF = 'shop.urls'")
    configure(f"DATABASES['default'] = {django_database(url)}")
    return configure


def test_a_job_commits_or_rolls_back_with_the_views_transaction(sandbox, project, url, background):
    # Not psycopg 3, which yields to the hub. With psycopg2, a wrong yield is a hang.
    project("import sys; sys.modules['psycopg'] = None")
    rows = sa.Table("shop_row", sa.MetaData(), sa.Column("id", sa.Integer, primary_key=True))
    rows.create(make_engine(url))
    execute(url, "INSERT INTO shop_row VALUES (-1)")
    server = sandbox.gunicorn(app="mysite.wsgi")
    replies = [background(server.get, "/order", key=number) for number in range(20)]
    assert [each.result().body for each in replies] == [b"true"] * 20
    assert server.get("/submit_first").body == b"false"
    assert server.get("/by_url", url=url).body == b"true"
    assert server.get("/wakes").body == b"true"
    sweeps, refusal = server.get("/housekeeping").json
    assert sweeps == 0 and "outside transaction.atomic" in refusal
    pages, refusal = server.get("/in_a_transaction").json
    assert pages == [200] * 3 and "Call wait() after" in refusal
    assert server.get("/owners").json == ["by url", "cancelled", "first", "kept", "wakes"]
    # SQLite has one write lock, so there any transaction holds up all jobs.
    if not url.startswith("sqlite"):
        assert server.get("/open_retry", url=url).json == ["failed", [2]]
        assert server.get("/open_pause", url=url).json == "done"


def test_djangos_tests_use_the_test_database_and_can_drop_it(sandbox, project, url):
    succeed(sandbox.run(*MANAGE, "test", "shop.checks"))
    assert sa.inspect(make_engine(url)).get_table_names() == []


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        (
            {
                "ENGINE": "postgresql",
                "USER": "a@b",
                "PASSWORD": "p/:?#",
                "HOST": "::1",
                "PORT": "6",
            },
            "postgresql+psycopg://a%40b:p%2F%3A%3F%23@[::1]:6/shop?client_encoding=UTF8",
        ),
        (
            {
                "ENGINE": "postgresql",
                "HOST": "one,two",
                "OPTIONS": {"sslmode": "require", "assume_role": "an owner", **POOL},
            },
            "postgresql+psycopg:///shop?client_encoding=UTF8&host=one,two&sslmode=require"
            "&options=-c role=an\\ owner",
        ),
        (
            {"ENGINE": "mysql", "HOST": "db", "OPTIONS": {"ssl": {"ca": "/ca"}, "compress": False}},
            "mysql+mysqldb://db/shop?charset=utf8mb4&ssl_ca=/ca",
        ),
        ({"ENGINE": "sqlite3", "NAME": "file:/a%20b/c.db?cache=shared"}, "sqlite:////a b/c.db"),
    ],
)
def test_the_url_has_djangos_options(django_settings, entry, expected):
    database = {"NAME": "shop", **entry, "ENGINE": f"django.db.backends.{entry['ENGINE']}"}
    assert url_of(ConnectionHandler({"default": database})["default"]) == sa.make_url(expected)


@pytest.fixture
def django_settings(monkeypatch):
    from django.conf import UserSettingsHolder, global_settings, settings

    monkeypatch.setitem(vars(settings), "_wrapped", UserSettingsHolder(global_settings))
