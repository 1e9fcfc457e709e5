import contextlib
import gzip
import os
import shutil
import signal
import sqlite3

import pytest
import requests
from harness import EXAMPLE, PATIENCE, Site, free_port, freeze, wait_until
from pages import attention
from tools import BRIEF

GATED_REPORTS = """
import tools
Reports.build = lambda *args, real=Reports.build: tools.wait_at("gate") or real(*args)
Users.find_user = lambda self, n, real=Users.find_user: (
    n == 1 and tools.wait_at("gate") or real(self, n)
)
"""
# 305 users, of whom 6 have no address. The campaign waits at the gate after the first 120.
GATED_CAMPAIGN = """
import tools
SendCoupon.items = lambda self, real=SendCoupon.items: [
    n for n in real(self) if n < 900 or n % 250 == 0
]
SendCoupon.do = lambda self, n, real=SendCoupon.do: (
    n > 300 and tools.wait_at("gate") or real(self, n)
)
"""
# Coupon 1 waits at the gate, 2 fails 120 times, and 3 crashes its worker.
ODD_CAMPAIGNS = """
import tools
SendCoupon.items = lambda self: range(120 if self.params["coupon"] == 2 else 1)
SendCoupon.do = lambda self, n: {
    1: lambda: tools.wait_at("gate"), 3: tools.segfault
}.get(self.params["coupon"], lambda: False)()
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
    script.write_text(script.read_text().replace("BUDGET = 4;", "BUDGET = 60;"))
    yield request.getfixturevalue("server")
    gate.open()


def test_its_own_tests_pass(sandbox, shop_dir):
    result = sandbox.run("pytest", "-q", cwd=shop_dir)
    assert result.returncode == 0, result.stdout


def test_its_routes(server, sandbox, background):
    assert server.get("/users/3").json["id"] == 3
    assert [server.get(f"/users/{n}").status for n in (99999, 10**30)] == [404, 404]
    assert server.get("/users.csv").body.count(b"\n") == 5000
    assert b"GET /users/&lt;int:user_id&gt;" in server.get("/").body
    assert b'gsyncinvoke_up{pool="Reports"} 1.0' in server.get("/metrics").body
    assert b'gsyncinvoke_tasks{status="pending"} 0.0' in server.get("/metrics").body
    with requests.Session() as session:
        session.trust_env = False
        # Werkzeug keeps a small upload in memory, and a large one on disk.
        for content in (b"", b"hello", os.urandom(3_600_000)):
            url, files = f"http://127.0.0.1:{server.port}/compress", {"file": ("я.jpg", content)}
            response = session.post(url, files=files, timeout=PATIENCE)
            assert gzip.decompress(response.content) == content
            assert response.headers["Content-Disposition"].endswith("%D1%8F.jpg.gz")
    assert server.get("/slow", seconds=60, timeout=BRIEF).status == 504
    assert server.get("/campaigns/9").status == 404
    sandbox.wait_for_workers("idle", 5)
    for _ in range(4):
        background(server.get, "/slow", seconds=60, timeout=60)
    wait_until(lambda: any(pool["waiting"] for pool in sandbox.pools()))
    sandbox.wait_for_workers("busy", 3)
    assert [server.get(path).status for path in ("/slow", "/ping", "/users/3")] == [503, 200, 200]
    server.signal(signal.SIGINT)


def test_its_look_ups_and_slow_calls(browser, gated_server, gate, shop_dir):
    def look_up(user_id):
        browser.find("#user-id").clear()
        browser.find("#user-id").send_keys(f"{user_id}\n")

    browser.open(gated_server.port)
    look_up(9007199254740993)
    browser.see("#user", "There is no user 9007199254740993.")

    browser.find("#offload").click()
    browser.see("#offloaded", "Offloaded: the slowest ping took")
    wait_until(lambda: browser.find("#block").get_attribute("aria-disabled") == "false")
    assert b"hash_password" not in gated_server.get("/ops/blocking").body
    browser.find("#block").click()
    browser.see("#blocking", "In the web worker: the slowest ping took")
    source = (shop_dir / "drivers.py").read_text()
    line = source[: source.index("pbkdf2_hmac")].count("\n") + 1
    browser.see("#lines", f"drivers.py:{line}")
    assert f"drivers.py:{line}" in attention(gated_server.get("/ops/").body.decode())
    labels = f'file="{shop_dir}/drivers.py",function="hash_password",line="{line}"'
    assert (
        f"gsyncinvoke_blocking_total{{{labels}}} 1.0" in gated_server.get("/metrics").body.decode()
    )

    browser.find("#flood").click()
    browser.see("#workers", "busy", 3)
    browser.see("#ping", " ms")
    browser.see("#calls .failed", "(3 s): 503 after")
    assert browser.find("#flood").get_attribute("aria-disabled") == "true"
    assert browser.focused().get_attribute("id") == "flood"
    for number in range(6, 16):
        browser.find("#overrun").click()
        browser.see("#calls", f"Call {number} (10 s): 503")
    assert browser.text("#calls .running").count("Call") == 4

    look_up(1)
    gate.wait_for(4)
    look_up(3)
    browser.see("#user", "Dara 3, user3@example.com")
    gate.open()
    browser.see("#calls", "built in 3 s, after a wait for a worker")
    wait_until(lambda: browser.run("return performance.getEntriesByName(`${origin}/users/1`)"))
    assert browser.text("#user") == "Dara 3, user3@example.com"

    browser.check_accessibility()

    (web_worker,) = gated_server.web_workers(1)
    freeze(web_worker)
    browser.see("#ping.failed", "no answer")
    os.kill(web_worker, signal.SIGCONT)
    browser.see("#ping", " ms")
    browser.check_sources(gated_server.port)


def test_its_campaigns_are_told_truly(browser, request, shop_dir, gate):
    def start(coupon):
        return server.get("/campaigns", "POST", coupon=coupon)

    def click():
        wait_until(lambda: browser.find("#campaign").get_attribute("aria-disabled") == "false")
        browser.find("#campaign").click()

    drivers = shop_dir / "drivers.py"
    drivers.write_text(drivers.read_text().replace("retries=5, pause_after=50", "") + ODD_CAMPAIGNS)
    server = request.getfixturevalue("server")
    browser.open(server.port)
    start(1)
    gate.wait_for()
    url = start(2).json["url"]
    wait_until(lambda: server.get(url).json["status"] == "done")
    assert browser.text("#counts").startswith("Coupon 1, running")
    gate.open()
    browser.see("#reasons", "120 failed: do() returned False")
    start(3)
    browser.see("#counts", "0 sent, 1 in doubt and 0 failed")
    browser.see("#reasons", "may have been sent")

    # Only other coupons were sent, so no click asks anything. The first gets no answer.
    browser.driver.execute_cdp_cmd("Network.enable", {})
    browser.driver.execute_cdp_cmd("Network.setBlockedURLs", {"urls": ["*seen=3"]})
    click()
    browser.see("#campaign-problem", "Your click got no answer")
    browser.driver.execute_cdp_cmd("Network.setBlockedURLs", {"urls": []})
    start(7)
    browser.see("#counts", "Coupon 7, done")
    assert not browser.text("#campaign-problem")
    click()
    wait_until(lambda: len(server.get("/campaigns").json) == 5)


def test_its_campaign_survives_a_reload_a_cut_and_a_restart(browser, sandbox, shop_dir, gate):
    drivers = shop_dir / "drivers.py"
    drivers.write_text(drivers.read_text() + GATED_CAMPAIGN)
    port = free_port()
    command = ("gunicorn", "-k", "gevent", "-c", "gsyncinvoke.conf", "-b", f"127.0.0.1:{port}")
    server = sandbox.start(*command, "app:app", cwd=shop_dir)
    wait_until(Site(port).answers)

    def can_send():
        return browser.find("#campaign").get_attribute("aria-disabled") == "false"

    browser.open(port)
    browser.see("#counts", "Not started.")
    browser.find("#campaign").click()
    browser.see("#counts", "running: ")
    gate.wait_for()
    browser.driver.refresh()
    browser.see("#counts", "of 305")
    assert 0 < browser.find("#bar").get_property("position") < 1

    browser.set_offline(True)
    browser.see("#campaign-problem", "The server does not answer.")
    assert not can_send()
    browser.set_offline(False)
    wait_until(lambda: not browser.text("#campaign-problem"))

    server.signal(signal.SIGTERM)
    server.wait_for_output("The dispatcher is stopping")
    gate.open()
    assert server.wait() == 0
    browser.see("#campaign-problem", "The server does not answer.")
    sandbox.start(*command, "app:app", cwd=shop_dir)
    browser.see("#counts", "done: 299 sent and 6 failed, of 305")
    browser.see("#reasons", "6 failed: the user has no email address")
    assert browser.find("#bar").get_property("position") == 1
    with contextlib.closing(sqlite3.connect(shop_dir / "mails.db")) as mails:
        counts = mails.execute("SELECT count(*), count(DISTINCT email) FROM mails").fetchone()
    assert counts == (299, 299)

    wait_until(can_send)
    browser.find("#campaign").click()
    assert "has been sent before. Every user who has it gets a second one" in browser.dismiss()
    # A tab that has not seen the first campaign cannot start a second.
    assert Site(port).get("/campaigns", "POST", seen=0).status == 409
    assert len(Site(port).get("/campaigns").json) == 1
    browser.find("#details").click()
    browser.see("#failures", "the user has no email address", 6)
    assert Site(port).get("/campaigns", "POST", seen=1).json["id"] == 2
