"""What a large message leaves behind."""

import os
import socket

import psutil
import pytest
from harness import shared_buffers, wait_until

from gsyncinvoke import InvokeError, InvokeTimeout, SerializationError
from gsyncinvoke._worker import serve as serving_loop

LARGE = 48 * 2**20


@pytest.mark.parametrize("traffic", [None, 1, 100_000])
def test_the_memory_of_a_burst_is_given_back(serve, background, traffic):
    def is_given_back():
        if traffic is not None:
            sync.invoke().echo(bytes(traffic))
        return sum(shared_buffers(os.getpid())) < 2**20

    sync = serve()
    sync.broadcast().apply(lambda _: setattr(serving_loop, "_TIDY_INTERVAL", 0.05))
    for call in [background(sync.invoke(60).echo, bytes(2**24)) for _ in range(6)]:
        call.result()
    wait_until(is_given_back)
    assert sync.invoke().echo(b"x" * 2**20) == b"x" * 2**20


def test_kept_connections_leave_most_descriptors_to_the_application(serve, caller):
    serve(workers=24, preload=True)
    other = caller("call_with_few_descriptors", 24)
    assert other.wait() == 0
    assert int(other.output) <= 32


def test_connections_to_workers_that_have_gone_are_closed(serve, sandbox):
    def connections(calls=1):
        for _ in range(calls):
            sync.invoke().echo(0)
        return sum(
            each.type == socket.SOCK_STREAM for each in psutil.Process().net_connections("unix")
        )

    sync = serve(workers=8, preload=True)
    alone = connections()
    wait_until(lambda: connections(200) == alone + 7)
    assert sandbox.cli("scale", "Kit", 1, "--temp-dir", sandbox.temp).returncode == 0
    wait_until(lambda: len(sync.worker_info()) == 1)
    wait_until(lambda: connections() <= alone)


@pytest.mark.parametrize(
    ("action", "error"),
    [
        ("error", ValueError),
        ("own_error", InvokeError),
        ("timeout", InvokeTimeout),
        ("unpicklable", SerializationError),
        ("stream", ValueError),
    ],
)
def test_the_arguments_of_a_failed_call_are_given_back(shared, action, error):
    def outcome(hook):
        try:
            reply = getattr(sync.invoke(100), action)(b"x" * LARGE, hook=hook)
            return list(reply)[-1] if action == "stream" else reply
        except Exception as raised:
            return type(raised)

    def heap():
        """Without the shared buffer, which another test watches."""
        return (memory := worker.memory_info()).rss - memory.shared

    sync = shared("failing")
    worker = psutil.Process(sync.invoke().pid())
    before = heap()
    # A result that cannot travel is found after the hooks.
    expected = [error] * 3 if action == "unpicklable" else [error, KeyError, "fallback"]
    assert [outcome(hook) for hook in ("raise", "replace", "answer")] == expected
    assert sync.invoke().pid() == worker.pid
    assert heap() < before + LARGE / 2


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="only a memfd is mapped")
def test_a_kept_error_keeps_no_descriptor(shared):
    class Unreadable:
        def __reduce__(self):
            return int, ("not a number",)

    def buffers():
        maps = psutil.Process().memory_maps()
        return sum("memfd:gsyncinvoke" in mapping.path for mapping in maps)

    sync = shared(workers=1, kill_after=1000)
    before = buffers()
    with pytest.raises(SerializationError) as kept:
        sync.invoke().apply(lambda driver: (bytes(2**20), Unreadable()))
    assert buffers() == before
    assert "cannot be unpickled" in str(kept.value)
