import contextlib
import json
import os
import signal
import sys

import pytest
from harness import CLI, Gate, Site, free_port, freeze, load, on_a_terminal, wait_until

from gsyncinvoke import connect
from gsyncinvoke._launcher.readings import read_own_servers


def status(sandbox, *arguments):
    return sandbox.cli("status", "--temp-dir", sandbox.temp, *arguments)


def test_status_answers_when_everything_is_stuck(sandbox, gate, background):
    server = sandbox.gunicorn(pool={"name": "[red]shop"})
    for _ in range(3):
        background(server.call, "hold", gate.path)
    pids = gate.wait_for(2)
    sandbox.wait_for_waiting(1)
    freeze(supervisor := sandbox.pools()[0]["supervisor_pid"])
    try:
        plain, as_json = status(sandbox), status(sandbox, "--json")
    finally:
        os.kill(supervisor, signal.SIGCONT)
    assert (plain.returncode, as_json.returncode) == (0, 0)
    for word in ("[red]shop", "busy", "hold", "1 waiting", *map(str, pids)):
        assert word in plain.stdout
    (pool,) = json.loads(as_json.stdout)["pools"]
    assert (pool["server_pid"], pool["supervisor_pid"], pool["waiting"]) == (
        server.pid,
        supervisor,
        1,
    )
    for worker in pool["workers"]:
        assert worker["busy_for"] > 0
        keys = ("state", "action", "calls", "errors", "timeouts", "restarts")
        assert [worker[key] for key in keys] == ["busy", "hold", 1, 0, 0, 0]


def test_status_with_no_pool(sandbox):
    result = status(sandbox, "--json")
    assert (result.returncode, json.loads(result.stdout)) == (1, {"pools": []})
    assert "No pool is running" in result.stderr


def test_status_watch_shows_rates(sandbox):
    server = sandbox.gunicorn()
    with (
        load(server),
        on_a_terminal(sandbox, "status", "--watch", "--temp-dir", sandbox.temp) as see,
    ):
        for text in ("calls/s", "waiting", "%", "run p50 <", "mean run", "echo  "):
            see(text)


def test_scale_loses_no_call(sandbox):
    server = sandbox.gunicorn()
    with load(server, threads=8):
        for size in (6, 1, 3):
            result = sandbox.cli("scale", "Kit", size, "--temp-dir", sandbox.temp)
            assert result.returncode == 0, result.stderr
            wait_until(lambda size=size: len(sandbox.processes("gsyncinvoke: worker")) == size)
    assert "Kit (server" in sandbox.cli("scale", "Kat", 2, "--temp-dir", sandbox.temp).stderr


def test_run_passes_on_the_exit_code_and_signals(sandbox, gate):
    script = "import kit, sys; sys.exit(kit.sync.invoke().echo(7))"
    assert sandbox.cli("run", "-A", "kit", "--", sys.executable, "-c", script).returncode == 7
    process = sandbox.start(
        *CLI, "run", "-A", "kit", sys.executable, "-c", "import tools; tools.wait_at('gate')"
    )
    gate.wait_for()
    assert process.stop() == 128 + signal.SIGTERM
    assert sandbox.leftovers() == []


MANAGE_PY = """
import os, sys
def main():
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "settings")
    print("noise from manage.py")
    sys.path.append(os.path.join(os.path.dirname(__file__), "apps"))
    from django.core.management import execute_from_command_line
    execute_from_command_line(sys.argv)
if __name__ == "__main__":
    main()
"""


@pytest.mark.parametrize("folder", [".", "src"])
def test_run_finds_the_modules_that_manage_py_puts_on_the_path(sandbox, folder):
    sandbox.write(f"{folder}/manage.py", MANAGE_PY)
    sandbox.write(f"{folder}/settings.py", "INSTALLED_APPS = ['shop']")
    sandbox.write(
        f"{folder}/apps/shop/__init__.py",
        "import gsyncinvoke, os\n"
        "sync = gsyncinvoke.SyncInvoker(workers=1, integrations=['django'])\n"
        "@sync.offload\ndef pid(): return os.getpid()",
    )
    script = "import os, shop; print('in a worker:', shop.pid() != os.getpid())"
    command = (sys.executable, f"{folder}/manage.py", "shell", "-c", script)
    result = sandbox.cli("run", "-A", "shop", "--", *command)
    assert "in a worker: True" in result.stdout, result.stderr
    assert result.stdout.count("noise") == 1


