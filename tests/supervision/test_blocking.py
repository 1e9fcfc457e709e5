"""report_blocking: the lines that hold a web worker's hub."""

import json
import os
import shutil
import signal
import time

import psutil
import pytest
from harness import APPS, Server, wait_for_death, wait_until
from manual import write_code

from gsyncinvoke import ConfigError, attach
from gsyncinvoke._supervisor.blocking import MOST_LINES

VARIABLE = "GSYNCINVOKE_REPORT_BLOCKING"
THRESHOLD = 0.1
SOURCE = (APPS / "blockers.py").read_text().splitlines()


def start(sandbox, *arguments, app="blockers:make_flask()", threshold=THRESHOLD, **options):
    env = {VARIABLE: str(threshold), **options.pop("env", {})}
    server = sandbox.gunicorn(*arguments, app=app, env=env, **options)
    server.get("/cooperate")
    return server


def reported(sandbox):
    (server,) = sandbox.servers()
    return server.blocking


def find(sandbox, name):
    """What is counted against the line that has this comment."""
    (number,) = [at for at, text in enumerate(SOURCE, 1) if text.endswith(f"# {name}")]
    found = [each for each in reported(sandbox) if each.file.endswith("/blockers.py")]
    return next((each for each in found if each.line == number), None)


def wait_for(sandbox, name, **wanted):
    def is_there():
        line = find(sandbox, name)
        return line if line and wanted.items() <= vars(line).items() else None

    return wait_until(is_there, f"{name} with {wanted}")


@pytest.mark.parametrize("framework", ["flask", "django"])
def test_each_kind_of_blocking_call_is_counted_against_its_line(sandbox, postgresql, framework):
    server = start(sandbox, app=f"blockers:make_{framework}()")
    for name in ("query", "password", "regex", "loop", "dumps", "sleep_with_the_gil"):
        size, address = 8, f"host={postgresql.home} user=test dbname=postgres"
        while server.get(f"/{name}", size=size, argument=address).json["seconds"] < 3 * THRESHOLD:
            size *= 2
        line = wait_for(sandbox, name)
        assert line.function in (name, "<genexpr>")


@pytest.mark.quick
def test_status_and_the_log_show_the_sums_over_all_web_workers(sandbox, background):
    server = start(sandbox, "-w", "2")
    answers = []
    while len({each["pid"] for each in answers}) < 2:
        calls = [background(server.get, "/pause", size=250, argument="secret") for _ in range(2)]
        answers += [call.result().json for call in calls]
    server.get("/sleep_with_the_gil", size=200)
    line = wait_for(sandbox, "pause", count=len(answers), is_blocking=False)
    assert line.total_seconds == pytest.approx(sum(each["seconds"] for each in answers), rel=0.5)
    assert THRESHOLD < line.longest_seconds < line.total_seconds
    wait_for(sandbox, "sleep_with_the_gil")
    status = ("status", "--temp-dir", sandbox.temp)
    plain, as_json = sandbox.cli(*status), sandbox.cli(*status, "--json")
    assert (plain.returncode, as_json.returncode) == (0, 0)
    place = f"{APPS}/blockers.py:{line.line}"
    assert place in plain.stdout
    shown = json.loads(as_json.stdout)["blocking"]
    totals = [each["total_seconds"] for each in shown]
    assert totals == sorted(totals, reverse=True)
    assert [each for each in shown if vars(line).items() <= each.items()]
    assert server.output.count(f"{place} in pause has blocked a web worker") == 1
    assert "in run\n" in server.output
    assert "secret" not in server.output + as_json.stdout


def test_waits_imports_and_stops_are_not_reported(sandbox, background):
    slow = "import ctypes\nctypes.CDLL(None).usleep(1_500_000)\n"
    sandbox.write("at_start.py", f"{slow.replace('1_500', '700')}from blockers import make_flask")
    sandbox.write("on_demand.py", slow.replace("CDLL", "PyDLL"))
    # Far above any stall of a busy machine, which would be true blocking.
    server = start(sandbox, app="at_start:make_flask()", threshold=0.6)
    waits = [background(server.get, path, size=900) for path in ("/cooperate", "/wait_for_socket")]
    assert [each.result().status for each in waits] == [200, 200]
    server.get("/import_slowly", argument="on_demand")
    (worker,) = map(psutil.Process, server.web_workers(1))
    stopped = background(server.get, "/stop", size=int(signal.SIGSTOP))
    wait_until(lambda: worker.status() == psutil.STATUS_STOPPED)
    # The stop itself is what is tested. It must outlast the silence that the supervisor allows.
    time.sleep(2)
    worker.resume()
    assert stopped.result().json["seconds"] > 2
    server.get("/pause", size=1200)
    line = wait_for(sandbox, "pause", is_blocking=False)
    assert reported(sandbox) == [line]


