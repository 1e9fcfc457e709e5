import json
import signal

import psutil
import pytest
from harness import CLI, on_a_terminal, wait_until

import gsyncinvoke


def test_the_task_verbs(make_shop, cli):
    shop = make_shop()
    assert cli("submit", "Count", "--params", '{"n": 3, "raise": [1]}', "--owner", "me") == "1\n"
    assert cli("pause", 1) == "Task 1 is paused.\n"
    assert "is paused. Resume it" in shop.cli("run", 1).stderr
    assert cli("resume", 1) == "Task 1 is pending.\n"
    result = shop.cli("run", 1)
    assert result.returncode == 0, result.stderr
    assert "done  3/3  2 succeeded  1 failed" in result.stdout
    assert "Task 1 is done" in shop.cli("run", 1).stderr
    assert "done  3/3" in cli("watch", 1)
    assert "ValueError: bad item 1" in cli("show", 1)
    (listed,) = json.loads(cli("list", "--json", "--owner", "me"))
    assert (listed["id"], listed["status"], listed["fail"]) == (1, "done", 1)
    assert "again: 1" in cli("retry", 1)
    assert "Deleted 0" in cli("prune", "--older-than", "0s")
    assert cli("cancel", 1) == "Task 1 is cancelled.\n"
    assert "not done, but cancelled" in cli("watch", 1, fails=True)
    assert "Deleted 0" in cli("prune")
    assert "Deleted 1" in cli("prune", "--older-than", "0 days")
    assert shop.sql("SELECT * FROM gsyncinvoke_items") == []
    assert cli("submit", "Count") == "2\n"


def test_prune_deletes_only_what_has_finished(shop, cli):
    done, pending = shop.submit(n=2, false=[1]), shop.submit()
    assert shop.cli("run", done).returncode == 0
    assert cli("prune", "--older-than", "0") == "Deleted 1 finished task.\n"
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


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("show", "9"), "There is no task 9"),
        (("submit", "Nope"), "this queue has Count"),
        (("submit", "Count", "--params", "{n: 1}"), "not JSON"),
        (("list", "--status", "gone"), "pending, running"),
    ],
)
@pytest.mark.quick
def test_a_wrong_argument_gets_a_message(cli, arguments, words):
    assert words in cli(*arguments, fails=True)


@pytest.mark.quick
def test_a_new_database_is_announced_once(cli, sandbox):
    announced = f"Starting a new database: {sandbox.path}/tasks.db\n"
    assert cli("show", 1, fails=True).startswith(announced)
    assert cli("show", 1, fails=True).startswith("Error: There is no task 1")


@pytest.mark.quick
def test_a_file_that_is_no_database_gets_a_message(cli, sandbox):
    sandbox.write("tasks.db", "x" * 5000)
    assert "Error: The tasks' database failed" in cli("list", fails=True)


def test_version_and_help_need_no_application(sandbox):
    assert gsyncinvoke.__version__ in sandbox.cli("--version").stdout
    assert "--older-than" in sandbox.cli("tasks", "prune", "--help").stdout
    assert "Name the application's module with -A" in sandbox.cli("tasks", "list").stderr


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


EDITED = """
from jobs import Count, tasks, tools

@tasks.register
class Edited(Count):
    def do(self, item):
        tools.note("done", f"{self.id} %d")
"""


def test_work_reloads_on_hup_and_keeps_the_old_code_if_the_new_is_broken(make_shop, sandbox, gate):
    shop = make_shop()
    sandbox.env.update(GSYNCINVOKE_APP="edited", PYTHONDONTWRITEBYTECODE="1")
    sandbox.write("edited.py", EDITED % 1)
    process = shop.dispatcher()
    running = shop.submit(n=3, wait=[1])
    gate.wait_for()

    sandbox.write("edited.py", "raise RuntimeError('a bad deploy')")
    process.signal(signal.SIGHUP)
    process.wait_for_output("The reload failed")
    process.wait_for_output("a bad deploy")
    assert process.output.count("The dispatcher is stopping") == 0

    sandbox.write("edited.py", EDITED % 2)
    process.signal(signal.SIGHUP)
    process.wait_for_output("The dispatcher is stopping")
    edited = int(shop.cli("submit", "Edited", "--param", "n=1").stdout)
    shop.wait_for(edited)
    assert shop.runs(edited) == {2: 1}
    gate.open()
    shop.assert_each_ran_once(running, 3)
    wait_until(lambda: len(sandbox.processes("gsyncinvoke: dispatcher")) == 1)
    assert process.stop() == 0


def test_term_ends_a_reload_that_hangs(make_shop, sandbox, gate):
    shop = make_shop()
    sandbox.env["GSYNCINVOKE_APP"] = "edited"
    sandbox.write("edited.py", "from jobs import tasks")
    process = shop.dispatcher()
    sandbox.write("edited.py", "import tools\ntools.wait_at('gate')")
    process.signal(signal.SIGHUP)
    gate.wait_for()
    assert process.stop() == 0
    sandbox.wait_until_clean()
