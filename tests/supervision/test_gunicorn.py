"""Calls from gunicorn's web workers, and the ways of starting it."""

import json
import os
import pwd
import shutil
import signal
import socket
import sys
import sysconfig
from concurrent.futures import wait

import psutil
import pytest
from harness import APPS, ROOT, Server, lines, need, wait_until

from gsyncinvoke import PoolUnavailable, connect

ATTACH = "import gsyncinvoke\ngsyncinvoke.attach(globals(), 'kit')\n"
PATCH = "from gevent import monkey\nmonkey.patch_all()\n"


def assert_works(server):
    """A call, the alarm and a crash."""
    assert server.value("echo", "é") == "é"
    assert server.call("time_out")["error"] == "InvokeTimeout"
    assert server.call("crash")["error"] == "WorkerLost"
    assert server.value("echo", 2) == 2


@pytest.mark.quick
def test_a_quick_route_answers_while_every_worker_blocks(sandbox, gate, background):
    server = sandbox.gunicorn()
    calls = [background(server.value, "block_in_c", gate.path) for _ in range(5)]
    gate.wait_for(2)
    sandbox.wait_for_waiting(3)
    assert server.get("/ping").status == 200
    assert not any(call.done() for call in calls)
    gate.open()
    assert [call.result() for call in calls] == [None] * 5


def test_without_the_library_the_quick_route_stalls(sandbox, gate, background):
    server = sandbox.gunicorn()
    background(server.get, "/unaided", gate=gate.path)
    gate.wait_for()
    ping = background(server.get, "/ping")
    assert not wait([ping], timeout=1).done
    gate.open()
    assert ping.result().status == 200


@pytest.mark.parametrize("kind", [("gevent",), ("sync",), ("gthread", "--threads", "4")])
def test_web_workers_never_share_a_slot(sandbox, background, kind):
    server = sandbox.gunicorn("-w", "4", "-k", *kind)
    web_workers = set()
    while len(web_workers) < 3:
        replies = [background(server.call, "alone", token) for token in range(200)]
        assert [reply.result()["value"] for reply in replies] == list(range(200))
        web_workers |= {reply.result()["web"] for reply in replies}
    assert_works(server)


@pytest.mark.parametrize("preload", [(), ("--preload",)])
@pytest.mark.parametrize("patched", ["nothing", "application", "configuration"])
def test_preloading_and_patching(sandbox, preload, patched):
    sandbox.write("main.py", (PATCH if patched == "application" else "") + "from web import *")
    attach = ATTACH.replace(", 'kit'", "")
    sandbox.write("conf.py", (PATCH if patched == "configuration" else "") + attach)
    server = sandbox.gunicorn(*preload, app="main:create_app()", config="conf.py")
    assert_works(server)
    assert server.stop() == 0
    assert sandbox.leftovers() == []
    assert "Traceback" not in server.output


@pytest.mark.parametrize("option", ["--chdir", "--pythonpath"])
def test_gunicorns_path_and_environment_reach_the_workers(sandbox, option):
    shutil.copytree(APPS, sandbox.path / "site")
    server = sandbox.gunicorn(option, "site", "--env", "COLOUR=green", env={"PYTHONPATH": ""})
    assert server.value("getenv", "COLOUR") == "green"
    assert_works(server)


def test_daemon(sandbox):
    _, site = sandbox.gunicorn_on_a_port("--daemon", "--pid", "pid", "web:app")
    try:
        assert_works(site)
    finally:
        psutil.Process(int(lines(sandbox.path / "pid")[0])).terminate()


def test_the_master_stays_clean_and_the_users_hooks_run(sandbox):
    hooks = """
import sys, threading, tools
def on_starting(server):
    tools.note("hooks", "on_starting")
def pre_fork(server, worker):
    ours = [each.name for each in threading.enumerate() if "ontrol" not in each.name]
    tools.note("hooks", ("kit" in sys.modules, "cloudpickle" in sys.modules, ours))
{attach}
def post_fork(server, worker):
    tools.note("hooks", "post_fork, below")
"""
    sandbox.write("conf.py", hooks.format(attach=ATTACH))
    assert sandbox.gunicorn(config="conf.py").value("echo", 1) == 1
    master = "(False, False, ['MainThread'])"
    assert lines(sandbox.path / "hooks") == ["on_starting", master, "post_fork, below"]


@pytest.mark.parametrize(
    ("configuration", "words"),
    [
        (ATTACH * 2, "attach() was called twice"),
        (ATTACH.replace("kit", "json"), "no SyncInvoker and no TaskQueue"),
        (ATTACH.replace("kit", "kit.py"), "There is no module 'kit.py'"),
        (ATTACH.replace("globals(), ", ""), "attach(globals(), 'drivers')"),
        (ATTACH.replace("'kit'", "temp_dir='/nowhere'"), "temp_dir="),
        (ATTACH.replace("'kit'", "temp_dir='x' * 100"), "too long for sockets"),
    ],
)
def test_a_bad_configuration_stops_the_server(sandbox, configuration, words):
    sandbox.write("conf.py", configuration)
    server = sandbox.gunicorn(config="conf.py")
    assert server.wait() != 0
    assert words in server.output


def test_no_call_comes_before_a_slow_start_has_ended(sandbox, gate, background):
    sandbox.write("slow-start", "")
    server = sandbox.gunicorn()
    early = background(server.value, "echo", 1)
    gate.wait_for(2)
    assert not wait([early], timeout=0.5).done
    assert "Booting worker" not in server.output
    assert sandbox.cli("status").returncode == 1
    gate.open()
    assert early.result() == 1


