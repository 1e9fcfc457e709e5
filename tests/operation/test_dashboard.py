"""The dashboard's pages and guards, as a WSGI application in this process."""

import csv
import html
import io
import re
import threading
from datetime import datetime, timedelta, timezone
from decimal import Decimal
from urllib.parse import quote

import pytest
from pages import attention, button, link, listed, post, visitor, words
from tasking import on_sqlite

import gsyncinvoke.web
from gsyncinvoke import ConfigError, SyncInvoker
from gsyncinvoke.tasks import TaskQueue, _admin
from gsyncinvoke.tasks._db import reports
from gsyncinvoke.tasks._values import to_json
from gsyncinvoke.web import dashboard
from gsyncinvoke.web._app import _ROUTES
from gsyncinvoke.web._items import items_as_csv, preview
from gsyncinvoke.web._page import duration

HOSTILE = "<img src=x onerror=alert(1)>\"'&amp; 北京 {{ 7*7 }}"
PATHS = [
    (method, re.sub("<any.*>", "cancel", re.sub("<int.*?>", "1", path)))
    for method, path, _ in _ROUTES
]


def add_failures(shop, task_id, rows):
    """Items and errors as they are stored, and whether each is in doubt."""
    for number, (item, error, in_doubt) in enumerate(rows):
        shop.sql(
            "INSERT INTO gsyncinvoke_failures (task_id, number, item, error, in_doubt) "
            "VALUES (:task_id, :number, :item, :error, :in_doubt)",
            task_id=task_id,
            number=number,
            item=to_json(item, "item"),
            error=to_json(error, "error"),
            in_doubt=in_doubt,
        )


def test_every_route_passes_authorize(make_shop):
    shop = make_shop()
    task_id = shop.submit()
    client = visitor(SyncInvoker(name="unused"), shop.tasks, access=None)
    for method, path in [*PATHS, ("GET", "/static/live.js"), ("GET", "/nowhere"), ("PUT", "/")]:
        response = client.open(path, method=method)
        assert (response.status_code, response.text) == (403, "You may not see this dashboard.\n")
        assert "default-src 'none'" in response.headers["Content-Security-Policy"]
    assert shop.tasks.get(task_id).status == "pending"


def test_a_reader_is_offered_nothing_and_can_change_nothing(make_shop):
    shop = make_shop()
    shop.tasks.schedule("Count", "0 3 * * *")
    task_id, client = shop.submit(), visitor(shop.tasks, access="read")
    for path in ("/tasks/1", "/schedules"):
        assert "Count" in words(client.get(path))
        assert "<form" not in client.get(path).text
    for path in [path for method, path in PATHS if method == "POST"]:
        assert "not change anything" in words(post(client, path, name="Count"), 403)
    assert [(info.id, info.status) for info in shop.tasks.search()] == [(task_id, "pending")]


