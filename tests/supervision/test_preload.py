"""preload=True: workers are forks of one template."""

import gzip
import os
import signal
import socket
import sys

import psutil
import pytest
import tools
from harness import freeze, lines, load, wait_for_death, wait_until

from gsyncinvoke import ConfigError, InvokeTimeout, WorkerLost, serving


@pytest.fixture
def preload(serve, sandbox, monkeypatch):
    """`extra` is code for the template's import, which this process skips."""

    def start(extra="", **settings):
        monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
        sandbox.write("extra.py", extra)
        return serve("preloaded", preload=True, **settings)

    return start


def template(sandbox):
    (process,) = sandbox.processes("gsyncinvoke: template")
    return process


def replace_a_worker(sync):
    with pytest.raises(WorkerLost, match="SIGSEGV"):
        sync.invoke().crash()


def test_workers_share_one_import_and_keep_its_code(preload, sandbox):
    sync = preload("EDITION = 1\nballast = b'x' * 100 * 2**20")
    pid = template(sandbox).pid
    sandbox.write("extra.py", "def (")
    for _ in range(3):
        replace_a_worker(sync)
    workers = sandbox.wait_for_workers("idle", 2)
    assert sync.broadcast().evaluate("preloaded.IMPORTED_IN, extra.EDITION") == [(pid, 1)] * 2
    for worker in workers:
        memory = psutil.Process(worker["pid"]).memory_full_info()
        assert memory.uss < 50 * 2**20 < 100 * 2**20 < memory.rss


def test_a_stuck_worker_is_killed_with_its_helpers(preload, capfd):
    def hang(driver):
        tools.note("helper", os.spawnlp(os.P_NOWAIT, "sleep", "sleep", "600"))
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
        tools.expire()
        tools.hold_the_gil()

    sync = preload(kill_after=0.1)
    with pytest.raises(WorkerLost, match="SIGKILL"):
        sync.invoke(1000).apply(hang)
    wait_for_death(int(lines(f"{os.environ['SANDBOX']}/helper")[0]))
    assert "in hang" in capfd.readouterr().err


@pytest.mark.parametrize("strike", [freeze, lambda pid: os.kill(pid, signal.SIGKILL)])
def test_the_templates_death_costs_no_call(preload, sandbox, gate, background, strike):
    sync = preload()
    running = background(sync.invoke(1000).hold, gate.path, "safe")
    gate.wait_for()
    strike(old := template(sandbox).pid)
    replace_a_worker(sync)
    assert sync.invoke(60).evaluate("preloaded.IMPORTED_IN") == template(sandbox).pid != old
    gate.open()
    assert running.result() == "safe"


def test_a_template_that_hangs_in_a_fork_is_replaced(preload, sandbox):
    hook = "lambda: tools.exists('hang') and not os.unlink(HANG) and tools.hold_the_gil()"
    source = f"import os, tools\nHANG = {str(sandbox.path / 'hang')!r}\n"
    sync = preload(f"{source}os.register_at_fork(before={hook})", workers=1)
    old = template(sandbox).pid
    sandbox.write("hang", "")
    replace_a_worker(sync)
    assert sync.invoke(60).evaluate("preloaded.IMPORTED_IN") != old


def test_a_template_that_cannot_start_again_is_retried(preload, sandbox, capfd):
    failure = "tools.note('tries', 1); raise OSError('no model')"
    sync = preload(f"import tools\nif tools.exists('missing'): {failure}")
    missing = sandbox.write("missing", "")
    template(sandbox).kill()
    replace_a_worker(sync)
    wait_until(lambda: len(lines(sandbox.path / "tries")) >= 3)
    assert sync.invoke().echo(1) == 1
    missing.unlink()
    sandbox.wait_for_workers("idle", 2)
    log = capfd.readouterr().err
    assert log.count("OSError: no model") == 1
    assert "could not start, as before" in log


@pytest.mark.parametrize(
    ("action", "seconds", "words"),
    [("raise OSError('no model')", 1000, "no model"), ("time.sleep(1000)", 0.2, "start_timeout")],
)
def test_a_template_that_cannot_start_stops_the_server(sandbox, action, seconds, words):
    # The probe's import comes first and succeeds. It gets the longest start_timeout of any pool.
    source = f"""import time, tools
from gsyncinvoke import SyncInvoker
SyncInvoker(name="patient", preload=True, start_timeout=1000)
SyncInvoker(name="other", preload=True, start_timeout={seconds})
if tools.exists("probed"): {action}
tools.note("probed", "")
"""
    sandbox.write("faulty.py", source)
    with pytest.raises(ConfigError, match=rf"(?s)template of pool.*{words}"), serving("faulty"):
        pass


