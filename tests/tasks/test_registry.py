"""The job that runs is the one that was asked for, with its arguments."""

import functools
import importlib
import re
import sys

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gsyncinvoke import ConfigError
from gsyncinvoke.tasks import Job, Task, TaskQueue
from gsyncinvoke.tasks._values import parse_json, to_json

TWICE = "would run in place of the other"


class Mail:
    def run(user):
        pass


class Purge:
    def run(user):
        pass


def make_job(tasks, limit, **options):
    @tasks.job(**options)
    def purge():
        return limit

    return purge


def make_task(limit):
    class Walk(Task):
        def items(self):
            return range(limit)

        def do(self, item):
            super().on_worker_stop()

    return Walk


def test_two_functions_cannot_share_a_name():
    tasks = TaskQueue()
    tasks.job(Mail.run)
    tasks.job(Mail.run)
    with pytest.raises(ConfigError, match=rf"Mail.run \(line \d+\) and .*Purge.run .*{TWICE}"):
        tasks.job(Purge.run)
    with pytest.raises(ConfigError, match=TWICE):
        tasks.register(name="run")(make_task(1))
    tasks.job(name="purge.run")(Purge.run)


def test_what_a_factory_makes_twice_is_the_same_only_with_the_same_values():
    tasks = TaskQueue()
    for register in (lambda n: make_job(tasks, n), lambda n: tasks.register(make_task(n))):
        register(1)
        register(1)
        with pytest.raises(ConfigError, match=TWICE):
            register(2)


@pytest.mark.quick
def test_a_module_may_be_reloaded_but_may_not_define_a_name_twice(sandbox, monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "TASKS", tasks := TaskQueue(), raising=False)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    source = f"from {__name__} import TASKS\n@TASKS.job\ndef send(): return %d\n"
    sandbox.write("reloaded.py", source % 1)
    module = importlib.import_module("reloaded")
    try:
        sandbox.write("reloaded.py", source % 2)
        importlib.reload(module)
        assert tasks._registry.work["send"]() == 2
        sandbox.write("reloaded.py", source % 3 + source % 4)
        with pytest.raises(ConfigError, match=TWICE):
            importlib.reload(module)
    finally:
        del sys.modules["reloaded"]


@pytest.mark.quick
def test_only_what_was_registered_can_be_submitted(sandbox):
    tasks = TaskQueue(f"sqlite:///{sandbox.path}/tasks.db")
    tasks.job(Mail.run)
    walk = tasks.register(name="tasks.walk")(make_task(1))
    with pytest.raises(ConfigError, match=r"Purge\.run is not registered"):
        tasks.submit(TaskQueue().job(Purge.run), {"user": 1})
    with pytest.raises(ConfigError, match="No task named 'Walk'"):
        tasks.submit(type("Walk", (walk,), {}))
    task_id = tasks.submit(walk)
    assert [(t.id, t.name) for t in tasks.search(name=walk)] == [(task_id, "tasks.walk")]


@pytest.mark.parametrize("name", ["", " ", 7, "x" * 256])
def test_a_bad_name_is_refused(name):
    with pytest.raises(ConfigError, match="name"):
        TaskQueue().job(name=name)(Mail.run)


def transparent(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return args, kwargs, function(*args, **kwargs)

    return wrapper


def supplying(function):
    return functools.wraps(function)(lambda *args, **kwargs: function("db", *args, **kwargs))


def taking(function):
    return functools.wraps(function)(lambda x, *args, b=0, **more: (x, b, function(*args, **more)))


@st.composite
def signatures(draw):
    names = iter(draw(st.permutations(["a", "b", "c", "d", "args", "kwargs"])))
    parts, default = [], ""
    for end in ("/", None):
        count = draw(st.integers(0, 1 if end else 2))
        for _ in range(count):
            default = default or draw(st.sampled_from(["", "='default'"]))
            parts.append(next(names) + default)
        parts += [end] if count and end else []
    rest = draw(st.booleans()) and f"*{next(names)}"
    keyword = draw(st.booleans()) and next(names) + draw(st.sampled_from(["", "=None"]))
    parts += [rest or (keyword and "*"), keyword, draw(st.booleans()) and f"**{next(names)}"]
    return ", ".join(filter(None, parts))


VALUES = st.sampled_from([0, 1, "text", [], ["--dry-run"], {}, {"a": 1}])


@pytest.mark.slow
@settings(max_examples=200)
@given(
    signatures(),
    st.sampled_from([lambda function: function, transparent, supplying, taking]),
    st.lists(VALUES, max_size=3),
    st.dictionaries(st.sampled_from(["a", "b", "c", "args", "kwargs", "self"]), VALUES, max_size=2),
)
@example("*args, **kwargs", lambda function: function, ["backup"], {"args": ["--dry-run"]})
@example("*args, **kwargs", lambda function: function, [], {"args": ["--dry-run"]})
@example("a, /, **kwargs", lambda function: function, [0], {"a": 1})
@example("db, user", supplying, [7], {})
@example("db, user", supplying, [], {"user": 7})
@example("user", transparent, [], {"user": 7})
def test_a_stored_call_is_the_call(signature, decorate, args, kwargs):
    def submit(job, params):
        job._check_params(stored := parse_json(to_json(params, "params")))
        again = job._to_arguments(stored)
        return job(*again[0], **again[1])

    job = Job(decorate(eval(f"lambda {signature}: locals()")), "job", submit, print)
    try:
        expected = job(*args, **kwargs)
    except TypeError:
        with pytest.raises(TypeError):
            job.submit(*args, **kwargs)
    else:
        try:
            assert job.submit(*args, **kwargs) == expected
        except TypeError as error:
            # `inspect` refuses a keyword that has the name of a positional-only parameter.
            assert re.search("positional.only", str(error)) and "/, " in signature


def test_arguments_are_stored_by_name_where_that_is_exact():
    def command(name, *args, **kwargs):
        pass

    job = Job(command, "command", lambda _, params: params, print)
    assert job.submit("backup", 1, fast=True) == {"name": "backup", "args": (1,), "fast": True}
    # As release 0.2 stored and ran it.
    assert job._to_arguments({"name": "a", "args": ["b"], "c": 1}) == (["a", "b"], {"c": 1})
    with pytest.raises(TypeError, match="args must be a list"):
        job._check_params({"name": "backup", "args": "text"})
