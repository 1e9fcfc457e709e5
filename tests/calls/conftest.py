import sys
import time

import pytest

from gsyncinvoke._caller.call import Call
from gsyncinvoke._core import context


@pytest.fixture
def caller(sandbox):
    """Starts a program of `callers` or `patched`, against the pool that this test calls."""

    def start(*arguments, module="callers"):
        env = {context.RUNTIME_VARIABLE: context.bindings()[0].directory}
        return sandbox.start(sys.executable, "-m", module, *arguments, env=env)

    return start


@pytest.fixture
def impatient(monkeypatch, gate):
    """The next call's caller reaches its deadline as soon as the call has reached the gate.

    So no test waits for a budget, and no call times out before it has begun.
    """

    def sent(call, ticket, pid, deadline):
        monkeypatch.setattr(Call, "sent", real)
        gate.wait_for()
        real(call, ticket, pid, time.monotonic())

    real = Call.sent
    return lambda: monkeypatch.setattr(Call, "sent", sent)
