import queue
import runpy
import socket
import sys
import threading

import pytest
import tools
from harness import Server, lines, wait_until
from manual import write_code
from tools import BRIEF

from gsyncinvoke import InvokeTimeout, SerializationError, WorkerLost
from gsyncinvoke._core import context


def test_items_are_made_only_when_asked_for(shared, sandbox):
    sync = shared(workers=1, kill_after=1000)
    stream = sync.invoke().count(5)
    assert (next(stream), next(stream)) == (0, 1)
    assert lines(sandbox.path / "made") == ["0", "1"]
    assert sync.worker_info()[0].state == "busy"
    assert list(stream) == [2, 3, 4]
    assert sync.worker_info()[0].state == "idle"
    assert list(sync.invoke().count(0)) == []


def test_a_function_streams_large_items(shared):
    def chunks():
        for number in range(20):
            yield bytes([number]) * 2**20

    assert list(shared().offload(chunks)()) == list(chunks())


@pytest.mark.parametrize("taken", [0, 2])
@pytest.mark.parametrize("is_closed", [True, False])
def test_closing_or_dropping_frees_the_worker(shared, sandbox, taken, is_closed):
    sync = shared(workers=1, kill_after=1000)
    stream = sync.invoke(1000).count(1000)
    assert [next(stream) for _ in range(taken)] == list(range(taken))
    if is_closed:
        stream.close()
    else:
        del stream
    assert sync.invoke().echo(1) == 1
    assert lines(sandbox.path / "closed") == (["1000"] if taken else [])


@pytest.mark.parametrize(
    ("ending", "error"),
    [
        (lambda: 1 / 0, ZeroDivisionError),
        (tools.time_out, InvokeTimeout),
        (tools.hold_the_gil, InvokeTimeout),
        (tools.segfault, WorkerLost),
        (lambda: (n for n in ()), SerializationError),
    ],
)
def test_a_failure_is_raised_from_the_iterator(serve, ending, error):
    sync = serve(workers=1, kill_after=0.2 if ending is tools.hold_the_gil else 1000)
    stream = sync.invoke(BRIEF if ending is tools.hold_the_gil else 60).count(2, ending)
    assert (next(stream), next(stream)) == (0, 1)
    with pytest.raises(error):
        next(stream)
    assert sync.invoke().echo(1) == 1


def test_the_budget_covers_a_slow_reader(shared, sandbox):
    sync = shared(workers=1, kill_after=1000)
    stream = sync.invoke(BRIEF).count(10)
    assert next(stream) == 0
    assert sync.invoke().echo(1) == 1
    assert lines(sandbox.path / "closed") == ["10"]
    with pytest.raises(InvokeTimeout):
        next(stream)


def test_a_client_that_leaves_starlette_frees_the_worker(shared, sandbox):
    sync = shared(workers=1, kill_after=1000)
    uvicorn = (sys.executable, "-m", "uvicorn", "streaming:app", "--fd")
    env = {context.RUNTIME_VARIABLE: context.bindings()[0].directory}
    server = Server(sandbox, lambda fd: (*uvicorn, fd), env=env)
    for path in (b"/def", b"/async"):
        with socket.create_connection(("127.0.0.1", server.port)) as client:
            client.sendall(b"GET %s HTTP/1.1\r\nHost: shop\r\n\r\n" % path)
            while b"token" not in (data := client.recv(1000)):
                assert data
        wait_until(lambda: sync.worker_info()[0].is_available)


@pytest.mark.parametrize("is_joined", [False, True])
def test_a_thread_that_outlives_its_stream_is_logged_once(serve, capfd, is_joined):
    def tokens():
        (thread := threading.Thread(target=(stop := threading.Event()).wait, daemon=True)).start()
        try:
            yield 1
        finally:
            if is_joined:
                stop.set()
                thread.join()

    sync = serve(workers=1)
    assert [next(sync.offload(tokens)()) for _ in range(2)] == [sync.invoke().echo(1)] * 2
    assert capfd.readouterr().err.count("started is still running") == (0 if is_joined else 1)


def test_the_manuals_token_stream_stops_its_thread(shared, sandbox):
    def complete():
        def generate(streamer, stopping_criteria):
            while not any(is_done([], None) for is_done in stopping_criteria):
                tokens.put("token")
            tools.note("stops", "stopped")

        tokens = queue.SimpleQueue()
        return runpy.run_path(recipe)["stream"](generate, iter(tokens.get, None))

    write_code(sandbox, "docs/reference/models.rst")
    recipe, sync = str(sandbox.path / "tokens.py"), shared(workers=1, kill_after=1000)
    stream = sync.offload(complete)()
    assert next(stream) == "token"
    stream.close()
    sync.invoke().echo("the worker is free")
    assert lines(sandbox.path / "stops") == ["stopped"]
