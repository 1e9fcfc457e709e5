"""A process that the alarm has interrupted serves again only if it is seen to be clean."""

import contextlib
import importlib
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import leaving
import psutil
import pytest
import tools
from harness import lines, wait_for_death, wait_until

from gsyncinvoke import InvokeTimeout

POOL = """
import socket
from kit import sync
{}
"""


def time_out_after(sync, function):
    """Returns whether the process was kept."""
    pid = sync.invoke().identity()["pid"]
    with pytest.raises(InvokeTimeout):
        sync.invoke(1000).apply(lambda driver: tools.time_out(function(driver)))
    return sync.invoke(60).identity()["pid"] == pid


def test_a_process_in_which_the_call_left_something_is_replaced(serve, sandbox, capfd):
    sync = serve(workers=1, kill_after=1000)
    reasons = {}
    for leave in leaving.DIRTY:
        assert not time_out_after(sync, lambda _, leave=leave: leave()), leave.__name__
        reasons[leave.__name__] = (
            capfd.readouterr().err.partition("after a timeout, ")[2].split("\n")[0]
        )
    assert reasons == {
        "connection_in_a_global": "a socket is still open",
        "datagram_socket": "a socket is still open",
        "pipe": "a pipe is still open",
        "half_written_file": "a file for writing is still open",
        "transaction_in_memory": "an SQLite transaction is still open",
        "thread": "a thread is still running",
        "native_thread": "a native thread is still running",
        "event_loop_with_a_task": "an event loop is still open",
        "held_lock": "a lock is still held",
        "held_reentrant_lock": "a lock is still held",
        "held_semaphore": "a lock is still held",
        "held_lock_of_processes": "a lock is still held",
        "locked_file": "a locked file is still open",
        "helper_process": "a process that it started was killed",
        "working_directory": "the working directory has changed",
        "environment": "the environment has changed",
        "standard_output": "a standard stream has changed",
        "signal_handler": "a signal's handler has changed",
        "umask": "the umask has changed",
        "socket_timeout": "the default timeout of sockets has changed",
    }


def test_a_driver_that_closes_what_it_opened_gets_the_cheap_reset(serve, sandbox):
    sandbox.write("tidy.py", POOL.format("import leaving, numpy"))
    sync = serve("tidy", workers=1, kill_after=1000)
    sync.invoke().echo(bytes(2**20))
    for _ in range(2):
        assert time_out_after(sync, leaving.what_a_tidy_driver_does)
    assert sync.invoke().apply(lambda _: leaving.user.get()) is None


def test_the_next_call_does_not_read_the_answer_on_a_global_socket(background, serve, sandbox):
    def ask(question):
        def method(_):
            connection = sys.modules["vendor"].connection
            connection.sendall(question)
            return tools.time_out() if question == b"slow" else connection.recv(100)

        return method

    def echo(connection):
        with connection, contextlib.suppress(ConnectionError):
            while data := connection.recv(100):
                connection.sendall(data)

    def accept(server):
        with contextlib.suppress(OSError):
            while True:
                background(echo, server.accept()[0])

    address = str(sandbox.path / "echo")
    connect = f"connection = socket.socket(socket.AF_UNIX)\nconnection.connect({address!r})"
    sandbox.write("vendor.py", POOL.format(connect))
    with socket.create_server(address, family=socket.AF_UNIX) as server:
        background(accept, server)
        try:
            sync = serve("vendor", workers=1, kill_after=1000)
            sys.modules["vendor"].connection.close()
            with pytest.raises(InvokeTimeout):
                sync.invoke().apply(ask(b"slow"))
            assert sync.invoke(60).apply(ask(b"next")) == b"next"
        finally:
            server.shutdown(socket.SHUT_RDWR)


class NeedsTheSdk:
    def __reduce__(self):
        return importlib.import_module, ("sdk",)


@pytest.mark.parametrize("mode", ["reset", "keep"])
@pytest.mark.parametrize("route", ["method", "swallowed", "argument"])
def test_an_interrupted_import_ends_the_process(serve, sandbox, mode, route):
    def swallow(_):
        with contextlib.suppress(BaseException):
            importlib.import_module("sdk")

    sandbox.write("sdk/core.py", "X = 1")
    sandbox.write(
        "sdk/__init__.py",
        "import tools\nfrom .core import X\ntools.exists('fast') or tools.time_out()\nY = core.X",
    )
    sync = serve(workers=1, kill_after=1000, after_timeout=mode)
    with pytest.raises(InvokeTimeout):
        if route == "argument":
            sync.invoke().echo(NeedsTheSdk())
        else:
            sync.invoke().apply(swallow if route == "swallowed" else lambda _: __import__("sdk"))
    sandbox.write("fast", "")
    assert sync.invoke(60).apply(lambda _: __import__("sdk").Y) == 1


@pytest.mark.parametrize("mode", ["reset", "restart"])
@pytest.mark.parametrize("stop_hook_waits", [False, True])
def test_an_executors_jobs_end_with_the_call(serve, sandbox, capfd, mode, stop_hook_waits):
    def submit(driver):
        leaving.kept.append(executor := ThreadPoolExecutor(2))
        leaving.write_many(executor)
        if stop_hook_waits:
            driver.on_worker_stop = executor.shutdown

    sync = serve(workers=1, after_timeout=mode, kill_after=0.5 if stop_hook_waits else 1000)
    pid = sync.invoke().identity()["pid"]
    assert not time_out_after(sync, submit)
    wait_for_death(pid)
    assert len(lines(sandbox.path / "effects")) < 10_000
    assert ("killing it" in capfd.readouterr().err) is stop_hook_waits


@pytest.mark.parametrize("mode", ["reset", "keep"])
def test_the_alarm_never_interrupts_after_request(serve, sandbox, mode):
    def slow_hook(driver):
        def after_request():
            del driver.after_request
            tools.expire()
            time.sleep(0.05)
            tools.note("hooks", "whole")

        driver.after_request = after_request

    sync = serve(workers=1, kill_after=1000, after_timeout=mode)
    with pytest.raises(InvokeTimeout):
        sync.invoke().apply(slow_hook)
    assert lines(sandbox.path / "hooks") == ["whole"]
    wait_until(lambda: sync.worker_info()[0].timeouts == 1)


def test_the_check_sees_a_templates_locks_and_copies_none_of_its_memory(serve, sandbox):
    made = "import threading\nlock = threading.Lock()\nrows = [[] for _ in range(500_000)]"
    sandbox.write("large.py", POOL.format(made))
    sync = serve("large", workers=1, preload=True, kill_after=1000)
    worker = psutil.Process(sync.invoke().identity()["pid"])
    before = worker.memory_full_info().uss
    assert time_out_after(sync, id)
    assert worker.memory_full_info().uss < before + 10 * 2**20
    assert not time_out_after(sync, lambda _: sys.modules["large"].lock.acquire())
