"""The dashboard in a real Chromium."""

import signal

import pytest
from browsing import ENTER, TAB
from harness import Site, free_port, load, wait_until

HOSTILE = "<img src=x onerror=alert(1)> " + "long" * 40


@pytest.fixture
def start(sandbox):
    """Starts gunicorn, each time on the same port."""
    sandbox.write("conf.py", "import gsyncinvoke\ngsyncinvoke.attach(globals(), 'operated')")
    site = Site(free_port())

    def start():
        command = ("gunicorn", "-k", "gevent", "-c", "conf.py", "-b", f"127.0.0.1:{site.port}")
        # A browser's open connections would hold a stop up for the whole graceful timeout.
        process = sandbox.start(*command, "--keep-alive", 0, "operated:app")
        wait_until(site.answers)
        return process, site

    return start


def test_every_page_is_accessible_and_loads_nothing_from_elsewhere(browser, make_shop, start):
    shop = make_shop()
    params = {"n": 4, "raise": [1], "segfault": [2], "note": HOSTILE}
    task_id = shop.tasks.submit("Count", params, owner=HOSTILE)
    shop.tasks.pause(shop.submit())
    _, site = start()
    site.value("echo", 1)
    shop.wait_for(task_id)
    sections = "", "pools", "blocking", "tasks", "failures", "schedules", "dispatchers", "no"
    for path in (*sections, "tasks/1", "tasks/1/items/1", "tasks/2/cancel", "tasks/retry-all"):
        browser.open(site.port, f"/ops/{path}")
        browser.check_accessibility()
        browser.check_sources(site.port)


def test_a_task_is_followed_and_steered_by_keyboard(browser, make_shop, start, gate):
    def tab_to(text):
        for _ in range(20):
            browser.press(TAB)
            if browser.focused().text == text:
                return browser.focused()
        raise AssertionError(f"Tab never reaches {text}")

    def succeeded():
        return int(browser.text("#succeeded").replace(",", ""))

    shop = make_shop()
    task_id = shop.submit(n=5000, seconds=0.05)
    server, site = start()
    browser.open(site.port, f"/ops/tasks/{task_id}")
    browser.see("#rate", "/s")
    browser.see("#left", " min")
    button, before = tab_to("Pause"), succeeded()
    wait_until(lambda: succeeded() > before)
    assert browser.focused() == button

    browser.set_offline(True)
    browser.see("#stale", "This page is stale")
    browser.set_offline(False)
    wait_until(lambda: not browser.text("#stale"))
    assert server.stop() == 0
    browser.see("#stale", "The server does not answer.")
    before = shop.tasks.get(task_id).success
    start()
    wait_until(lambda: succeeded() > before)
    assert not browser.text("#stale")

    # The form is from before the restart.
    browser.focused().send_keys(ENTER)
    browser.see("#heading .pill", "paused")
    browser.driver.refresh()
    assert (browser.text("#notice"), browser.text("#heading .pill")) == ("", "paused")
    tab_to("Cancel…").send_keys(ENTER)
    browser.see("main", "those items run twice")
    assert shop.tasks.get(task_id).status == "paused"
    tab_to("Cancel the task").send_keys(ENTER)
    browser.see("#heading .pill", "cancelled")


def test_charts_move_and_survive_a_reload_and_a_search_keeps_its_text(browser, make_shop, start):
    def points():
        return browser.find("tr [data-chart=calls] .line").get_attribute("d") or ""

    shop = make_shop()
    server, site = start()
    with load(site, threads=1):
        browser.open(site.port, "/ops/pools")
        browser.see("figure[data-chart=latency]", " ms")
        wait_until(lambda: points().count(",") >= 3)
    browser.driver.refresh()
    assert points().count(",") >= 3

    browser.open(site.port, "/ops/tasks")
    browser.find("[name=owner]").send_keys("sh")
    for owner in ("shop", "other"):
        shop.tasks.submit("Count", owner=owner)
    browser.see("table", "Count #", 2)
    browser.focused().send_keys("op", ENTER)
    wait_until(lambda: "owner=shop" in browser.driver.current_url)
    browser.see("table", "Count #1")
    assert "Count #2" not in browser.text("table")
    browser.find("[name=owner]").clear()
    browser.find("[name=owner]").send_keys("other", ENTER)
    browser.see("table", "Count #2")
    browser.driver.back()
    browser.see("table", "Count #1")
    wait_until(lambda: browser.find("[name=owner]").get_property("value") == "shop")
    server.signal(signal.SIGINT)
