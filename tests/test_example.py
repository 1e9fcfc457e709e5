import os
import shutil
import signal

import pytest
from harness import EXAMPLE, need, wait_until
from selenium import webdriver

CHROMIUM_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --disable-dev-shm-usage"
)


@pytest.fixture
def shop_dir(sandbox):
    ignore = shutil.ignore_patterns("*.db*", "__pycache__")
    return shutil.copytree(EXAMPLE, sandbox.path / "shop", ignore=ignore)


@pytest.fixture
def server(sandbox, shop_dir):
    return sandbox.gunicorn(app="app:app", config="gsyncinvoke.conf", cwd=shop_dir)


@pytest.fixture
def browser():
    remedy = "needs a browser: apt-get install chromium chromium-driver"
    options = webdriver.ChromeOptions()
    options.binary_location = need(shutil.which("chromium"), remedy)
    for flag in CHROMIUM_FLAGS.split() + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    service = webdriver.ChromeService(need(shutil.which("chromedriver"), remedy))
    with webdriver.Chrome(options, service) as driver:
        yield driver


def test_its_own_tests_pass(sandbox, shop_dir):
    result = sandbox.run("pytest", "-q", cwd=shop_dir)
    assert result.returncode == 0, result.stdout


def test_its_routes(server, sandbox, background):
    assert server.get("/users/3").json["id"] == 3
    assert [server.get(f"/users/{n}").status for n in (99999, 10**30)] == [404, 404]
    assert server.get("/users.csv").body.count(b"\n") == 5000
    assert b"GET /users/&lt;int:user_id&gt;" in server.get("/").body
    assert b'gsyncinvoke_up{pool="Reports"} 1.0' in server.get("/metrics").body
    assert server.get("/slow", seconds=5, timeout=0.2).status == 504
    assert server.get("/campaigns/9").status == 404
    for _ in range(4):
        background(server.get, "/slow", seconds=60, timeout=60)
    wait_until(lambda: any(pool["waiting"] for pool in sandbox.pools()))
    sandbox.wait_for_workers("busy", 3)
    assert [server.get(path).status for path in ("/slow", "/ping", "/users/3")] == [503, 200, 200]
    server.signal(signal.SIGINT)


def test_its_page(browser, server):
    def element(name):
        return browser.find_element("id", name)

    def see(name, text, count=1):
        wait_until(lambda: element(name).text.count(text) >= count, f"{text!r} in #{name}")

    browser.get(f"http://127.0.0.1:{server.port}/")
    element("lookup").find_element("tag name", "button").click()
    see("user", "Dara 3, user3@example.com")
    element("flood").click()
    see("workers", "busy", 3)
    see("ping", " ms")
    see("calls", "503")
    see("calls", "built in 3 s", 3)
    element("campaign").click()
    see("counts", "done: 1673 sent and 6 failed, of 1679")
    assert element("bar").get_property("position") == 1
    fetched = browser.execute_script("return performance.getEntries().map(each => each.name)")
    assert all(f":{server.port}/" in name for name in fetched if "://" in name)
