"""The public surface, which every later release must keep."""

import inspect
import math
import re
import sys
from pkgutil import iter_modules

import pytest
from harness import ROOT, defaults

import gsyncinvoke
import gsyncinvoke.testing
from gsyncinvoke import ConfigError, Driver, SyncInvoker, metrics, tasks, web
from gsyncinvoke.tasks import TaskQueue
from gsyncinvoke.tasks._worker.board import CurrentJob

TREE = {
    "Error": "Exception",
    "ConfigError": "Error",
    "InvokeError": "Error",
    "InvokeTimeout": "InvokeError TimeoutError",
    "PoolBusy": "InvokeTimeout",
    "PoolUnavailable": "InvokeError",
    "WorkerLost": "InvokeError",
    "ActionNotFound": "InvokeError",
    "MessageTooLarge": "InvokeError",
    "SerializationError": "InvokeError",
    "RemoteError": "InvokeError",
}
MEMBERS = {
    Driver: "action_not_found after_request on_exception on_request on_worker_start on_worker_stop "
    "request",
    gsyncinvoke.Integration: "around capture",
    gsyncinvoke.Request: "action args kwargs on_cancel remaining",
    SyncInvoker: "ainvoke aoffload asession broadcast invoke offload session worker_info",
    gsyncinvoke.Worker: "index pid",
    gsyncinvoke.WorkerInfo: "action busy_for busy_seconds calls errors index is_available pid "
    "restarts state timeouts",
    CurrentJob: "id is_cancelled is_last_try name owner progress try_number",
    tasks.ItemFailure: "error in_doubt item traceback",
    tasks.Job: "submit using",
    tasks.Task: "concurrency do id idempotent item_timeout items on_worker_start on_worker_stop "
    "owner params",
    tasks.TaskInfo: "created_at ended_at fail hosts id key lock memo modified_at name owner params "
    "priority progress queue result run_at started_at status success total traceback tries",
    TaskQueue: "cancel cancel_all failures get job pause prune register resume retry retry_all "
    "schedule search stats submit wait",
    tasks.TaskStats: "by_status dispatchers failed_items oldest_pending_seconds",
}
RETRIES = {"name": None, "retry_delay": 1.0, "retry_on": (Exception,)}
OPTIONS = {
    TaskQueue.job: {**RETRIES, "queue": "default", "result": True},
    TaskQueue.register: RETRIES,
    TaskQueue.retry_all: {"name": None, "owner": None, "in_doubt": False},
    TaskQueue.cancel_all: {"name": None, "owner": None},
    TaskQueue.search: {"has_failures": False},
    tasks.Job.using: {
        **dict.fromkeys(("owner", "key", "run_at", "connection", "lock", "queue")),
        "priority": 0,
    },
    gsyncinvoke.connect: {"temp_dir": None, "server_pid": None},
    gsyncinvoke.testing.inline: {"driver": None, "run": True},
}


def test_the_public_names():
    others = [
        "Driver",
        "Integration",
        "Request",
        "Status",
        "SyncInvoker",
        "Worker",
        "WorkerInfo",
        "attach",
        "batched",
        "connect",
        "serving",
    ]
    assert sorted(gsyncinvoke.__all__) == sorted([*TREE, *others])
    assert gsyncinvoke.testing.__all__ == ["inline"]


def test_the_public_modules():
    found = [each.name for p in (gsyncinvoke, tasks, web) for each in iter_modules(p.__path__)]
    public = [name for name in found if not name.startswith("_")]
    assert public == ["conf", "django", "metrics", "tasks", "testing", "web"]
    assert metrics.__all__ == ["PoolCollector", "TaskCollector"]
    assert web.__all__ == ["dashboard"]
    # It cannot be imported without Django 6.
    source = (ROOT / "gsyncinvoke/django.py").read_text()
    assert re.findall(r"^__all__ = (.*)", source, re.MULTILINE) == ['["Backend"]']


@pytest.mark.parametrize("kind", MEMBERS, ids=lambda kind: kind.__name__)
def test_a_class_has_exactly_these_members(kind):
    """Users' subclasses of Driver and Task may have any other name, so those two can gain none."""
    names = {*dir(kind), *inspect.get_annotations(kind)}
    assert sorted(name for name in names if not name.startswith("_")) == MEMBERS[kind].split()


@pytest.mark.parametrize("function", OPTIONS, ids=lambda function: function.__qualname__)
def test_a_function_has_these_options(function):
    assert OPTIONS[function].items() <= defaults(function).items()


