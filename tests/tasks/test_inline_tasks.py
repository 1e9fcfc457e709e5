"""What an application sees of its jobs. It is the same under `inline` and with real workers."""

import asyncio
import contextlib
import contextvars
import importlib
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import date, timedelta
from unittest import mock

import flask
import pytest
from harness import CLI, PATIENCE

from gsyncinvoke import ConfigError
from gsyncinvoke.tasks import ItemFailed, Task, TaskQueue, current_job
from gsyncinvoke.testing import inline

HOUR = timedelta(hours=1)


@pytest.fixture(scope="module", params=["inline", pytest.param("real", marks=pytest.mark.slow)])
def served_app(request, module_sandbox):
    url = f"sqlite:///{module_sandbox.path}/{request.param}.db"
    settings = json.dumps({"url": url, "job_workers": {"default": 1, "slow": 1}})
    with mock.patch.dict("os.environ", QUEUE=settings):
        app = importlib.import_module("behaving")
    del sys.modules["behaving"]
    app.is_inline = request.param == "inline"
    if not app.is_inline:
        module_sandbox.start(*CLI, "tasks", "-A", "behaving", "work", env={"QUEUE": settings})
    yield app
    app.tasks._access.close()
    assert (module_sandbox.path / f"{request.param}.db").exists() != app.is_inline


@pytest.fixture
def app(served_app, request):
    """`app.end(id)` is that task once it has finished, and `app.owner` is this test's own."""
    app = served_app
    with inline(app.tasks, run=False) if app.is_inline else contextlib.nullcontext() as queue:

        def end(task_id, raises=None):
            if app.is_inline:
                with pytest.raises(raises) if raises else contextlib.nullcontext():
                    queue.drain()
            return app.tasks.wait(task_id, PATIENCE)

        app.end, app.owner = end, request.node.name
        yield app


def test_values_are_stored_and_read_back(app):
    job_id = app.echo.submit((1, date(2030, 1, 31)), args=["--dry-run"])
    assert app.end(job_id).result == [[[1, date(2030, 1, 31)]], {"args": ["--dry-run"]}]
    with pytest.raises(ConfigError, match="must be JSON"):
        app.echo.submit(object())


def test_a_job_knows_itself(app):
    info = app.end(job_id := app.export.using(owner="shop-1").submit(7))
    assert info.result == [job_id, "reports.export", "shop-1", 1, True, False]
    assert (info.name, info.queue, info.tries, info.progress) == (
        "reports.export",
        "slow",
        1,
        (2, 3),
    )
    assert app.end(app.export.using(queue="default").submit(7)).queue == "default"
    assert current_job() is None


def test_a_result_that_is_not_wanted_is_not_looked_at(app):
    info = app.end(app.charge.submit())
    assert (info.status, info.result, info.memo) == ("done", None, "")


@pytest.mark.parametrize(("failures", "is_last_try"), [(1, False), (2, True)])
def test_a_job_is_tried_again(app, failures, is_last_try):
    info = app.end(app.flaky.submit(failures))
    assert (info.status, info.tries, info.result) == ("done", failures + 1, is_last_try)


@pytest.mark.parametrize(
    ("kind", "error", "tries"),
    [("os", ConnectionError, 3), ("value", ValueError, 1), ("final", ItemFailed, 1)],
)
def test_a_last_failure_is_stored_with_its_traceback(app, kind, error, tries):
    info = app.end(app.flaky.submit(9, kind), error)
    assert (info.status, info.tries) == ("failed", tries)
    for text in (info.traceback, app.tasks.failures(info.id)[0].traceback):
        assert "in connect" in text and "KeyError: 'currency'" in text
        assert text.rstrip().endswith(f"{error.__name__}: {kind}")


def test_a_job_that_exits_is_in_doubt(app):
    info = app.end(app.leave.submit(), SystemExit)
    assert (info.status, info.tries, app.tasks.failures(info.id)[0].in_doubt) == ("failed", 1, True)


def test_slowing_down_uses_no_try(app):
    assert app.end(app.slowed.submit(app.owner)).result == 1


def test_a_key_drops_a_duplicate_and_a_lock_queues_it(app):
    later = app.echo.using(key=app.owner, run_at=HOUR)
    assert later.submit(1) == (first := later.submit(2))
    assert abs((info := app.tasks.get(first)).run_at - info.created_at - HOUR).total_seconds() < 1
    assert app.tasks.cancel(first)
    ids = [app.echo.using(lock=app.owner, priority=n, queue=queue).submit() for n, queue in QUEUES]
    older, newer = map(app.end, ids)
    assert older.ended_at <= newer.started_at


QUEUES = [(0, "slow"), (9, "default")]


def test_a_task_ends_with_failures_and_then_its_job_runs(app):
    task_id = app.tasks.submit(app.Import, {"rows": [1, "value", "os", 4]}, owner=app.owner)
    info = app.end(task_id, ValueError)
    assert (info.name, info.status, info.progress) == ("import", "done", (4, 4))
    assert [each.item for each in app.tasks.failures(task_id)] == ["value", "os"]
    (summary,) = app.tasks.search(name=app.summarise, owner=app.owner)
    assert (app.end(summary.id).result, summary.queue) == (["done", 2, 2], "slow")
    assert app.tasks.search(owner=app.owner, has_failures=True) == [info]


def test_a_job_can_submit_others_and_does_not_fail_with_them(app):
    parent = app.end(app.delegate.submit(), ValueError)
    assert (parent.status, app.end(parent.result).status) == ("done", "failed")


