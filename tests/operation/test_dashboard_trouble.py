"""What the dashboard says when real jobs and tasks fail, and how they are run again."""

import inspect
import re
import sys

import pytest
from harness import lines, wait_until
from pages import attention, button, link, listed, post, visitor, words


@pytest.fixture
def orders(make_shop, url):
    sys.modules.pop("jobs", None)
    return make_shop(url, module="orders", job_workers={"default": 2, "slow": 1})


def test_failures_are_grouped_and_retried_together(orders, monkeypatch):
    def wait_for(**counts):
        wait_until(lambda: counts.items() <= shop.tasks.stats().by_status.items())

    shop = orders
    for number in range(30):
        shop.tasks.submit("convert", {"order": {"id": number}}, owner=f"shop-{number % 3}")
    shop.dispatcher()
    wait_for(failed=30)
    # Four newer kinds of failure must not hide the large one.
    shop.tasks.submit("echo_error", {"text": "<b>see task 2</b>"})
    mixed = shop.submit(n=3, **{"raise": [0], "false": [1], "segfault": [2]})
    wait_for(failed=31, done=1)
    client = visitor(shop.tasks)
    assert "30 failures in convert" in attention(client.get("/").text)
    page = client.get("/failures")
    line = inspect.getsourcelines(sys.modules["orders"].rate_of)[1] + 1
    assert f"orders.py:{line} in convert Failures 30 In doubt 0" in words(page)
    assert 'order["currency"]' in words(page)
    assert "<b>see" not in page.text
    assert '<a href="/tasks/2">task 2</a>' in client.get("/tasks/31").text
    groups = {
        words(client.get(f"/tasks?group={key}")).count("convert #"): key
        for key in re.findall(r'id="group-(\d+)"', page.text)
    }
    assert page.text.count('id="group-') == 5

    # They fail again, and the second click leaves them alone.
    retry = button(client, client.get("/tasks/retry-all?owner=shop-1"), "confirm")
    assert "Retry started for 10 tasks" in words(retry())
    wait_for(failed=31)
    assert "None of them was left" in words(retry())
    assert len(lines(shop.sandbox.path / "runs")) == 40

    shop.sandbox.write("mended", "")
    confirm = client.get(link(page, f"retry-{groups[25]}"))
    assert "Retry 30 tasks?" in words(confirm)
    assert "None of these is in doubt" in words(confirm)
    assert "KeyError" not in words(button(client, confirm, "confirm")())
    wait_for(failed=1, done=31)

    assert "bad item 0" in words(client.get(f"/tasks/{mixed}/items/0")).split("Traceback")[2]
    assert listed(client.get("/tasks?status=done,+with+failures")) == [mixed]
    confirm = client.get("/tasks/retry-all?name=Count")
    assert "may happen twice" in words(confirm)
    for name, runs in (("confirm", 1), ("confirm-in-doubt", 2)):
        button(client, client.get("/tasks/retry-all?name=Count"), name)()
        shop.wait_for(mixed)
        assert shop.runs(mixed) == {0: 2, 1: 2, 2: runs}
    monkeypatch.setattr("gsyncinvoke.web._search._MOST_CONFIRMED", 1)
    assert "Retry more than 1 task?" in words(client.get("/tasks/retry-all"))