def test_run_serves_flasks_debug_server_and_picks_up_edits(sandbox):
    source = "import kit\nfrom flask_web import app\nkit.Kit.edition = lambda self: {}"
    sandbox.write("app.py", source.format(1))
    site = Site(free_port())
    command = ("run", "-A", "app.py", "--", "flask", "run", "--debug", "--port", site.port)
    process = sandbox.start(*CLI, *command)

    def edition():
        with contextlib.suppress(ConnectionError):
            return site.value("edition")

    assert wait_until(edition) == 1
    process.wait_for_output("Debugger is active")
    sandbox.write("app.py", source.format(2))
    wait_until(lambda: edition() == 2)
    os.killpg(process.pid, signal.SIGINT)
    process.wait()


@pytest.mark.parametrize(
    ("number", "words"), [(signal.SIGHUP, "run this"), (signal.SIGINT, "stop")]
)
def test_scale_says_at_once_that_it_was_overtaken(sandbox, gate, number, words):
    server = sandbox.gunicorn()
    server.value("echo", 1)
    slow = sandbox.write("slow-start", "")
    scale = sandbox.start(*CLI, "scale", "Kit", 3, "--temp-dir", sandbox.temp)
    gate.wait_for()
    slow.unlink()
    server.signal(number)
    assert scale.wait() == 1
    assert "was not resized" in scale.output
    assert words in scale.output


def dispatcher_states(sandbox):
    return [each.state for server in sandbox.servers() for each in server.dispatchers]


def test_status_shows_a_dispatcher_that_has_no_pool(sandbox, make_shop):
    process = make_shop().dispatcher()
    wait_until(lambda: dispatcher_states(sandbox) == ["running"])
    assert status(sandbox).returncode == 0
    (dispatcher,) = sandbox.processes("gsyncinvoke: dispatcher")
    assert f"server {process.pid}, pid {dispatcher.pid}   running" in status(sandbox).stdout
    (shown,) = json.loads(status(sandbox, "--json").stdout)["dispatchers"]
    assert (shown["server_pid"], shown["pid"]) == (process.pid, dispatcher.pid)
    freeze(dispatcher.pid)
    try:
        wait_until(lambda: dispatcher_states(sandbox) == ["frozen"])
        result = status(sandbox)
        assert (result.returncode, "frozen" in result.stdout) == (1, True)
    finally:
        dispatcher.resume()


def test_a_pool_that_has_lost_workers_says_so_until_they_are_back(serve, sandbox):
    sync = serve(workers=3)
    broken = sandbox.write("broken", "")
    for worker in sync.worker_info()[1:]:
        os.kill(worker.pid, signal.SIGKILL)
    error = "RuntimeError: the database is down"
    wait_until(
        lambda: [(p["lost"], p["start_error"]) for p in sandbox.pools()] == [([1, 2], error)]
    )
    assert f"It has lost 2 of its 3 workers: {error}" in status(sandbox).stdout
    broken.unlink()
    wait_until(lambda: [(p["lost"], p["start_error"]) for p in sandbox.pools()] == [([], None)])


def test_a_reload_shows_the_pools_that_start_and_those_that_still_work(sandbox, gate, background):
    server = sandbox.gunicorn()
    stuck = Gate(sandbox, "stuck")
    call = background(server.value, "hold", stuck.path, "done")
    (pid,) = stuck.wait_for()
    sandbox.write("slow-start", "")
    server.signal(signal.SIGHUP)
    gate.wait_for(2)
    (reading,) = sandbox.servers()
    assert [(pool.live, pool.busy) for pool in reading.pools] == [(2, 1)]
    assert [(pool.live, pool.lost) for pool in reading.starting] == [(0, [])]
    assert (reading.retired, reading.problem()) == ([], None)
    gate.open()
    (old,) = wait_until(lambda: sandbox.servers()[0].retired)
    assert [worker.pid for worker in old.workers if worker.state == "busy"] == [pid]
    with connect(sandbox.temp):
        (reading,) = read_own_servers()
    assert [pool.busy for pool in reading.all_pools] == [1, 0]
    stuck.open()
    assert call.result() == "done"