@pytest.mark.parametrize(
    ("headers", "form", "status"),
    [
        ({}, {"csrf": ""}, 403),
        ({}, {"csrf": "0" * 32}, 403),
        ({}, {"csrf": "é"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, {}, 403),
        ({"Sec-Fetch-Site": "same-site"}, {}, 403),
        ({"Origin": "http://other.example"}, {}, 403),
        ({"Origin": "http://localhost:81"}, {}, 403),
        ({"Origin": "null"}, {}, 403),
        ({}, {"padding": "x" * 20_000}, 413),
        ({"Origin": "http://localhost"}, {}, 200),
        ({"Origin": "http://shop.example", "X-Forwarded-Host": "shop.example"}, {}, 200),
        ({"Origin": "http://localhost:81", "X-Forwarded-For": "10.0.0.1"}, {}, 200),
        ({"Origin": "http://a.lan:81", "X-Forwarded-Host": "a.lan:82"}, {}, 403),
        ({"Origin": "http://a.lan", "X-Forwarded-Host": "A.lan:80, inner"}, {}, 200),
        ({"Origin": "http://[::1]:81", "X-Forwarded-Host": "[::1]"}, {}, 200),
        ({"Origin": "https://shop.example", "Sec-Fetch-Site": "same-origin"}, {}, 200),
    ],
)
def test_only_the_dashboards_own_page_can_post(make_shop, headers, form, status):
    shop = make_shop()
    task_id = shop.submit()
    assert post(visitor(shop.tasks), "/tasks/1/pause", headers, **form).status_code == status
    assert shop.tasks.get(task_id).status == ("paused" if status == 200 else "pending")


def test_a_get_changes_nothing(make_shop):
    shop = make_shop()
    task_id, client = shop.submit(), visitor(shop.tasks)
    assert client.get("/tasks/1/pause").status_code == 405
    assert "those items run twice" in words(client.get("/tasks/1/cancel"))
    assert client.post("/tasks/1/cancel").status_code == 403
    assert shop.tasks.get(task_id).status == "pending"


def test_wrong_arguments_get_a_message(make_shop):
    tasks = make_shop().tasks
    for sources, authorize, message in [
        ((tasks,), None, "Pass a function"),
        ((), bool, "Pass SyncInvokers"),
        ((tasks, "sync"), bool, "Pass SyncInvokers"),
        ((tasks, TaskQueue()), bool, "one TaskQueue"),
    ]:
        with pytest.raises(ConfigError, match=message):
            dashboard(*sources, authorize=authorize)
    with pytest.raises(ConfigError, match="authorize returned True"):
        visitor(tasks, access=True).get("/")


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/tasks/9", 404),
        (f"/tasks/{10**30}", 404),
        (f"/tasks/{10**30}/failures.csv", 404),
        ("/tasks/0/cancel", 404),
        (f"/tasks/{10**30}/items/0", 404),
        (f"/failures?skip={10**30}", 400),
        ("/tasks?group=x", 400),
        ("/static/..%2F_app.py", 404),
        ("/pools", 404),
        ("/tasks?status=gone", 400),
        ("/tasks?owner=%00", 400),
        ("/tasks?before=x", 400),
        (f"/tasks/1?after={10**30}", 400),
    ],
)
def test_a_wrong_address_gets_an_error_page(make_shop, path, status):
    assert "Go back" in words(visitor(make_shop().tasks).get(path), status)


def test_empty_pages_say_so(make_shop):
    client = visitor(SyncInvoker(name="Absent"), make_shop().tasks)
    for path, text in {
        "/": "No tasks yet",
        "/pools": "Pool 'Absent' is not running",
        "/tasks": "No tasks yet",
        "/tasks?owner=nobody": "No task matches",
        "/failures": "No failures",
        "/schedules": "No schedules",
        "/dispatchers": "No dispatcher is running",
    }.items():
        assert text in words(client.get(path))


@pytest.mark.parametrize("prefix", ["", "/ops", "/a b/ü"])
def test_every_link_stays_under_the_prefix(make_shop, prefix):
    shop = make_shop()
    shop.submit()
    client, base = visitor(shop.tasks), f"http://localhost{prefix}"
    page = client.get("/tasks/1", base_url=base).text
    links = re.findall('(?:href|src|action)="([^"#]+)"', page)
    assert len(links) > 8
    assert all(each.startswith(f"{quote(prefix)}/") for each in links), links
    assert "Overview" in words(client.get("", base_url=base))


def test_search_and_paging(shop):
    for number in range(1, 61):
        shop.tasks.submit("Pair" if number % 10 else "Count", owner=f"shop {number % 2}")
    shop.tasks.cancel(20)
    client = visitor(shop.tasks)
    first = client.get("/tasks")
    assert "pending 59 running 0 paused 0 done 0 failed 0 cancelled 1" in words(first)
    second = client.get(link(first, "page-older"))
    third = client.get(link(second, "page-older"))
    assert listed(first) + listed(second) + listed(third) == list(range(60, 0, -1))
    assert (link(first, "page-newer"), link(third, "page-older")) == (None, None)
    assert listed(client.get(link(third, "page-newer"))) == listed(second)
    assert listed(client.get("/tasks?name=+count&owner=&status=")) == [60, 50, 40, 30, 20, 10]
    assert listed(client.get("/tasks?name=Count&owner=shop+0&status=canceled")) == [20]
    assert listed(client.get("/tasks?name=Count&owner=shop+0&before=40")) == [30, 20, 10]
    for query in ("status=canceled", "name=Count&status=canceled", "owner=shop+0&status=canceled"):
        assert listed(client.get(f"/tasks?{query}")) == [20]
    for query in ("owner=shop+1", "owner=shop+1&queue=default"):
        older = client.get(link(odd := client.get(f"/tasks?{query}"), "page-older"))
        assert listed(older) == [9, 7, 5, 3, 1]
        assert listed(client.get(link(older, "page-newer"))) == listed(odd)


