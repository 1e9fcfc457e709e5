import compileall
import contextlib
import gc
import importlib
import inspect
import json
import shutil
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import forking
import preimported
import pytest
from harness import PATIENCE, ROOT, Gate, Sandbox, wait_until
from hypothesis import settings

import gsyncinvoke
from gsyncinvoke._caller import call
from gsyncinvoke._core import context
from gsyncinvoke._launcher.generation import Generations
from gsyncinvoke._os import native
from gsyncinvoke._supervisor.spec import Spec
from gsyncinvoke.testing import inline

pytest_plugins = ["databases", "tasking"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell's `&` and nohup ignore these, and every process that the tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGQUIT, signal.SIG_DFL)
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)


NOT_QUICK = {"postgresql", "mariadb", "browser"}


def pytest_sessionstart(session):
    """Thousands of processes import this code, and Python may be told not to write bytecode."""
    if not hasattr(session.config, "workerinput"):
        for folder in ("gsyncinvoke", "examples", "tests/apps", "tests/integrations/apps"):
            compileall.compile_dir(ROOT / folder, quiet=2)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "dont_write_bytecode", False)
        result = yield
    # Or every collection of garbage would walk all the libraries that the tests import.
    gc.freeze()
    return result


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`make quick` runs what starts no process of its own, and what is marked as quick."""
    # The longest tests are at the top level. Run last, they would leave the other cores idle.
    items.sort(key=lambda item: item.path.parent != ROOT / "tests")
    for item in items:
        params = item.callspec.params.values() if hasattr(item, "callspec") else ()
        uses = {*item.fixturenames, *(each for each in params if isinstance(each, str))}
        # `make quick` does not build mysqlclient.
        if uses & NOT_QUICK or "mysqldb" in item.name:
            item.add_marker("slow")
        elif "request" in inspect.signature(item.function).parameters:
            pass  # It may ask for any fixture while it runs.
        elif "sandbox" not in uses or ("shared" in uses and "serve" not in uses):
            item.add_marker("quick")


@contextlib.contextmanager
def _new_sandbox():
    # Not tmp_path, which is too long for sockets and closed to other users.
    box = Sandbox(tempfile.mkdtemp(prefix="gsi", dir="/tmp"))
    try:
        with contextlib.closing(box):
            yield box
    finally:
        shutil.rmtree(box.path)


@pytest.fixture
def sandbox(request, monkeypatch):
    is_thorough = request.path.parent.name not in ("tasks", "integrations", "operation")
    modules = forking.FOR_POOLS if is_thorough else forking.FOR_TASKS
    supervisors = preimported.Supervisors(lambda: forking.server(modules, has_apps=False))
    monkeypatch.setattr(native, "posix_spawn", supervisors.posix_spawn)
    monkeypatch.setattr(native, "waitpid", supervisors.waitpid)
    with _new_sandbox() as box:
        box.is_thorough = is_thorough
        for name, value in box.marks.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(tempfile, "tempdir", str(box.temp))
        monkeypatch.syspath_prepend(box.path)
        yield box


@pytest.fixture(scope="module")
def module_sandbox():
    """For a server that all the tests of a module share."""
    with _new_sandbox() as box:
        yield box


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


class SharedPool:
    """A generation that outlives its tests. Its $SANDBOX is a link to the present test's."""

    def __init__(self, box, module, settings):
        self.temp = box.temp
        self._link = box.path / "current"
        self._link.symlink_to(box.path)
        env = {**box.marks, "SANDBOX": str(self._link), "POOL": settings}
        self.generations = Generations()
        self._binding = self.generations.start_next(Spec([module]), box.temp, env).binding

    @contextlib.contextmanager
    def lent_to(self, sandbox):
        self._link.unlink()
        self._link.symlink_to(sandbox.path)
        sandbox.temp_dirs.append(self.temp)
        context.bind(self._binding)
        try:
            yield
            wait_until(lambda: _is_full(sandbox), "full capacity")
        finally:
            context.unbind(self._binding)
            self._link.unlink()
            self._link.symlink_to(self._link.parent)


@pytest.fixture(scope="session")
def shared_pools():
    pools = {}
    with contextlib.ExitStack() as stack:

        def get(module, settings):
            if (module, settings) not in pools:
                box = stack.enter_context(_new_sandbox())
                pools[module, settings] = SharedPool(box, module, settings)
                stack.callback(pools[module, settings].generations.stop, PATIENCE)
            return pools[module, settings]

        yield get


@pytest.fixture
def shared(shared_pools, sandbox, gate, monkeypatch):
    """As `serve`, for a module of tests/apps, but tests with the same arguments share one pool.

    So its counters do not start at zero, its start hook has run before the test, its log is not
    in `capfd`, and its processes are not in `sandbox.processes()`.
    """
    with contextlib.ExitStack() as stack:

        def start(module="kit", **pool):
            monkeypatch.setenv("POOL", settings := json.dumps(pool, sort_keys=True))
            sync = importlib.import_module(module).sync
            stack.callback(sys.modules.pop, module)
            stack.enter_context(shared_pools(module, settings).lent_to(sandbox))
            return sync

        sys.modules.pop("kit", None)
        yield start
        gate.open()


@pytest.fixture
def serve_inline(sandbox):
    with contextlib.ExitStack() as stack:

        def start(module="kit", **_):
            stack.enter_context(inline(sync := importlib.import_module(module).sync))
            stack.callback(sys.modules.pop, module)
            return sync

        yield start


@pytest.fixture(params=["served", pytest.param("inline", marks=pytest.mark.quick)])
def serve_or_inline(request, serve, serve_inline):
    """For what must behave alike in real workers and under `inline`."""
    return serve if request.param == "served" else serve_inline


@pytest.fixture(params=["served", "inline"])
def shared_or_inline(request, shared, serve_inline):
    return shared if request.param == "served" else serve_inline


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