@pytest.mark.parametrize("victim", ["master", "supervisor"])
def test_nothing_outlives_a_killed_server_or_supervisor(sandbox, victim):
    sandbox.write("extra.py", "")
    server = sandbox.gunicorn(app="preloaded:app", pool={"preload": True})
    old = [server.value("identity")["pid"], template(sandbox).pid]
    os.kill(server.pid if victim == "master" else sandbox.pools()[0]["supervisor_pid"], 9)
    wait_for_death(*old)
    if victim == "supervisor":
        assert server.value("echo", 1) == 1
        assert server.stop() == 0
    sandbox.wait_until_clean()


@pytest.mark.parametrize("how", ["HUP", "--reload"])
def test_a_reload_imports_the_new_code(sandbox, how):
    patch = "from gevent import monkey\nmonkey.patch_all()\n" if how == "HUP" else ""
    sandbox.write("main.py", f"{patch}from preloaded import *")
    sandbox.write("extra.py", "EDITION = 1")
    flags = ["--reload"] if how == "--reload" else []
    env = {"PYTHONDONTWRITEBYTECODE": "1"}
    server = sandbox.gunicorn(*flags, app="main:app", pool={"preload": True}, env=env)
    with load(server):
        assert server.value("evaluate", "extra.EDITION") == 1
        sandbox.write("extra.py", "EDITION = 2")
        if how == "HUP":
            server.signal(signal.SIGHUP)
        wait_until(lambda: server.value("evaluate", "extra.EDITION") == 2)
    wait_until(lambda: len(sandbox.processes("gsyncinvoke: template")) == 1)
    assert "ERROR" not in server.output


@pytest.mark.quick
def test_signals_to_the_whole_service_end_no_process(preload, sandbox):
    sync = preload()
    ours = sandbox.processes("gsyncinvoke:")
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
        for process in ours:
            process.send_signal(number)
    assert sync.broadcast().echo(1) == [1, 1]
    assert set(sandbox.processes("gsyncinvoke:")) == set(ours)


def test_each_worker_draws_its_own_random_numbers(preload, capfd):
    sync = preload("import numpy.random")
    draws = sync.broadcast().evaluate("random.random(), numpy.random.random()")
    assert len({number for pair in draws for number in pair}) == 4
    assert "WARNING" not in capfd.readouterr().err


def test_what_a_fork_cannot_take_along_is_named(preload, sandbox, capfd):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        preload(f"""
import asyncio, concurrent.futures, ctypes, logging, numpy, random, signal
import socket, sqlite3, threading
threading.Thread(target=threading.Event().wait, name="refresher", daemon=True).start()
libc = ctypes.CDLL(None)
libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.pause, None)
cache = socket.create_connection(("127.0.0.1", {port}))
db = sqlite3.connect("{sandbox.path}/shop.db")
db.execute("CREATE TABLE IF NOT EXISTS t (a)")
dice = random.Random()
(executor := concurrent.futures.ThreadPoolExecutor(1, 'used')).submit(int).result()
loop = asyncio.new_event_loop()
signal.alarm(1000)
class Noisy:
    noise = numpy.random.default_rng()
harmless = logging.FileHandler("{sandbox.path}/own.log"), socket.socket(type=socket.SOCK_DGRAM)
""")
    warnings = [line for line in capfd.readouterr().err.splitlines() if "WARNING" in line]
    expected = [
        "the thread 'refresher'",
        "the thread 'used_0', which will not run in the workers, so a call that waits for it",
        "1 native thread",
        "an alarm",
        "an asyncio event loop",
        "the random generator extra.dice",
        "the random generator extra.Noisy.noise",
        f"a connection to 127.0.0.1 port {port} (extra.cache)",
        f"the open file {sandbox.path}/shop.db",
    ]
    assert len(warnings) == len(expected)
    for words, line in zip(expected, warnings, strict=True):
        assert f"Pool 'Kit' has preload=True, and its import leaves {words}" in line


def test_threads_that_a_fork_does_not_miss_get_no_warning(preload, capfd):
    sync = preload("""
import io, multiprocessing, sentry_sdk.worker, tqdm
from opentelemetry.sdk.trace import TracerProvider, export
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
list(tqdm.tqdm(range(3), file=io.StringIO()))
lock = multiprocessing.get_context("spawn").Lock()
(sentry := sentry_sdk.worker.BackgroundWorker()).submit(int)
spans, provider = InMemorySpanExporter(), TracerProvider()
provider.add_span_processor(export.BatchSpanProcessor(spans, schedule_delay_millis=1))
""")
    sync.invoke().evaluate("extra.provider.get_tracer('t').start_span('s').end()")
    wait_until(lambda: any(sync.broadcast().evaluate("len(extra.spans.get_finished_spans())")))
    assert "WARNING" not in capfd.readouterr().err


