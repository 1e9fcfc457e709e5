import os
import shutil
import signal

import pytest
from harness import EXAMPLE, need, wait_until
from selenium import webdriver
from tools import BRIEF

CHROMIUM_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --disable-dev-shm-usage"
)

GATED_REPORTS = """
import tools
Reports.build = lambda *args, real=Reports.build: tools.wait_at("gate") or real(*args)
"""


@pytest.fixture
def shop_dir(sandbox):
    ignore = shutil.ignore_patterns("*.db*", "__pycache__")
    return shutil.copytree(EXAMPLE, sandbox.path / "shop", ignore=ignore)


@pytest.fixture
def server(sandbox, shop_dir):
    return sandbox.gunicorn(app="app:app", config="gsyncinvoke.conf", cwd=shop_dir)


@pytest.fixture
def gated_server(request, shop_dir, gate):
    """Its slow calls last until the gate opens, so that a slow browser cannot miss them."""
    drivers, (script,) = shop_dir / "drivers.py", shop_dir.glob("static/*.js")
    drivers.write_text(drivers.read_text() + GATED_REPORTS)
    script.write_text(script.read_text().replace("&timeout=4`", "&timeout=60`"))
    yield request.getfixturevalue("server")
    gate.open()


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
    assert server.get("/slow", seconds=60, timeout=BRIEF).status == 504
    assert server.get("/campaigns/9").status == 404
    sandbox.wait_for_workers("idle", 5)
    for _ in range(4):
        background(server.get, "/slow", seconds=60, timeout=60)
    wait_until(lambda: any(pool["waiting"] for pool in sandbox.pools()))
    sandbox.wait_for_workers("busy", 3)
    assert [server.get(path).status for path in ("/slow", "/ping", "/users/3")] == [503, 200, 200]
    server.signal(signal.SIGINT)


def test_its_page(browser, gated_server, gate):
    def element(name):
        return browser.find_element("id", name)

    def see(name, text, count=1):
        wait_until(lambda: element(name).text.count(text) >= count, f"{text!r} in #{name}")

    browser.get(f"http://127.0.0.1:{gated_server.port}/")
    element("lookup").find_element("tag name", "button").click()
    see("user", "Dara 3, user3@example.com")
    element("flood").click()
    see("workers", "busy", 3)
    see("ping", " ms")
    see("calls", "503")
    gate.open()
    see("calls", "built in 3 s", 3)
    element("campaign").click()
    see("counts", "done: 1673 sent and 6 failed, of 1679")
    assert element("bar").get_property("position") == 1
    fetched = browser.execute_script("return performance.getEntries().map(each => each.name)")
    assert all(f":{gated_server.port}/" in name for name in fetched if "://" in name)
