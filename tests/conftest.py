import contextlib
import importlib
import json
import shutil
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import Gate, Sandbox, wait_until
from hypothesis import settings

import gsyncinvoke
from gsyncinvoke._caller import call
from gsyncinvoke.testing import inline

pytest_plugins = ["databases", "tasking"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell's `&` and nohup ignore these, and every process that the tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGQUIT, signal.SIG_DFL)
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.fixture
def sandbox(monkeypatch):
    # Not tmp_path, which is too long for sockets and closed to other users.
    box = Sandbox(tempfile.mkdtemp(prefix="gsi", dir="/tmp"))
    for name, value in box.marks.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(tempfile, "tempdir", str(box.temp))
    monkeypatch.syspath_prepend(box.path)
    yield box
    try:
        box.close()
    finally:
        shutil.rmtree(box.path)


@pytest.fixture
def gate(sandbox):
    return Gate(sandbox)


@pytest.fixture
def background(gate):
    with ThreadPoolExecutor(64) as executor:
        yield executor.submit
        gate.open()


@pytest.fixture
def serve(sandbox, gate, monkeypatch):
    """Serves a test module's `sync` to this process. Afterwards it must be at full capacity."""
    with contextlib.ExitStack() as stack:

        def start(module="kit", **pool):
            monkeypatch.setenv("POOL", json.dumps(pool))
            sync = importlib.import_module(module).sync
            stack.callback(sys.modules.pop, module)
            stack.enter_context(gsyncinvoke.serving(module))
            stack.callback(wait_until, lambda: _is_full(sandbox), "full capacity")
            return sync

        sys.modules.pop("kit", None)
        yield start
        gate.open()


@pytest.fixture(params=["served", "inline"])
def serve_or_inline(request, serve):
    """For what must behave alike in real workers and under `inline`."""
    with contextlib.ExitStack() as stack:

        def start_inline(module="kit", **_):
            stack.enter_context(inline(sync := importlib.import_module(module).sync))
            stack.callback(sys.modules.pop, module)
            return sync

        yield serve if request.param == "served" else start_inline


@pytest.fixture
def prelude(sandbox, monkeypatch):
    """Runs some code first in the supervisor, from which the workers are forked."""
    site = sandbox.path / "site"
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=":")
    return lambda code: sandbox.write(site / "sitecustomize.py", code)


@pytest.fixture
def wide_margin(monkeypatch):
    """For tests of the worker's own answer to a timeout, which a busy machine would make late."""
    monkeypatch.setattr(call, "MARGIN", call.MARGIN * 1000)


def _is_full(sandbox):
    pools = sandbox.pools()
    return pools and all(
        [worker["state"] for worker in pool["workers"]] == ["idle"] * pool["size"] for pool in pools
    )
