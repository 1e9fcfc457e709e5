"""What the dashboard and the metrics say of a server that is in trouble, and of one that is not."""

import os
import signal

import pytest
from harness import wait_until
from pages import attention, text_of, visitor, words
from werkzeug.test import Client

from gsyncinvoke import PoolBusy
from gsyncinvoke._launcher.readings import read_servers
from gsyncinvoke.web._app import Dashboard
from gsyncinvoke.web._pools import ServerPages

FRAGILE = """
import tools
from gsyncinvoke import Driver, SyncInvoker

class Fragile(Driver):
    def on_worker_start(self, worker):
        if tools.exists("broken"):
            raise ConnectionError("the <database> is down")
        if tools.exists("slow"):
            tools.wait_at("start")

    def hold(self):
        tools.wait_at("gate")

sync = SyncInvoker(Fragile, workers=3, max_waiting=0)
"""
SITE = """
from flask import Flask
from fragile import sync
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from gsyncinvoke.web import dashboard

site = Flask(__name__)
site.add_url_rule("/hold", "hold", lambda: [sync.invoke(600).hold()])
app = DispatcherMiddleware(site, {"/ops": dashboard(sync, authorize=lambda _: "read")})
"""


def test_refusals_and_lost_workers_need_attention(serve, sandbox, gate, background):
    sandbox.write("fragile.py", FRAGILE)
    client = visitor(sync := serve("fragile"))
    assert attention(client.get("/").text) == "Nothing needs attention."

    calls = [background(sync.invoke(600).hold) for _ in range(3)]
    gate.wait_for(3)
    with pytest.raises(PoolBusy):
        sync.invoke().hold()
    assert '"refused": 1' in client.get("/").text
    assert "Fragile has refused callers in the last minute" in attention(client.get("/").text)
    gate.open()
    assert [call.result() for call in calls] == [None] * 3

    broken = sandbox.write("broken", "")
    for worker in sandbox.wait_for_workers("idle", 3)[1:]:
        os.kill(worker["pid"], signal.SIGKILL)
    text = "has lost 2 of its 3 workers. ConnectionError: the <database> is down"
    wait_until(lambda: text in attention(client.get("/").text))
    page = client.get("/pools")
    assert "0 of 3 busy 2 lost" in words(page)
    assert page.text.count('<span class="pill failed">') == 4
    broken.unlink()


def test_a_slow_reload_looks_healthy_and_a_stuck_worker_stays(sandbox, gate, background):
    sandbox.write("fragile.py", FRAGILE)
    sandbox.write("site_app.py", SITE)
    server = sandbox.gunicorn(app="site_app:app")
    pages = ServerPages(lambda: read_servers(str(sandbox.temp)), None)
    alone = Client(Dashboard(pages, None, lambda _: "read"))
    background(server.get, "/hold")
    (stuck,) = gate.wait_for()

    sandbox.write("slow", "")
    server.signal(signal.SIGHUP)
    wait_until(lambda: "reloading" in words(alone.get("/")))
    assert "Nothing needs attention. Fragile 1 of 3 busy" in words(alone.get("/"))

    sandbox.write("start", "")
    row = f"pid {stuck} busy, old code hold"
    wait_until(lambda: row in words(alone.get("/pools")))
    assert row in text_of(server.get("/ops/pools").body.decode())
    wait_until(lambda: "from before a reload has been in hold" in attention(alone.get("/").text))