@on_sqlite
def test_steering_a_task(shop):
    task_id, client = shop.submit(n=4, false=[1], segfault=[2]), visitor(shop.tasks)
    assert "because none is running" in words(client.get("/tasks/1"))
    assert "Paused. Running items" in words(post(client, "/tasks/1/pause"))
    assert "Paused. Running items" in words(post(client, "/tasks/1/pause"))
    assert "Retry a task that is done" in words(post(client, "/tasks/1/retry"), 409)
    resume = button(client, client.get("/tasks/1"), "resume")
    assert ["Resumed" in words(resume()) for _ in range(2)] == [True, True]
    shop.dispatcher()
    shop.wait_for(task_id)
    assert "Resumed" in words(resume())
    assert "Cannot pause task 1: it is done" in words(post(client, "/tasks/1/pause"), 409)
    page = words(client.get("/tasks/1"))
    assert "Count #1 done, with failures" in page
    assert "Items 4 Succeeded 2 Failed 2" in page
    assert "1 do() returned False no" in page
    assert page.endswith("may have had its effect")
    assert "Count v1" in words(client.get("/dispatchers"))

    shop.sandbox.write("mended", "")
    assert "Items in doubt are left out" in words(post(client, "/tasks/1/retry"))
    assert shop.wait_for(task_id).fail == 1
    assert 'id="retry"' not in client.get("/tasks/1").text
    assert "safe to retry" in words(post(client, "/tasks/1/retry"), 409)
    assert "may happen twice" in words(client.get("/tasks/1/retry-in-doubt"))
    retry = button(client, client.get("/tasks/1/retry-in-doubt"), "confirm")
    for _ in range(2):
        assert "with the items in doubt" in words(retry())
        shop.wait_for(task_id)
    assert shop.runs(task_id) == {0: 1, 1: 2, 2: 2, 3: 1}


def test_a_job_in_doubt_is_offered_no_plain_retry(make_shop, sandbox):
    shop = make_shop()
    sandbox.write("dying.py", "from jobs import *\n@tasks.job\ndef die():\n    os._exit(1)")
    task_id = int(shop.cli("-A", "dying", "submit", "die").stdout)
    assert "not done, but failed" in shop.cli("-A", "dying", "run", task_id).stderr
    client = visitor(shop.tasks)
    assert re.findall('id="(retry[^"]*)"', client.get("/tasks/1").text) == ["retry-in-doubt"]
    assert "safe to retry" in words(post(client, "/tasks/1/retry"), 409)
    assert "Retry started" in words(post(client, "/tasks/1/retry-in-doubt"))
    assert shop.tasks.get(task_id).status == "pending"


def test_running_a_schedule_now(shop):
    shop.tasks.schedule("Count", "0 3 * * *", {"n": 1}, name=HOSTILE, tz="Asia/Tokyo")
    client = visitor(shop.tasks)
    assert f"{HOSTILE} Count 0 3 * * * Asia/Tokyo when a dispatcher" in words(
        client.get("/schedules")
    )
    assert "Submitted. Count #1" in words(post(client, "/schedules/run", name=HOSTILE))
    assert "Nothing was submitted" in words(post(client, "/schedules/run", name=HOSTILE))
    assert "no such schedule" in words(post(client, "/schedules/run", name="other"), 404)
    assert [info.params for info in shop.tasks.search()] == [{"n": 1}]
    assert "pending Run now" in words(client.get("/schedules"))

    shop.tasks.cancel(1)
    click = button(client, client.get("/schedules"), "run-1")
    assert "Submitted. Count #2" in words(click())
    shop.tasks.cancel(2)
    assert "no second one was. Count #2" in words(click())


def test_users_text_stays_text(shop):
    later = datetime.now(timezone.utc) + timedelta(days=1)
    labels = dict.fromkeys(("owner", "key", "lock"), HOSTILE)
    task_id = shop.tasks.submit("Count", {HOSTILE: "\ud800"}, run_at=later, **labels)
    add_failures(shop, task_id, [(HOSTILE, f"{HOSTILE}\ud800", False), ("x" * 5000, "long", False)])
    client = visitor(shop.tasks)
    for path in ("/", "/tasks", "/tasks/1", f"/tasks?name={quote(HOSTILE)}&owner={quote(HOSTILE)}"):
        response = client.get(path)
        assert "<img src=x" not in response.text
        assert HOSTILE[:30] in html.unescape(response.text)
    assert html.unescape(client.get("/tasks/1").text).count(HOSTILE) == 5
    assert " " + "x" * 300 + "…" in words(client.get("/tasks/1"))
    assert "x" * 5000 in words(client.get("/tasks/1/items/1"))


