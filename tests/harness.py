"""The one way that tests start real servers, wait for things and look for leaks."""

import contextlib
import inspect
import json
import operator
import os
import pty
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode

import forking
import psutil
import pytest

ROOT = Path(__file__).parent.parent
APPS = Path(__file__).parent / "apps"
EXAMPLE = ROOT / "examples/flask_app"
PATIENCE = float(os.environ.get("PATIENCE", 60))
LOAD_PAUSE = 0.01
CLI = (sys.executable, "-m", "gsyncinvoke")
BIN = Path(sys.executable).parent
GUNICORN, OUR_CONFIG = ("gunicorn", "-k", "gevent", "-c"), "python:gsyncinvoke.conf"
FORKED_SCRIPT = """
import os, runpy, sys
del sys.argv[0]
sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""
FORKED_GUNICORN = f"import os, gunicorn.config as c; c.Chdir.default = os.getcwd(){FORKED_SCRIPT}"
# In place of `python -c`, for code that imports the tasks, and is not about how it starts.
PYTHON_WITH_TASKS = "python with the tasks imported"
# Python's own exit would write to, and so copy, all the memory that the fork shares.
FORKED_CLI = """
try:
    import gsyncinvoke.__main__
except SystemExit as end:
    import gsyncinvoke._os.child_main
    gsyncinvoke._os.child_main.exit_now(end.code)
"""


def wait_until(condition, what="", patience=PATIENCE):
    began = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - began
        assert waited < patience, f"gave up waiting for {what or condition}"
        # A long wait must not take the CPU from what it waits for.
        time.sleep(min(0.008 + waited / 15, 0.1))
    return result


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_for_death(*pids):
    wait_until(lambda: not any(map(is_alive, pids)), f"the end of {pids}")


def freeze(pid):
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)


def title(process):
    try:
        return " ".join(process.cmdline()).strip()
    except psutil.Error:
        return ""


def _running():
    """A pid may be reused, and then its folder has another inode."""
    with os.scandir("/proc") as entries:
        return {(int(each.name), each.inode()) for each in entries if each.name.isdigit()}


def shared_buffers(pid):
    """The bytes that each of a process's buffers for large messages holds."""
    sizes = {}
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            # Some builds of Python have no memfd, and use a deleted file.
            if re.search(r"memfd:gsyncinvoke|/gsyncinvoke\.\w+/\w+ \(deleted", os.readlink(path)):
                found = path.stat()
                sizes[found.st_ino] = found.st_size
    return list(sizes.values())


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