def test_a_running_job_learns_that_it_is_cancelled(app):
    assert app.end(app.cancel_itself.submit()).status == "cancelled"
    assert app.end(app.echo.submit()).status == "done"


def test_all_that_match_are_retried_or_cancelled(app):
    ids = [app.flaky.using(owner=app.owner).submit(9, "value") for _ in range(12)]
    other = app.flaky.submit(9, "value")
    before = app.end(other, ValueError)
    assert app.tasks.retry_all(name=app.echo, owner=app.owner) == 0
    assert app.tasks.retry_all(name=app.flaky, owner=app.owner) == 12
    assert app.end(ids[-1], ValueError).ended_at >= before.ended_at
    assert app.tasks.get(other) == before
    waiting = [app.echo.using(owner=app.owner, run_at=HOUR).submit() for _ in range(2)]
    assert app.tasks.cancel_all(name=app.echo, owner=app.owner) == 2
    assert [app.tasks.wait(each, 0).status for each in waiting] == ["cancelled"] * 2
    with pytest.raises(ConfigError, match="name or an owner"):
        app.tasks.cancel_all()


def test_a_wait_has_an_end(app):
    job_id = app.echo.using(run_at=HOUR).submit()
    with pytest.raises(TimeoutError):
        app.tasks.wait(job_id, 0.02)
    app.tasks.cancel(job_id)


only_inline = pytest.mark.parametrize("served_app", ["inline"], indirect=True)


@only_inline
def test_a_submit_that_is_due_runs_before_it_returns(app):
    with inline(app.tasks) as queue:
        assert app.tasks.search() == []
        assert app.tasks.get(app.echo.submit(1)).result == [[1], {}]
        later = app.echo.using(run_at=HOUR).submit()
        with pytest.raises(ValueError):
            app.delegate.submit()
        assert [t.status for t in app.tasks.search(limit=3)] == ["failed", "done", "pending"]
        with pytest.raises(ValueError):
            app.tasks.retry_all()
        app.chain.submit(100)
        assert len(app.tasks.search(name=app.chain, status="done", limit=200)) == 101
        queue.drain()
        assert app.tasks.get(later).status == "done"
    assert app.tasks.search() == []


@pytest.fixture
def tasks():
    return TaskQueue("postgresql://nobody@/unused?host=/nowhere")


def test_mocks_work_and_no_delay_or_rate_is_waited_for(tasks):
    send = mock.Mock(side_effect=[OSError, None, None])

    @tasks.job(retries=1, retry_delay=3600, rate=1 / 3600)
    def welcome(user):
        send(user, flask.has_request_context(), marker.get())

    marker = contextvars.ContextVar("marker", default=None)
    marker.set("the test's")
    site = flask.Flask(__name__)
    site.post("/signup")(lambda: str(welcome.submit(7)))
    with inline(tasks):
        assert [site.test_client().post("/signup").text for _ in range(2)] == ["1", "2"]
    assert send.mock_calls == [mock.call(7, False, None)] * 3


def test_each_thread_runs_its_own_job_and_gets_its_own_failure(tasks, monkeypatch):
    monkeypatch.setattr("gsyncinvoke.tasks._inline._LONGEST_TURN", PATIENCE)
    all_have_begun = threading.Barrier(6)

    @tasks.job
    def divide(by):
        return [12 // by, current_job().id, threading.get_ident()]

    def request(by):
        all_have_begun.wait()
        job_id = divide.submit(by)
        assert tasks.get(job_id).result == [12 // by, job_id, threading.get_ident()]

    with inline(tasks), ThreadPoolExecutor(6) as threads:
        errors = [each.exception() for each in [threads.submit(request, n) for n in range(6)]]
    assert isinstance(errors[0], ZeroDivisionError) and errors[1:] == [None] * 5


def test_a_job_may_wait_for_a_thread_that_submits(tasks, monkeypatch):
    monkeypatch.setattr("gsyncinvoke.tasks._inline._LONGEST_TURN", 0)

    @tasks.job
    def fan_out(count):
        with ThreadPoolExecutor() as threads:
            return list(threads.map(fan_out.submit, [0] * count))

    with inline(tasks):
        fan_out.submit(3)
        assert [each.status for each in tasks.search()] == ["done"] * 4


def test_a_job_may_start_an_event_loop_under_one(tasks):
    @tasks.job
    def fetch():
        return asyncio.run(asyncio.sleep(0, "page"))

    async def view():
        return fetch.submit()

    with inline(tasks):
        assert tasks.get(asyncio.run(view())).result == "page"


@pytest.mark.parametrize("hook", ["items", "on_worker_start"])
def test_an_error_outside_the_items_is_raised_too(tasks, hook):
    body = {"items": lambda _: [1], "do": print, hook: lambda *_: 1 / 0}
    broken = tasks.register(type("Broken", (Task,), body))
    with inline(tasks):
        with pytest.raises(ZeroDivisionError):
            tasks.submit(broken)
        assert (tasks.get(1).status, "ZeroDivision" in tasks.get(1).traceback) == ("failed", True)


def test_a_job_that_submits_itself_for_ever_is_stopped(tasks, monkeypatch):
    monkeypatch.setattr("gsyncinvoke.tasks._inline._MOST_SUBMITS", 20)

    @tasks.job
    def poll():
        poll.using(run_at=HOUR).submit()

    with inline(tasks) as queue:
        poll.submit()
        with pytest.raises(ConfigError, match="submits itself"):
            queue.drain()


def test_pytests_own_exceptions_pass_through(tasks):
    @tasks.job(retries=3)
    def check():
        pytest.fail("from the job")

    with inline(tasks), pytest.raises(pytest.fail.Exception, match="from the job"):
        check.submit()