def test_a_start_hook_that_raises_stops_the_server(sandbox):
    sandbox.write("broken", "")
    server = sandbox.gunicorn()
    assert server.wait() != 0
    assert "in on_worker_start" in server.output
    assert "RuntimeError: the database is down" in server.output
    assert sandbox.leftovers() == []


@pytest.mark.quick
def test_the_ready_made_configuration_survives_a_timeout_and_a_crash(sandbox):
    server = sandbox.gunicorn(config="python:gsyncinvoke.conf")
    assert_works(server)
    assert server.stop() == 0
    assert sandbox.leftovers() == []


def test_two_servers_keep_to_their_own_pools(sandbox):
    first, second = (sandbox.gunicorn(env={"WHO": who}) for who in "ab")
    assert (first.value("getenv", "WHO"), second.value("getenv", "WHO")) == ("a", "b")
    assert {pool["server_pid"] for pool in sandbox.pools()} == {first.pid, second.pid}
    first.stop()
    assert second.value("getenv", "WHO") == "b"


def test_an_odd_temporary_directory_and_no_home(sandbox):
    (odd := sandbox.path / "é 'x").mkdir()
    server = sandbox.gunicorn(env={"TMPDIR": str(odd), "HOME": "/proc/none"}, cwd="/proc")
    assert_works(server)
    pools = json.loads(sandbox.cli("status", "--json").stdout)["pools"]
    assert server.pid in [pool["server_pid"] for pool in pools]
    server.stop()
    assert list(odd.iterdir()) == []


def test_a_cleaned_temporary_directory_names_the_setting_and_hup_mends_it(sandbox):
    server = sandbox.gunicorn()
    server.get("/ping")
    shutil.rmtree(next(sandbox.temp.glob("gsyncinvoke.*")))
    reply = server.call("echo", 1, timeout=1000)
    assert reply["error"] == "PoolUnavailable"
    assert "temp_dir" in reply["message"]
    server.signal(signal.SIGHUP)
    wait_until(lambda: server.call("echo", 1).get("value") == 1)


def test_workers_run_as_the_web_workers_user(sandbox):
    need(os.geteuid() == 0, "needs root, to start gunicorn with --user")
    nobody = pwd.getpwnam("nobody")
    sandbox.path.chmod(0o777)
    sandbox.temp.chmod(0o1777)
    # This Python may be installed where nobody cannot read.
    home, paths = sandbox.path / "python", sysconfig.get_paths()
    library = home / "lib" / os.path.basename(paths["stdlib"])
    skipped = shutil.ignore_patterns("site-packages", "test", "config-*", "*.opt-?.pyc", "idlelib")
    shutil.copytree(paths["stdlib"], library, ignore=skipped)
    sandbox.write(
        "main.py", "import os, tools\ntools.note('users', os.getuid())\nfrom web import *"
    )
    env = {"PYTHONHOME": str(home), "PYTHONPATH": f"{APPS}:{ROOT}:{paths['purelib']}"}
    server = sandbox.gunicorn("--user", "nobody", "--group", nobody.pw_gid, app="main:app", env=env)
    assert server.value("user") == [nobody.pw_uid, nobody.pw_gid]
    assert_works(server)
    assert set(lines(sandbox.path / "users")) == {str(nobody.pw_uid)}
    assert {each.uids().real for each in sandbox.processes("gsyncinvoke:")} == {nobody.pw_uid}
    (runtime,) = sandbox.temp.glob("gsyncinvoke.*")
    with pytest.raises(PoolUnavailable, match="as the user of its web"), connect(sandbox.temp):
        pass
    os.seteuid(nobody.pw_uid - 1)
    try:
        with socket.socket(socket.AF_UNIX) as sock, pytest.raises(PermissionError):
            sock.connect(f"{runtime}/0.w0")
        with pytest.raises(PermissionError):
            os.open(runtime / "0.table", os.O_RDONLY)
    finally:
        os.seteuid(0)


@pytest.mark.parametrize("capture", [(), ("--capture-output",)])
def test_a_drivers_output_follows_the_log_through_a_rotation(sandbox, capture):
    server = sandbox.gunicorn("--error-logfile", "error.log", *capture)
    log = sandbox.path / "error.log"
    for word in ("before", "after"):
        server.value("speak", word)
        server.call("crash")
        wait_until(lambda: "SIGSEGV" in log.read_text())
        assert f"shop: logged {word}" in log.read_text()
        assert f"printed {word}" in (log.read_text() if capture else server.output)
        log.rename(sandbox.path / word)
        server.signal(signal.SIGUSR1)
        wait_until(log.exists)


def test_a_plain_pywsgi_server(sandbox):
    script = f"""{PATCH}
import socket, sys, gsyncinvoke
from gevent.pywsgi import WSGIServer
from web import app
with gsyncinvoke.serving("kit"):
    listener = socket.socket(fileno=int(sys.argv[1]))
    listener.setblocking(False)
    WSGIServer(listener, app).serve_forever()
"""
    assert_works(Server(sandbox, lambda fd: (sys.executable, "-c", script, fd)))


def test_supervised_processes_know_gunicorns_application(sandbox):
    source = """import kit, tools, web
from gsyncinvoke._core import context
if context.supervised:
    tools.note("applications", context.application)
def create_app(stage):
    return web.app
"""
    sandbox.write("shop.py", source)
    assert sandbox.gunicorn(app="shop:create_app('prod')").value("echo", 1) == 1
    assert lines(sandbox.path / "applications") == ["shop:create_app('prod')"] * 3