def test_failed_items_are_paged_and_exported_as_text(shop):
    cells = ["=1+1", "+1", "-1", "@a", "\t=1", " =1", "\r=1"]
    rows = [(cell, cell, True) for cell in cells]
    rows += [(-5, 'a "b",\nc', False), ({"é": Decimal("1.10")}, "北京\0", False)]
    rows += [(number, "no", False) for number in range(30)]
    add_failures(shop, shop.submit(), rows)
    client = visitor(shop.tasks)
    first = client.get("/tasks/1")
    second = client.get(link(first, "page-next"))
    numbers = re.findall(r'id="item-(\d+)"', first.text + second.text)
    assert (numbers, link(second, "page-next")) == (list(map(str, range(39))), None)

    response = client.get("/tasks/1/failures.csv")
    assert "Content-Length" not in response.headers
    assert list(csv.reader(io.StringIO(response.data.decode("utf-8-sig"), newline=""))) == [
        ["item", "error", "in_doubt"],
        *([f"'{cell}", f"'{cell}", "yes"] for cell in cells[:-1]),
        ["'\r'=1", "'\r'=1", "yes"],
        ["-5", 'a "b",\nc', "no"],
        ['{"é": "1.10"}', "北京\\x00", "no"],
        *([str(number), "no", "no"] for number in range(30)),
    ]


@pytest.mark.parametrize(
    ("item", "cell"),
    [
        ("a;=1+1;b", "a;'=1+1;b"),
        ('a; "@b\n-c; d', "a;' \"@b\n'-c; d"),
        *((text, f"'{text}") for text in ("007123", "1.10", "12e3", "3-4", "1,5", "1" * 19)),
        (10**18, f"'{10**18}"),
        *((plain, str(plain)) for plain in (-5, -0.25, Decimal("-1.10"), 10**14, "120", "1.5")),
        ("2030-01-31", "2030-01-31"),
    ],
)
def test_a_spreadsheet_neither_runs_nor_changes_a_cell(item, cell):
    row = reports.ItemRow(0, to_json(item, "item"), to_json(str(item), "error"), False, 0, 0)
    text = b"".join(items_as_csv(lambda after, _: [row] * (after < 0))).decode("utf-8-sig")
    assert list(csv.reader(io.StringIO(text, newline="")))[1][0] == cell
    for cells in csv.reader(io.StringIO(text, newline=""), delimiter=";"):
        assert not any(re.match(r"\s*([=+@]|-\D)", each) for each in cells)


def test_pools_show_while_the_database_is_down(serve, sandbox):
    sync = serve(workers=2)
    sync.invoke().echo(1)
    url = f"postgresql+psycopg2://me:secret@/tasks?host={sandbox.path}"
    client = visitor(sync, TaskQueue(url))
    overview = words(client.get("/"))
    assert "The tasks' database failed" in overview
    assert "of 2 busy" in overview
    assert "secret" not in overview
    assert "echo" in words(client.get("/pools?name=Kit"))
    assert "This page keeps trying" in words(client.get("/tasks"), 503)
    response = post(client, "/tasks/7/pause")
    assert "may or may not have been made" in words(response, 503)
    assert 'href="/tasks/7">Go back' in response.text


def test_a_silent_database_holds_no_page_up(make_shop, monkeypatch):
    tasks, answer = make_shop().tasks, threading.Event()
    monkeypatch.setattr(_admin, "READ_TIMEOUT", 0.01)
    monkeypatch.setattr(_admin.Admin, "read", lambda *_, **__: answer.wait() and 1 / 0)
    client, threads = visitor(tasks), threading.active_count()
    try:
        for _ in range(20):
            assert "did not answer" in words(client.get("/"))
        assert threading.active_count() - threads <= 8
    finally:
        answer.set()


def test_long_values_are_readable_and_keep_a_page_small(shop):
    typed = {"$id": Decimal("1.5"), "at": datetime(2030, 1, 31), "text": "я\\u0041" * 9000}
    rows = [("я" * 200, "😀" * 15_000, False), (typed, "no", False)]
    add_failures(shop, shop.submit(), rows + [(n, "e" * 62_000, False) for n in range(30)])
    page = visitor(shop.tasks).get("/tasks/1")
    assert f" {'я' * 200} {'😀' * 300}… " in words(page)
    assert '{"$id":"1.5","at":"2030-01-31T00:00:00","text":"я\\u0041я' in words(page)
    assert len(page.data) < 30_000