def test_what_waits_for_a_retry_or_was_never_served(orders, gate):
    shop = orders
    task_id = shop.submit("Patient", n=40, **{"raise": list(range(40))})
    job_id, later = shop.tasks.submit("export"), shop.tasks.submit("call_again")
    shop.dispatcher()
    shop.wait_for(task_id, "paused")
    client, path = visitor(shop.tasks), f"/tasks/{task_id}"
    page = words(client.get(path))
    assert re.search(r"Waiting to retry .* 0 ValueError: bad item 0 in \d+ min after try 1", page)
    assert ("Resume it" in page, "No item has failed" in page) == (True, False)
    assert 'raise ValueError(f"bad item' in words(client.get(f"{path}/items/1"))
    wait_until(lambda: "Jobs of call_again have failed" in attention(client.get("/").text))
    assert "Patient #1 has items that failed" in attention(client.get("/").text)
    assert "Last error Traceback" in words(client.get(f"/tasks/{later}"))
    assert client.get(f"{path}/unserved.csv").status_code == 404

    page = post(client, f"{path}/cancel")
    assert "Never served 40" in words(page)
    assert not re.search("Resume|Waiting to retry", words(page))
    both = page.text + client.get(link(page, "unserved-page-next")).text
    assert re.findall(r'id="item-(\d+)"', both) == list(map(str, range(40)))
    assert client.get(f"{path}/unserved.csv").text.count("\n") == 41
    assert "Patient" not in attention(client.get("/").text)

    wait_until(lambda: "Tries 2 Progress 3 / 4" in words(client.get(f"/tasks/{job_id}")))
    page = client.get("/tasks?queue=slow")
    assert (listed(page), "job in slow 2 tries running 3 / 4" in words(page)) == ([job_id], True)
    assert "default 2 1 0 0 slow 1 0 1 0" in words(client.get("/dispatchers"))


def test_a_schedules_trouble_and_its_newest_parameters(make_shop, sandbox):
    source = "from jobs import *\ntasks.schedule(Count, '0 3 * * *', {'n': 2, 'false': [0, 1]})"
    shop = make_shop()
    shop.tasks.schedule("Count", "0 3 * * *", {"n": 0})
    sandbox.write("deployed.py", source)
    sandbox.env["GSYNCINVOKE_APP"] = "deployed"
    shop.dispatcher()
    wait_until(lambda: shop.admin.now() and shop.sql("SELECT 1 FROM gsyncinvoke_schedules"))
    client = visitor(shop.tasks)
    assert attention(client.get("/").text) == "Nothing needs attention."
    assert re.search(r"UTC in \d+ \w+ never", words(client.get("/schedules")))
    post(client, "/schedules/run", name="Count")
    assert shop.wait_for(1).fail == 2
    assert "done, with failures" in words(client.get("/schedules"))
    assert "done, with failures" in shop.cli("schedules").stdout
    assert "the schedule Count had 2 failed items" in attention(client.get("/").text)

    shop.sql("UPDATE gsyncinvoke_tasks SET status = 'paused', ended_at = NULL")
    shop.sql("UPDATE gsyncinvoke_schedules SET checked_at = checked_at - 86400000")
    shop.dispatcher()
    wait_until(lambda: "1 tick skipped" in words(client.get("/schedules")))
    assert "Count has skipped 1 tick" in attention(client.get("/").text)


def test_the_lock_of_a_cancelled_task_and_the_rate_after_a_pause(make_shop, gate):
    shop = make_shop()
    first = shop.tasks.submit("Count", {"n": 2, "wait": [0]}, lock="a")
    second = shop.tasks.submit("Count", {"n": 100_000, "seconds": 0.01}, lock="a")
    shop.dispatcher()
    gate.wait_for()
    client, path = visitor(shop.tasks), f"/tasks/{second}"
    shop.tasks.cancel(first)
    assert 'href="/tasks/1">task 1</a> has until its running items end' in client.get(path).text
    gate.open()
    wait_until(lambda: shop.tasks.get(second).success)
    assert "lock 'a'" not in words(client.get(path))
    shop.tasks.pause(second)
    shop.wait_for(second, "paused")
    shop.sql("UPDATE gsyncinvoke_tasks SET started_at = started_at - 86400000")
    shop.tasks.resume(second)
    # An average over that day would be below 0.1.
    rate = wait_until(lambda: re.search(r"Rate ([\d.e-]+)/s", words(client.get(path))))
    assert float(rate[1]) > 0.1
    shop.tasks.cancel(second)