def test_database_pools_that_the_import_has_used_work(preload, postgresql, capfd):
    sync = preload(f"""
import django.db, sqlalchemy
from django.conf import settings
database = dict(NAME="postgres", USER="test", HOST="{postgresql.home}", OPTIONS={{"pool": True}})
database["ENGINE"] = "django.db.backends.postgresql"
settings.configure(DATABASES={{"default": database}})
django.setup()
engine = sqlalchemy.create_engine("{postgresql.url("postgres")}")
def sessions():
    with django.db.connection.cursor() as cursor, engine.connect() as connection:
        cursor.execute(query := "SELECT pg_backend_pid()")
        return cursor.fetchone()[0], connection.exec_driver_sql(query).scalar()
sessions()
""")
    answers = sync.broadcast().evaluate("extra.sessions()")
    assert len({session for pair in answers for session in pair}) == 4
    assert "WARNING" not in capfd.readouterr().err


def test_no_worker_can_read_an_answer_on_a_connection_of_the_import(preload, capfd):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        sync = preload(f"""
import socket, subprocess
helper = subprocess.Popen("cat", stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
cache = socket.create_connection({listener.getsockname()})
own = socket.socketpair()
""")
        for write in ("helper.stdin.write", "cache.send"):
            with pytest.raises(BrokenPipeError):
                sync.invoke().evaluate(f"extra.{write}(b'question')")
        reads = "extra.helper.stdout.read(), extra.cache.recv(1)"
        assert sync.invoke().evaluate(reads) == (b"", b"")
        assert sync.invoke().evaluate("extra.own[0].send(b'x'), extra.own[1].recv(1)") == (1, b"x")
    log = capfd.readouterr().err
    assert "a pipe to 'cat', which will be closed" in log
    assert "the process 'cat'" in log


def test_a_workers_exit_saves_its_own_writes_and_removes_nothing_shared(sandbox):
    sandbox.write(
        "extra.py",
        """import tempfile
from gsyncinvoke._core import context
# Not in the probe, which may or may not flush its files before it is killed.
if context.worker_of:
    folder, file = tempfile.TemporaryDirectory(prefix="model"), tempfile.NamedTemporaryFile()
    journal = open("journal", "a")
    journal.write("imported ")
""",
    )
    script = """import gsyncinvoke, preloaded
with gsyncinvoke.serving("preloaded"):
    for _ in range(3):
        exist = "*map(os.path.exists, (extra.folder.name, extra.file.name))"
        print(preloaded.sync.invoke().evaluate(f"(extra.journal.write('called '), {exist})"))
    print(*preloaded.sync.invoke().evaluate("extra.folder.name, extra.file.name"))
"""
    env = {"POOL": '{"preload": true, "workers": 1, "max_calls": 1}'}
    result = sandbox.run(sys.executable, "-c", script, env=env)
    assert result.returncode == 0, result.stderr
    *seen, paths = result.stdout.splitlines()
    assert seen == ["(7, True, True)"] * 3
    assert lines(sandbox.path / "journal") == ["imported called called called "]
    assert [path for path in paths.split() if os.path.exists(path)] == []


def test_a_worker_finishes_its_work_but_runs_no_destructor_of_a_c_library(preload, sandbox, capfd):
    # As a C++ library's static objects do. The template itself exits with this code.
    destructor = "libc.__cxa_atexit(libc._exit, 7, None)"
    extra = f"import ctypes, exiting\nlibc = ctypes.CDLL(None)\n{destructor}"
    sync = preload(extra, workers=1, max_calls=1)
    (worker,) = sync.worker_info()
    sandbox.write("stopped", "")
    sync.invoke().evaluate("exiting.kept.append(it := exiting.Exiting()) or it.leave_work()")
    wait_until(lambda: sync.invoke().identity()["pid"] != worker.pid)
    assert len(lines(sandbox.path / "exit")) == 5
    assert (lines(sandbox.path / "text"), lines(sandbox.path / "c")) == (["text"], ["from C"])
    assert gzip.decompress((sandbox.path / "zipped").read_bytes()) == b"zipped"
    assert list(sandbox.temp.glob("scratch*")) == []
    assert "ERROR" not in capfd.readouterr().err


def test_max_memory_counts_only_private_memory(preload):
    sync = preload("ballast = bytearray(b'x') * 200 * 2**20", workers=1, max_memory=100 * 2**20)
    pid = sync.invoke().identity()["pid"]
    assert sync.invoke().identity()["pid"] == pid
    # Writing to shared pages adds nothing to the resident size.
    sync.invoke().evaluate("extra.ballast.__setitem__(slice(None, None, 4096), bytes(51200))")
    assert sync.invoke().identity()["pid"] != pid


@pytest.mark.parametrize("holds_a_lock", [False, True])
def test_a_timeout_replaces_only_a_worker_that_is_not_clean(preload, holds_a_lock):
    def interrupted(driver):
        if holds_a_lock:
            sys.modules["extra"].lock.acquire()
        tools.time_out()

    sync = preload("import threading\nlock = threading.Lock()", workers=1, kill_after=1000)
    pid = sync.invoke().identity()["pid"]
    with pytest.raises(InvokeTimeout):
        sync.invoke(1000).apply(interrupted)
    assert (sync.invoke().identity()["pid"] != pid) is holds_a_lock