def test_a_value_can_be_cut_anywhere():
    text = 'я"\\ 😀\\u'
    stored = to_json(text, "item")
    for length in range(1, len(stored)):
        shown = preview(stored[:length], 100)
        assert (text.startswith(shown[:-1]), shown[-1]) == (True, "…"), stored[:length]


def test_a_search_forgives_and_explains(shop):
    def found(query):
        return listed(client.get(f"/tasks?{query}"))

    for owner in ("shop-1", "shop-1", "McDonald", "twin", "TWIN"):
        shop.tasks.submit("Count", owner=owner)
    shop.tasks.submit("Pair", key="export-7")
    shop.tasks.cancel(2)
    shop.sql("UPDATE gsyncinvoke_tasks SET status = 'done', ended_at = 1, fail = 1 WHERE id = 3")
    client = visitor(shop.tasks)
    for query in ("owner=Shop-1", "owner=shop-1+", "name=SHOP-1", "key=shop-1"):
        assert found(query) == [2, 1]
    assert (found("owner=mcdonald"), found("owner=TWIN"), found("owner=Twin")) == ([3], [5], [])
    assert found("key=export-7") == found("owner=Export-7") == [6]
    assert found("status=done,+with+failures") == found("status=with+failures") == [3]
    for query in ("key=%234", "owner=+4", "name=task+4"):
        assert client.get(f"/tasks?{query}").location == "/tasks/4"
    assert "No task has the key or id #41" in words(client.get("/tasks?key=%2341"))
    assert "owner shop. Did you mean shop-1?" in words(client.get("/tasks?owner=shop"))
    assert "name Cuont. Did you mean Count?" in words(client.get("/tasks?name=Cuont"))
    page = client.get("/tasks?owner=Shop-1&status=pending")
    assert "pending 1 running 0 paused 0 done 0 failed 0 cancelled 1" in words(page)
    assert 'href="/tasks?status=cancelled&amp;owner=shop-1"' in page.text


def test_cancelling_all_that_match_leaves_later_ones_alone(shop, monkeypatch):
    for owner in ("a", "a", "a", "b"):
        shop.tasks.submit("Count", owner=owner)
    shop.tasks.pause(2)
    shop.tasks.cancel(3)
    client = visitor(shop.tasks)
    assert "Search for a name" in words(client.get("/tasks/cancel-all"), 400)
    assert "Nothing was changed" in words(post(client, "/tasks/cancel-all?owner=a"), 400)
    assert "Cancel 3 tasks?" in words(client.get("/tasks/cancel-all?name=Count"))
    assert "Nothing to cancel" in words(client.get("/tasks/cancel-all?owner=A"))
    page = client.get(link(client.get("/tasks?owner=A"), "cancel-all"))
    assert "Cancel 2 tasks?" in words(page)
    shop.tasks.submit("Count", owner="a")
    cancel = button(client, page, "confirm")
    assert "Cancelled 2 tasks." in words(cancel())
    assert "None of them was left" in words(cancel())
    assert [info.id for info in shop.tasks.search(status="pending")] == [5, 4]
    monkeypatch.setattr("gsyncinvoke.web._search._MOST_CONFIRMED", 0)
    assert "Cancel more than 0 tasks?" in words(client.get("/tasks/cancel-all?owner=a"))


def test_a_missed_tick_is_shown(make_shop):
    shop = make_shop()
    shop.tasks.schedule("Count", "0 3 * * *")
    shop.tasks.cancel(shop.admin.run_schedule("Count")[0])
    client = visitor(shop.tasks)
    page = words(client.get("/schedules"))
    assert ("when a dispatcher runs" in page, "missed" in page) == (True, False)
    shop.sql("UPDATE gsyncinvoke_schedules SET checked_at = checked_at - 3 * 86400000")
    assert "missed a tick 2 d ago" in words(client.get("/schedules"))
    assert "The schedule Count missed a tick" in attention(client.get("/").text)


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(0.0421, "42 ms"), (0.9999, "1.0 s"), (59.7, "1 min"), (3605, "1 h"), (93784, "1 d 2 h")],
)
def test_durations(seconds, text):
    assert duration(seconds) == text


def test_the_public_names():
    assert gsyncinvoke.web.__all__ == ["dashboard"]
