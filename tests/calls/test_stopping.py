"""on_cancel, cancel_abandoned and reset_on."""

import signal
import sqlite3
import threading
import time

import pytest
import tools
from harness import lines, wait_until

from gsyncinvoke import ConfigError, InvokeTimeout

ENDLESS = "WITH RECURSIVE n(i) AS (SELECT expire() UNION ALL SELECT 1 FROM n) SELECT max(i) FROM n"


@pytest.mark.parametrize("mode", ["reset", "restart"])
def test_a_call_that_ends_when_it_is_cancelled_keeps_its_driver(serve, mode):
    def query(driver):
        driver.request.on_cancel(driver.db.interrupt)
        driver.db.create_function("expire", 0, tools.expire)
        driver.db.execute(ENDLESS)

    sync = serve("bank", kill_after=1000, after_timeout=mode)
    before = sync.invoke().identity()
    with pytest.raises(InvokeTimeout):
        sync.invoke(1000).apply(query)
    assert sync.invoke().identity() == before
    assert sync.worker_info()[0].timeouts == 1


def test_a_call_that_ignores_its_cancel_is_interrupted(serve, sandbox, capfd):
    def ignore(driver):
        driver.request.on_cancel(lambda: 1 / 0)
        driver.request.on_cancel(lambda: tools.note("cancelled", threading.get_ident() != main))
        main = threading.get_ident()
        tools.time_out()

    sync = serve(workers=1, kill_after=1000)
    before = sync.invoke().identity()
    with pytest.raises(InvokeTimeout):
        sync.invoke(1000).apply(ignore)
    after = sync.invoke().identity()
    assert (after["pid"], after["driver"] == before["driver"]) == (before["pid"], False)
    assert lines(sandbox.path / "cancelled") == ["True"]
    assert "A callback of on_cancel raised" in capfd.readouterr().err


def test_no_call_begins_while_a_callback_runs(shared, sandbox, gate, background):
    def slow_cancel(driver):
        driver.request.on_cancel(lambda: tools.wait_at("gate"))
        tools.expire()
        while not tools.exists("gate.reached"):
            time.sleep(0.005)

    sync = shared(workers=1, kill_after=1000)
    first = background(sync.invoke(1000).apply, slow_cancel)
    gate.wait_for()
    second = background(sync.invoke(1000).record, "second")
    sandbox.wait_for_waiting(1)
    assert lines(sandbox.path / "calls") == []
    gate.open()
    assert (type(first.exception()), second.result()) == (InvokeTimeout, "second")


def test_a_callback_belongs_to_its_own_call(shared, sandbox):
    def register(driver):
        driver.old_request = driver.request
        driver.request.on_cancel(lambda: tools.note("cancelled", "old"))

    def register_late(driver):
        driver.old_request.on_cancel(lambda: tools.note("cancelled", "late"))
        driver.request.on_cancel(lambda: tools.note("cancelled", "own"))
        tools.time_out()

    sync = shared(workers=1, kill_after=1000)
    sync.invoke().apply(register)
    with pytest.raises(InvokeTimeout), sync.session(1000) as session:
        session.apply(register)
        session.apply(register_late)
    assert lines(sandbox.path / "cancelled") == ["own"]
    with pytest.raises(ConfigError, match="without calling it"):
        sync.invoke().apply(lambda driver: driver.request.on_cancel(None))


@pytest.mark.parametrize("cancels", [True, False])
def test_the_call_of_a_caller_that_has_died(serve, caller, sandbox, gate, cancels):
    sync = serve(workers=1, cancel_abandoned=cancels, kill_after=1000)
    other = caller("hold")
    gate.wait_for()
    other.signal(signal.SIGKILL)
    other.wait()
    if not cancels:
        gate.open()
    assert sync.invoke(60).echo(1) == 1
    assert (len(lines(sandbox.path / "finished")), sync.worker_info()[0].timeouts) == (
        not cancels,
        cancels,
    )


def test_closing_a_stream_is_not_abandoning_a_call(serve, sandbox):
    def slow_to_close(_):
        try:
            yield 1
        finally:
            time.sleep(0.1)
            tools.note("closed", "whole")

    sync = serve(workers=1, cancel_abandoned=True)
    assert next(sync.invoke().apply(slow_to_close)) == 1
    wait_until(lambda: sync.worker_info()[0].is_available)
    assert (lines(sandbox.path / "closed"), sync.worker_info()[0].timeouts) == (["whole"], 0)


def test_reset_on_builds_the_driver_again(serve, sandbox):
    sandbox.write(
        "resetting.py",
        "import bank, gsyncinvoke, sqlite3\n"
        "sync = gsyncinvoke.SyncInvoker(bank.Bank, name='R', workers=1, reset_on=sqlite3.Error)",
    )
    sync = serve("resetting")
    pid, driver = sync.invoke().identity()
    with pytest.raises(ZeroDivisionError):
        sync.invoke().apply(lambda _: 1 / 0)
    sync.invoke().apply(lambda driver: driver.db.close())
    assert sync.invoke().identity() == (pid, driver)
    with pytest.raises(sqlite3.ProgrammingError):
        sync.invoke().entries()
    assert sync.invoke().entries() == []

    with sync.session() as db:
        before = db.identity()
        with pytest.raises(sqlite3.OperationalError):
            db.apply(lambda driver: driver.db.execute("nonsense"))
        assert db.identity() == before
    assert (sync.invoke().identity()[0], sync.invoke().identity() == before) == (pid, False)