def test_the_error_tree():
    for name, bases in TREE.items():
        assert [base.__name__ for base in getattr(gsyncinvoke, name).__bases__] == bases.split()


def test_the_defaults():
    assert defaults(SyncInvoker) == {
        "fallback": None,
        "driver": None,
        "name": None,
        "workers": 3,
        "kill_after": 1.0,
        "after_timeout": "reset",
        "start_timeout": 60.0,
        "max_message_size": 64 * 2**20,
        "max_waiting": None,
        "max_calls": None,
        "max_memory": None,
        "integrations": (),
        "reset_on": (),
        "cancel_abandoned": False,
        "preload": False,
        "max_workers": None,
        "idle_timeout": 60.0,
    }
    assert defaults(SyncInvoker.invoke) == {"timeout": 15.0}
    assert defaults(gsyncinvoke.attach) == {
        "temp_dir": None,
        "run_tasks": True,
        "report_blocking": None,
    }


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("driver", [Driver(), dict, "Users"]),
        ("name", ["", "a\nb", 3]),
        ("workers", [0, 257, "3", 2.0, True]),
        ("kill_after", [-1, None, math.nan]),
        ("after_timeout", ["kill"]),
        ("start_timeout", [0, math.inf]),
        ("max_message_size", [0, None]),
        ("max_waiting", [-1]),
        ("max_calls", [0]),
        ("max_memory", ["1G"]),
        ("reset_on", ["OSError", OSError(), [int], None]),
        ("cancel_abandoned", ["yes", 1]),
        ("preload", [None]),
        ("max_workers", [2, 257]),
        ("idle_timeout", [0]),
    ],
)
def test_a_bad_setting_is_named(name, values):
    for value in values:
        with pytest.raises(ConfigError, match=rf"^{name} is .*\. (Set|Pass) "):
            SyncInvoker(**{name: value})


@pytest.mark.parametrize(
    ("error", "values"), [(TypeError, [None, "5", True]), (ValueError, [0, -1, math.inf, math.nan])]
)
def test_a_bad_timeout_is_refused(error, values):
    for value in values:
        for method in (SyncInvoker().invoke, SyncInvoker().offload):
            with pytest.raises(error, match="timeout=15"):
                method(timeout=value)


@pytest.mark.quick
def test_importing_loads_nothing_that_gevent_patches(sandbox):
    script = """
import sys
before = set(sys.modules)
import gsyncinvoke.conf
gsyncinvoke.SyncInvoker()
print(*set(sys.modules) - before)
"""
    loaded = set(sandbox.run(sys.executable, "-c", script).stdout.split())
    assert "gsyncinvoke.conf" in loaded
    patched = {"socket", "ssl", "select", "selectors", "threading", "subprocess", "queue"}
    assert not loaded & {*patched, "gevent", "sqlalchemy", "click"}


def test_the_call_path_never_imports_sqlalchemy(serve):
    loaded = serve().invoke().apply(lambda _: list(sys.modules))
    assert not {"sqlalchemy", "gsyncinvoke.tasks", "gsyncinvoke._cli"} & set(loaded)


def test_mypy_checks_the_arguments_of_a_call(sandbox):
    sandbox.write(
        "views.py",
        """from gsyncinvoke import Driver, SyncInvoker, batched
class Users(Driver):
    def find_user(self, user_id: int) -> str: return ""
sync = SyncInvoker(Users)
@sync.offload(timeout=5)
def thumbnail(png: bytes) -> bytes: return png
name: str = sync.invoke().find_user(3)
sync.invoke().find_user("3")
sync.invoke().find_usr(3)
thumbnail("png")
functions = SyncInvoker()
class Model(Driver):
    @batched(max_size=4)
    def embed(self, texts: list[str]) -> list[float]: return []
    @batched(max_size=4)
    def parse(self, texts: list[str]) -> list[int | Exception]: return []
score: float = SyncInvoker(Model).invoke().embed("text")
number: int = SyncInvoker(Model).invoke().parse("text")
SyncInvoker(Model).invoke().embed(["text"])
with sync.session() as db: db.find_user("3")
""",
    )
    result = sandbox.run(
        "mypy", "--strict", "--follow-imports=silent", "views.py", env={"MYPYPATH": str(ROOT)}
    )
    errors = re.findall(r"views.py:(\d+): error: .*\[(.+)\]", result.stdout)
    assert errors == [
        ("8", "arg-type"),
        ("9", "attr-defined"),
        ("10", "arg-type"),
        ("19", "arg-type"),
        ("20", "arg-type"),
    ]
