"""Retrying and cancelling many tasks at once, from code and from the command line."""

import contextlib
import sys
from datetime import timedelta

import pytest
from click.testing import CliRunner
from tasking import on_sqlite

from gsyncinvoke._cli import main
from gsyncinvoke.tasks import ItemFailed
from gsyncinvoke.tasks._inline import run_pending
from gsyncinvoke.tasks._store import store

pytestmark = pytest.mark.quick
REFUSED = {"refuse": [0]}


def run_all(shop):
    """In this process, but in the real database."""
    with contextlib.closing(store.Database(shop.config)) as database:
        while True:
            with contextlib.suppress(ItemFailed):
                return run_pending(database, shop.tasks._registry, due_only=True)


def ids(shop, **wanted):
    return sorted(each.id for each in shop.tasks.search(limit=100, **wanted))


@pytest.fixture
def shop(mail, monkeypatch):
    monkeypatch.setattr(store, "_CHANGED_AT_ONCE", 2)
    return mail(job={})


def test_retry_all_does_what_retry_does_to_each_match(shop):
    tasks = shop.tasks
    jobs = [tasks.submit("send", REFUSED, owner="a") for _ in range(5)]
    partly = tasks.submit("Mail", {"n": 3, **REFUSED}, owner="a")
    others, doubtful = (tasks.submit("send", REFUSED, owner=owner) for owner in "ba")
    keyed = tasks.submit("send", REFUSED, owner="a", key="k")
    tasks.submit("send", owner="a")
    run_all(shop)
    shop.sql(f"UPDATE gsyncinvoke_failures SET in_doubt = true WHERE task_id = {doubtful}")
    later = tasks.submit("send", key="k", run_at=timedelta(hours=1))
    assert ids(shop, has_failures=True) == [*jobs, partly, others, doubtful, keyed]
    assert ids(shop, has_failures=True, status="done") == [partly]

    assert tasks.retry_all(name="send", owner="a") == 5
    assert ids(shop, status="pending") == [*jobs, later]
    assert tasks.retry_all(owner="a", in_doubt=True) == 2
    assert tasks.retry_all() == 1
    assert ids(shop, has_failures=True) == [keyed]
    run_all(shop)
    assert sorted(each.item for each in shop.tries(partly)) == [0, 0, 1, 2]


def test_cancel_all_ends_each_unfinished_match(shop):
    tasks = shop.tasks
    done = tasks.submit("send", owner="a")
    run_all(shop)
    jobs = [tasks.submit("send", owner="a") for _ in range(5)]
    task, others = tasks.submit("Mail", owner="a"), tasks.submit("send", owner="b")
    tasks.pause(jobs[0])
    assert tasks.cancel_all(name=sys.modules["mailing"].send, owner="a") == 5
    assert (ids(shop, status="cancelled"), ids(shop, status="done")) == (jobs, [done])
    assert [tasks.cancel_all(owner="a") for _ in range(2)] == [1, 0]
    assert (tasks.get(task).status, tasks.get(others).status) == ("cancelled", "pending")


@pytest.fixture
def command(shop, sandbox, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(sandbox.path)

    def run(words, exit_code=0):
        sys.modules.pop("mailing", None)
        arguments = ["tasks", "-A", "mailing", *words.split()]
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result.output

    return run


@on_sqlite
def test_a_command_takes_several_ids_and_one_that_fails_stops_no_other(shop, command):
    for _ in range(3):
        shop.submit("send")
    assert command("pause 1 2 1") == "Task 1 is paused.\nTask 2 is paused.\n"
    output = command("resume 3 9 2", 1)
    assert "Cannot resume task 3: it is pending" in output and "no task 9" in output
    assert ids(shop, status="paused") == [1]
    command("cancel 1 3")
    assert ids(shop, status="cancelled") == [1, 3]


@on_sqlite
def test_a_command_changes_or_counts_all_that_match(shop, command):
    for owner in "aaab":
        shop.tasks.submit("send", REFUSED, owner=owner)
    run_all(shop)
    assert command("retry --all --dry-run") == "Would retry 4 tasks.\n"
    assert command("retry --all --name SEND --owner a") == "Retried 3 tasks.\n"
    assert command("cancel --all --name send --dry-run") == "Would cancel 3 tasks.\n"
    assert "No task named sned is registered" in command("cancel --all --name sned")
    for words in (
        "cancel --all",
        "cancel",
        "cancel 1 --dry-run",
        "retry 4 --all",
        "retry --owner b",
    ):
        command(words, 2)
    assert (ids(shop, status="pending"), ids(shop, status="failed")) == ([1, 2, 3], [4])
    assert command("cancel --all --owner a") == "Cancelled 3 tasks.\n"


@on_sqlite
def test_show_prints_a_traceback_once_for_items_that_fail_alike(shop, command):
    shop.submit("Mail", n=3, refuse=[0, 2])
    run_all(shop)
    assert command("show 1").count('raise ItemFailed("no such address")') == 1
