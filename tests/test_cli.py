import contextlib
import json
import os
import pty
import signal
import sys

import psutil
import pytest
from harness import CLI, Site, free_port, freeze, load, wait_until

import gsyncinvoke


def status(sandbox, *arguments):
    return sandbox.cli("status", "--temp-dir", sandbox.temp, *arguments)


@contextlib.contextmanager
def on_a_terminal(sandbox, *arguments):
    """Yields what reads on until some text has been drawn."""
    ours, theirs = pty.openpty()
    command = ("sh", "-c", f'exec "$@" >{os.ttyname(theirs)}', "sh", *CLI, *arguments)
    process = sandbox.start(*command, env={"TERM": "xterm", "COLUMNS": "120"})
    drawn = bytearray()
    os.set_blocking(ours, False)

    def shows(text):
        with contextlib.suppress(BlockingIOError):
            drawn.extend(os.read(ours, 2**16))
        return text.encode() in drawn

    try:
        yield lambda text: wait_until(lambda: shows(text), text)
        process.signal(signal.SIGINT)
        wait_until(lambda: shows("\0") or process.popen.poll() is not None)
    finally:
        os.close(ours)
        os.close(theirs)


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
        for text in ("calls/s", "waiting", "%", "run p50 <"):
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


def test_run_serves_flasks_debug_server_and_picks_up_edits(sandbox):
    source = "import kit\nfrom web import app\nkit.Kit.edition = lambda self: {}"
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


def test_the_task_verbs(make_shop):
    shop = make_shop()

    def say(*arguments):
        result = shop.cli(*arguments)
        assert result.returncode == 0, result.stderr
        return result.stdout

    assert say("submit", "Count", "--params", '{"n": 3, "raise": [1]}', "--owner", "me") == "1\n"
    assert "paused" in say("pause", 1)
    assert "is paused. Resume it" in shop.cli("run", 1).stderr
    assert "pending" in say("resume", 1)
    assert "done  3/3  2 succeeded  1 failed" in say("run", 1)
    assert "Task 1 is done" in shop.cli("run", 1).stderr
    assert "done  3/3" in say("watch", 1)
    assert "ValueError: bad item 1" in say("show", 1)
    (listed,) = json.loads(say("list", "--json", "--owner", "me"))
    assert (listed["id"], listed["status"], listed["fail"]) == (1, "done", 1)
    assert "again: 1" in say("retry", 1)
    assert "Deleted 0" in say("prune", "--older-than", "0s")
    assert "cancelled" in say("cancel", 1)
    assert shop.cli("watch", 1).returncode == 1
    assert "Deleted 0" in say("prune")
    assert "Deleted 1" in say("prune", "--older-than", "0 days")
    assert shop.sql("SELECT * FROM gsyncinvoke_items") == []
    assert say("submit", "Count") == "2\n"


def test_prune_deletes_only_what_has_finished(shop):
    done, pending = shop.submit(n=2, false=[1]), shop.submit()
    assert shop.cli("run", done).returncode == 0
    assert shop.cli("prune", "--older-than", "0").stdout == "Deleted 1 finished task.\n"
    assert [info.id for info in shop.tasks.search()] == [pending]
    assert shop.sql("SELECT * FROM gsyncinvoke_failures") == []


def test_run_draws_a_bar_and_ctrl_c_hands_the_task_back(make_shop, sandbox):
    shop = make_shop()
    task_id = shop.submit(n=10000, seconds=0.02)
    with on_a_terminal(sandbox, "tasks", "run", task_id) as see:
        for text in ("━", "/10000", "/s", " left"):
            see(text)
    info = shop.wait_for(task_id, "pending")
    assert (info.success, info.fail) == (len(shop.runs(task_id)), 0)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("tasks", "-A", "nowhere", "list"), "There is no module 'nowhere'"),
        (("tasks", "-A", "kit", "list"), "made no TaskQueue"),
        (("tasks", "show", "9"), "There is no task 9"),
        (("tasks", "submit", "Nope"), "this queue has Count"),
        (("tasks", "submit", "Count", "--params", "{n: 1}"), "not JSON"),
        (("tasks", "list", "--status", "gone"), "pending, running"),
        (("tasks", "prune", "--older-than", "30"), "a number and a unit"),
        (("run", "-A", "kit", "--", "no-such-program"), "no program"),
        (("run", "-A", "nowhere", "--", "true"), "There is no module 'nowhere'"),
        (("scale", "Kit", "0"), "1<=x<=256"),
    ],
)
def test_a_mistake_gets_a_message(make_shop, sandbox, arguments, words):
    make_shop()
    result = sandbox.cli(*arguments)
    assert result.returncode != 0
    assert words in result.stderr
    assert "Traceback" not in result.stderr


def test_a_new_database_is_announced_once(make_shop, sandbox):
    shop = make_shop()
    assert shop.cli("list").stderr == f"Starting a new database: {sandbox.path}/tasks.db\n"
    assert shop.cli("list").stderr == ""


def test_a_file_that_is_no_database_gets_a_message(make_shop, sandbox):
    sandbox.write("tasks.db", "x" * 5000)
    assert "Error: The tasks' database failed" in make_shop().cli("list").stderr


def test_version_and_help_need_no_application(sandbox):
    assert gsyncinvoke.__version__ in sandbox.cli("--version").stdout
    assert "--older-than" in sandbox.cli("tasks", "prune", "--help").stdout
    assert "-A" in sandbox.cli("tasks", "list").stderr


def test_run_hands_the_task_back_when_its_output_closes(make_shop, sandbox):
    shop = make_shop()
    task_id = shop.submit("Pair", n=10000, seconds=0.05)
    sandbox.run("sh", "-c", '"$@" | head -n 2', "sh", *CLI, "tasks", "run", task_id)
    info = shop.wait_for(task_id, "pending")
    assert (info.success, info.fail) == (len(shop.runs(task_id)), 0)


def test_ctrl_z_never_leaves_sqlite_locked(make_shop, sandbox):
    shop = make_shop()
    process = sandbox.start(*CLI, "tasks", "run", task_id := shop.submit("Pair", n=100_000))
    for _ in range(10):
        done = shop.tasks.get(task_id).success
        wait_until(lambda done=done: shop.tasks.get(task_id).success > done)
        process.signal(signal.SIGTSTP)
        wait_until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
        shop.submit()
        process.signal(signal.SIGCONT)
