import sys

import pytest

from gsyncinvoke._core import context


@pytest.fixture
def caller(sandbox):
    """Starts a program of `callers` or `patched`, against the pool that this test calls."""

    def start(*arguments, module="callers"):
        env = {context.RUNTIME_VARIABLE: context.bindings()[0].directory}
        return sandbox.start(sys.executable, "-m", module, *arguments, env=env)

    return start
