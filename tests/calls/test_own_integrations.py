"""ContextVar entries and the user's own Integration, in real workers and under `inline`."""

import contextvars
import sys

import flask
import pytest
import tools
from harness import lines

from gsyncinvoke import ConfigError, Integration, InvokeTimeout, SyncInvoker
from gsyncinvoke.testing import inline


@pytest.fixture
def app(shared_or_inline):
    shared_or_inline("carrying")
    return sys.modules["carrying"]


def test_a_variable_has_the_callers_value_and_nothing_reaches_the_next_call(app):
    def calls():
        app.request_id.set("a1")
        assert app.sync.invoke().read() == ("a1", "kept")
        assert app.sync.offload(app.read_by_value)() == "a1"
        stream = app.sync.invoke().read_lazily()
        app.request_id.set("b2")
        assert list(stream) == ["a1", "a1"]
        with app.sync.session() as session:
            assert [session.read(), session.read()] == [("b2", "kept"), ("b2", "changed")]
        assert app.sync.broadcast().read() == [("b2", "kept")]

    contextvars.copy_context().run(calls)
    assert app.sync.invoke().read() == ("default", "kept")


def test_an_integration_surrounds_the_hooks_and_cannot_hide_an_error(app, sandbox):
    def fail(_):
        raise tools.Frozen(1)

    app.tenant.current = "shop"
    with pytest.raises(ZeroDivisionError):
        app.sync.invoke().apply(lambda _: 1 / 0)
    assert lines(sandbox.path / "around") == [
        *("enter shop", "on_request", "after_request", "ZeroDivisionError", "exit shop")
    ]
    with pytest.raises(tools.Frozen):
        app.sync.invoke().apply(fail)
    app.tenant.current = "unknown"
    with pytest.raises(LookupError):
        app.sync.invoke().record("never")
    assert lines(sandbox.path / "calls") == []


def test_an_integration_sees_a_timeout(shared, sandbox):
    with pytest.raises(InvokeTimeout):
        shared("carrying").invoke().time_out()
    assert lines(sandbox.path / "around")[-2:] == ["InvokeTimeout", "exit None"]


def test_a_nested_call_gets_the_sooner_deadline_and_the_variables(shared):
    def calls():
        sys.modules["carrying"].request_id.set("a1")
        return [sync.invoke(outer).ask_the_other_pool(inner) for outer, inner in budgets]

    sync, budgets = shared("carrying"), [(100, 1000), (1000, 100)]
    for remaining, request_id in contextvars.copy_context().run(calls):
        assert (10 < remaining < 100, request_id) == (True, "a1")


def test_inline_hides_the_web_request_as_a_worker_does(sandbox):
    from kit import Kit, sync

    with flask.Flask("test").test_request_context(), inline(sync, driver=(driver := Kit())):
        with pytest.raises(RuntimeError, match="outside of request context"):
            sync.invoke().apply(lambda _: sys.modules["flask"].request.path)
        assert sync.invoke().identity()["driver"] == driver.token


@pytest.mark.parametrize(
    ("entries", "words"),
    [("flask", "Pass a list"), (["falsk"], "one of 'flask'"), ([Integration], "an instance")],
)
def test_a_bad_entry_is_named(entries, words):
    with pytest.raises(ConfigError, match=words):
        SyncInvoker(integrations=entries)


def test_a_library_that_is_not_installed_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "structlog", None)
    with pytest.raises(ConfigError, match="pip install structlog"):
        SyncInvoker(integrations=["structlog"])
