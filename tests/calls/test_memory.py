"""What a large message leaves behind."""

import contextlib
import os

import psutil
import pytest
from harness import wait_until
from tools import BRIEF

from gsyncinvoke import InvokeError, SerializationError

LARGE = 48 * 2**20


def test_the_memory_of_a_large_message_is_given_back(serve):
    sync = serve(workers=1)
    sync.invoke().echo(bytes(2**24))
    (connection,) = sync._transport._line.connections._open
    wait_until(lambda: not connection.spool.holds_memory())
    assert sync.invoke().echo(b"x" * 2**20) == b"x" * 2**20


@pytest.mark.parametrize("action", ["error", "own_error", "timeout", "unpicklable", "stream"])
def test_the_arguments_of_a_failed_call_are_given_back(serve, action):
    sync = serve("failing")
    worker = psutil.Process(sync.invoke().pid())
    before = worker.memory_info().rss
    for hook in ("raise", "replace", "answer"):
        method = getattr(sync.invoke(BRIEF if action == "timeout" else 100), action)
        with contextlib.suppress(InvokeError, ValueError, KeyError):
            list(method(b"x" * LARGE, hook=hook))
    assert sync.invoke().pid() == worker.pid
    wait_until(lambda: worker.memory_info().rss < before + LARGE / 2)


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="only a memfd is mapped")
def test_a_kept_error_keeps_no_descriptor(serve):
    class Unreadable:
        def __reduce__(self):
            return int, ("not a number",)

    def spools():
        maps = psutil.Process().memory_maps()
        return sum("memfd:gsyncinvoke" in mapping.path for mapping in maps)

    sync = serve(workers=1)
    before = spools()
    with pytest.raises(SerializationError) as kept:
        sync.invoke().apply(lambda driver: (bytes(2**20), Unreadable()))
    assert spools() == before
    assert "cannot be unpickled" in str(kept.value)