@pytest.mark.parametrize(
    ("name", "ending"), [("until_told", "returns"), ("hang", "returns"), ("hang", "is killed")]
)
def test_a_call_is_reported_while_it_still_blocks(sandbox, gate, background, name, ending):
    # An installed application is still the user's own, and faulthandler escapes this name.
    (folder := sandbox.path / "é中/site-packages").mkdir(parents=True)
    shutil.copy(APPS / "blockers.py", folder)
    os.mkfifo(fifo := sandbox.path / "fifo")
    server = start(sandbox, env={"PYTHONPATH": f"{folder}:{APPS}"})
    (worker,) = server.web_workers(1)
    request = background(server.get, f"/{name}", argument=fifo)
    first = wait_for(sandbox, name, is_blocking=True)
    assert first.file == f"{folder}/blockers.py"
    wait_until(lambda: find(sandbox, name).total_seconds > first.total_seconds)
    seen = find(sandbox, name).total_seconds
    assert not request.done()
    if ending == "is killed":
        os.kill(worker, signal.SIGKILL)
    elif name == "hang":
        fifo.write_text("")
    gate.open()
    last = wait_for(sandbox, name, is_blocking=False, count=1)
    assert last.longest_seconds == pytest.approx(last.total_seconds)
    assert last.total_seconds >= seen


def test_asking_for_the_stack_does_not_cut_a_call_short(sandbox):
    server = start(sandbox)
    assert server.get("/sleep_with_the_gil", size=2500).json["seconds"] >= 2.5
    assert wait_for(sandbox, "sleep_with_the_gil", is_blocking=False).count == 1


def test_the_list_is_bounded_and_outlives_the_supervisor(sandbox):
    server = start(sandbox, threshold=0.003)
    server.get("/pause", size=1000)
    wait_for(sandbox, "pause", is_blocking=False)
    (supervisor,) = sandbox.processes("gsyncinvoke: supervisor")
    supervisor.kill()
    wait_for_death(supervisor.pid)
    wait_until(
        lambda: (
            server.get("/many_lines", size=MOST_LINES + 30)
            and server.output.count("has blocked") > MOST_LINES + 10
        )
    )
    server.get("/pause", size=300)
    wait_for(sandbox, "pause", count=2)
    assert len(reported(sandbox)) == MOST_LINES
    assert server.output.count("in pause has blocked") == 1


def test_it_costs_nothing_when_off_and_needs_gevent(sandbox):
    def has_monitor(server):
        (worker,) = map(psutil.Process, server.web_workers(1))
        links = [
            os.readlink(each)
            for each in os.scandir(f"/proc/{worker.pid}/fd")
            if each.is_symlink() and os.path.exists(each)
        ]
        return worker.num_threads() > 1 or any("blocking" in link for link in links)

    off, threaded = sandbox.gunicorn(env={VARIABLE: " "}), start(sandbox, "-k", "sync")
    off.value("echo", 1)
    assert (has_monitor(off), has_monitor(threaded)) == (False, False)
    assert "only by gevent workers" in threaded.output
    assert has_monitor(start(sandbox))


def test_the_manuals_example_names_its_line(sandbox):
    write_code(sandbox, "docs/guide/blocking.rst")
    server = Server(sandbox, lambda fd: ("gunicorn", "-b", f"fd://{fd}", "app:app"))
    (line,) = wait_until(lambda: server.get("/login") and reported(sandbox)[:1])
    assert "scrypt" in (sandbox.path / "app.py").read_text().splitlines()[line.line - 1]


@pytest.mark.parametrize("value", [0, -1, True, "0.1", float("nan"), float("inf"), 0.0001])
def test_a_bad_threshold_is_refused(value):
    with pytest.raises(ConfigError, match=r"report_blocking is .* such as 0\.1"):
        attach({}, report_blocking=value)


def test_a_bad_variable_stops_the_server(sandbox):
    server = sandbox.gunicorn("--env", f"{VARIABLE}=100ms")
    assert server.wait() != 0
    assert f"{VARIABLE} is '100ms'. Set it to a number of seconds" in server.output