def need(found, remedy):
    """Skip for want of something that CI must have."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(remedy)
    return found


class Reply(NamedTuple):
    status: int
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


def _as_fork(command, is_thorough):
    """The imports and the arguments of `python -c` that can stand in for a command, if any can."""
    if command[0] == PYTHON_WITH_TASKS:
        return forking.FOR_TASKS, command[1:]
    if tuple(command[:3]) == CLI and command[3:4] in (["tasks"], ["status"], ["scale"]):
        return forking.FOR_TASKS, [FORKED_CLI, *command[3:]]
    if command[:5] == [*GUNICORN, OUR_CONFIG]:
        return forking.FOR_GUNICORN, [FORKED_GUNICORN, f"{BIN}/gunicorn", *command[1:]]
    if command[:2] == [sys.executable, "manage.py"] and not is_thorough:
        return forking.FOR_TASKS, [FORKED_SCRIPT, *command[1:]]
    return None


def _launch(sandbox, command, stdout, stderr, given):
    command, options = list(map(str, command)), {"cwd": sandbox.path, **given}
    options["env"] = {**sandbox.env, **given.get("env", {})}
    found = _as_fork(command, sandbox.is_thorough)
    if found and options.keys() <= {"cwd", "env", "pass_fds"}:
        fds = {1: stdout.fileno(), 2: stderr.fileno(), **{n: n for n in given.get("pass_fds", ())}}
        is_real = sandbox.is_thorough and found[0] is forking.FOR_GUNICORN
        supervisors = None if is_real else forking.server(forking.FOR_TASKS)
        if fork := forking.start(*found, options["env"], options["cwd"], fds, supervisors):
            return fork
    assert not options["env"].get("PRELUDE"), "Only a fork runs it"
    if command[0] == PYTHON_WITH_TASKS:
        command[:1] = sys.executable, "-c"
    options = {"stdin": subprocess.DEVNULL, "start_new_session": True, **options}
    return subprocess.Popen(command, stdout=stdout, stderr=stderr, **options)


class Process:
    def __init__(self, sandbox, command, **options):
        self.output_path = sandbox.path / f"output-{len(sandbox.started)}.log"
        with self.output_path.open("ab") as output:
            self.popen = _launch(sandbox, command, output, output, options)
        self.pid = self.popen.pid
        sandbox.started.append(self)

    @property
    def output(self):
        return self.output_path.read_text(errors="replace")

    def wait_for_output(self, text, count=1):
        wait_until(lambda: self.output.count(text) >= count, f"{text!r} in the output")

    def signal(self, number):
        self.popen.send_signal(number)

    def wait(self):
        return self.popen.wait(PATIENCE)

    def stop(self):
        self.signal(signal.SIGTERM)
        return self.wait()


class Site:
    def __init__(self, port):
        self.port = port

    def get(self, path, method="GET", **query):
        with contextlib.closing(HTTPConnection("127.0.0.1", self.port, PATIENCE)) as connection:
            connection.request(method, path + (f"?{urlencode(query)}" if query else ""))
            response = connection.getresponse()
            return Reply(response.status, response.read())

    def answers(self):
        with contextlib.suppress(ConnectionError):
            return self.get("/ping")

    def call(self, action, *args, timeout=30):
        """Through the test application: {"value": ...} or {"error": ..., "message": ...}."""
        reply = self.get(f"/call/{action}", args=json.dumps(args), timeout=timeout)
        assert reply.status == 200, reply.body
        return reply.json

    def value(self, action, *args):
        reply = self.call(action, *args)
        assert "value" in reply, reply
        return reply["value"]


class Server(Process, Site):
    """Its listening socket is made here, so a request waits in the backlog until it is up."""

    def __init__(self, sandbox, make_command, **options):
        with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
            self.port, fd = listener.getsockname()[1], listener.fileno()
            super().__init__(sandbox, make_command(fd), pass_fds=[fd], **options)

    def web_workers(self, count):
        def booted():
            children = psutil.Process(self.pid).children()
            pids = [
                each.pid for each in children if "gunicorn" in title(each) and is_alive(each.pid)
            ]
            return pids if len(pids) == count else None

        return wait_until(booted, f"{count} web workers")


class Sandbox:
    """A directory, and every process that inherits the mark in its environment."""

    def __init__(self, path):
        self.path = Path(path)
        self.temp = self.path / "tmp"
        self.temp.mkdir()
        # Those of shared pools too, while a test uses them.
        self.temp_dirs = [self.temp]
        self._older = _running()
        self.started = []
        # For tests of how processes start: gunicorn's supervisor is then a new interpreter.
        self.is_thorough = True
        self.marks = {"SANDBOX": str(path), "TMPDIR": str(self.temp)}
        self.env = {
            **os.environ,
            **self.marks,
            "HOME": str(path),
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "PYTHONPATH": str(APPS),
            "SPT_NOENV": "1",
        }

    def write(self, name, text):
        (path := self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (draft := self.path / "draft").write_text(text)
        draft.replace(path)
        return path

    def start(self, *command, **options):
        return Process(self, command, **options)

    def run(self, *command, **options):
        with contextlib.ExitStack() as stack:
            outputs = [stack.enter_context(tempfile.TemporaryFile("w+", dir="/tmp")) for _ in "12"]
            process = _launch(self, command, *outputs, options)
            stack.callback(process.wait, PATIENCE)
            stack.callback(process.send_signal, signal.SIGKILL)
            code = process.wait(PATIENCE * 3)
            texts = (each.seek(0) or each.read() for each in outputs)
            return subprocess.CompletedProcess(command, code, *texts)

    def cli(self, *arguments, **options):
        return self.run(*CLI, *arguments, **options)

    def caller(self, *arguments):
        """Runs a function of `callers` against the one server in this sandbox."""
        (runtime,) = self.temp.glob("gsyncinvoke.*")
        env = {"GSYNCINVOKE_RUNTIME": str(runtime)}
        return self.start(sys.executable, "-m", "callers", *arguments, env=env)

    def gunicorn(self, *arguments, app="web:app", config=OUR_CONFIG, **options):
        """Pool settings for the test application go in `pool`."""
        env = {"POOL": json.dumps(options.pop("pool", {})), **options.pop("env", {})}
        common = (*GUNICORN, config)
        return Server(
            self, lambda fd: (*common, "-b", f"fd://{fd}", *arguments, app), env=env, **options
        )

    def gunicorn_on_a_port(self, *arguments, **options):
        """For --daemon and USR2, which cannot keep a socket that they were handed."""
        site = Site(free_port())
        common = (BIN / "gunicorn", *GUNICORN[1:], OUR_CONFIG)
        process = self.start(*common, "-b", f"127.0.0.1:{site.port}", *arguments, **options)
        wait_until(site.answers)
        return process, site

    def servers(self):
        from gsyncinvoke._launcher.readings import read_servers

        return [server for temp in self.temp_dirs for server in read_servers(str(temp))]

    def pools(self):
        return [pool.as_json() for server in self.servers() for pool in server.all_pools]

    def workers(self, state=None):
        workers = [worker for pool in self.pools() for worker in pool["workers"]]
        return [worker for worker in workers if state in (None, worker["state"])]

    def wait_for_workers(self, state, count):
        wait_until(lambda: len(self.workers(state)) == count, f"{count} {state} workers")
        return self.workers(state)

    def wait_for_waiting(self, count):
        wait_until(lambda: self.waiting() == count, f"{count} waiting callers")

    def waiting(self):
        return sum(pool["waiting"] for pool in self.pools())

    def processes(self, prefix=""):
        mark, found = f"\0SANDBOX={self.path}\0".encode(), []
        for pid, _ in sorted(_running() - self._older):
            with contextlib.suppress(OSError, psutil.Error):
                is_ours = mark in b"\0" + Path(f"/proc/{pid}/environ").read_bytes()
                if is_ours and title(process := psutil.Process(pid)).startswith(prefix):
                    found.append(process)
        return found

    def leftovers(self):
        return [title(each) for each in self.processes()] + list(self.temp.glob("gsyncinvoke.*"))

    def wait_until_clean(self):
        try:
            wait_until(lambda: not self.leftovers(), patience=30)
        except AssertionError:
            raise AssertionError(f"left behind: {self.leftovers()}") from None

    def close(self):
        try:
            for process in self.started:
                process.signal(signal.SIGINT)
            for process in self.started:
                process.wait()
            self.wait_until_clean()
        finally:
            for process in self.processes():
                with contextlib.suppress(psutil.Error):
                    process.kill()
            for process in self.started:
                # Left unreaped, it would fail whichever test runs when it is collected.
                process.signal(signal.SIGKILL)
                process.wait()
                print(f"--- {process.popen.args}\n{process.output[-20000:]}")


class Gate:
    """A file that the code under test waits for, so that a race is forced and not hoped for."""

    def __init__(self, sandbox, name="gate"):
        self.path = str(sandbox.path / name)

    def arrivals(self):
        with contextlib.suppress(FileNotFoundError):
            return [int(pid) for pid in Path(f"{self.path}.reached").read_text().split()]
        return []

    def wait_for(self, count=1):
        wait_until(lambda: len(self.arrivals()) >= count, f"{count} at the gate")
        return self.arrivals()

    def open(self):
        Path(self.path).touch()


def lines(path):
    with contextlib.suppress(FileNotFoundError):
        return Path(path).read_text().splitlines()
    return []


@contextlib.contextmanager
def load(server, threads=4):
    """Echo unique tokens while the block runs. Every one must come back."""
    stop, counts = threading.Event(), [0] * threads

    def echo(thread):
        while not stop.is_set():
            token = f"{thread}-{counts[thread]}"
            assert server.value("echo", token) == token
            counts[thread] += 1
            # Without a pause, the load would take the CPU from the starts that the test waits for.
            stop.wait(LOAD_PAUSE)

    def go_on():
        marks = list(counts)
        wait_until(lambda: any(map(Future.done, runs)) or all(map(operator.gt, counts, marks)))

    with ThreadPoolExecutor(threads) as executor:
        runs = [executor.submit(echo, thread) for thread in range(threads)]
        try:
            go_on()
            yield
            go_on()
        finally:
            stop.set()
    for run in runs:
        run.result()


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


def defaults(function):
    parameters = inspect.signature(function).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty}
