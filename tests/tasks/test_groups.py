"""Quick items and jobs travel in groups. Each is still marked on its own before it starts."""

from collections import Counter

import filling
import pytest
from harness import lines, wait_until
from tasking import on_sqlite

COUNT = 400
RESULTS = [f"{n}\n=" if n % 2 else None for n in range(COUNT)]
# So that groups form on a busy machine too, and the end of their time keeps no job from starting.
PATIENT = """
from gsyncinvoke.tasks._run import feeder
feeder._GROUP_TIME = feeder._LONGEST_GAP = 30
"""


@pytest.fixture
def shop(make_shop, url):
    return make_shop(url, module="grouping", job_workers=1)


def start(shop, strike, task=False, code="", **columns):
    """Returns the item that has struck. Item n is the job n + 1. `code` runs in each process."""
    if task:
        shop.submit("Note", n=COUNT)
    else:
        shop.tasks.stats()
        filling.add_jobs(shop.url, COUNT, name="note", **filling.READY, **columns)
    shop.dispatcher(env={"STRIKE": strike, "PRELUDE": PATIENT + code})
    return int(wait_until(lambda: lines(shop.sandbox.path / "struck"))[0])


def ended_jobs(shop):
    wait_until(lambda: not shop.sql("SELECT 1 FROM gsyncinvoke_tasks WHERE held > 0 OR stage = 4"))
    return shop.tasks.search(limit=COUNT)[::-1]


def order(shop):
    return [int(line.split()[1]) for line in lines(shop.sandbox.path / "done")]


def test_a_dead_runner_leaves_only_the_running_job_in_doubt(shop):
    struck = start(shop, "kill_the_runner")
    jobs = ended_jobs(shop)
    assert order(shop) == list(range(COUNT))
    assert [each.in_doubt for each in shop.tasks.failures(jobs.pop(struck).id)] == [True]
    assert [(each.status, each.tries, each.result) for each in jobs] == [
        ("done", 1, RESULTS[n]) for n in range(COUNT) if n != struck
    ]


@on_sqlite
def test_a_dead_runner_leaves_one_job_of_a_shared_group_in_doubt_for_each_worker(make_shop, url):
    shop = make_shop(url, module="grouping", job_workers=2)
    struck = start(shop, "kill_the_runner")
    jobs, runs = ended_jobs(shop), Counter(order(shop))
    in_doubt = {n for n, job in enumerate(jobs) if job.status != "done"}
    assert struck in in_doubt and len(in_doubt) <= 2
    assert all(shop.tasks.failures(jobs[n].id)[0].in_doubt for n in in_doubt)
    assert set(runs.values()) == {1} and runs.keys() | in_doubt == set(range(COUNT))


@on_sqlite
def test_a_job_that_catches_its_timeout_is_in_doubt(shop):
    struck = start(shop, "catch_the_timeout")
    job = ended_jobs(shop)[struck]
    assert [each.in_doubt for each in shop.tasks.failures(job.id)] == [True]
    assert order(shop) == list(range(COUNT))


@on_sqlite
def test_large_items_behind_small_ones_do_not_overfill_a_call(shop):
    shop.dispatcher(env={"PRELUDE": PATIENT})
    assert shop.wait_for(shop.submit("Growing")).success == 511 + 70


@on_sqlite
def test_a_dead_runner_leaves_only_the_running_item_in_doubt(shop):
    struck = start(shop, "kill_the_runner", task=True)
    assert shop.wait_for(1).success == COUNT - 1
    assert [(each.item, each.in_doubt) for each in shop.tasks.failures(1)] == [(struck, True)]
    assert order(shop) == list(range(COUNT))


@on_sqlite
def test_a_worker_that_dies_between_two_jobs_leaves_none_in_doubt(shop):
    start(shop, "die_before_the_next_starts")
    assert {(each.status, each.tries) for each in ended_jobs(shop)} == {("done", 1)}
    assert order(shop) == list(range(COUNT))


@on_sqlite
def test_a_child_that_returns_from_a_job_runs_no_other(shop):
    start(shop, "fork")
    assert [each.result for each in ended_jobs(shop)] == RESULTS
    assert order(shop) == list(range(COUNT))


@on_sqlite
def test_items_keep_their_order_after_a_failure(shop):
    struck = start(shop, "fail", task=True)
    shop.wait_for(1)
    assert [(each.item, each.in_doubt) for each in shop.tasks.failures(1)] == [(struck, False)]
    assert order(shop) == list(range(COUNT))


@on_sqlite
def test_the_jobs_behind_a_slow_one_are_given_back(shop, gate):
    struck = start(shop, "wait", code="feeder._GROUP_TIME = 1")
    expected = {"done": struck, "running": 1, "pending": COUNT - struck - 1}
    wait_until(lambda: +Counter(shop.tasks.stats().by_status) == expected)
    behind = shop.tasks.get(struck + 2)
    assert (behind.tries, behind.started_at) == (0, None)
    gate.open()
    assert {each.status for each in ended_jobs(shop)} == {"done"}
    assert order(shop) == list(range(COUNT))


@pytest.mark.parametrize(
    ("database", "strike", "status"),
    [
        ("sqlite", "pause_the_next", "paused"),
        ("postgresql", "cancel_the_next", "cancelled"),
        ("mariadb", "cancel_the_next", "cancelled"),
    ],
    indirect=["database"],
)
def test_a_reserved_job_that_is_stopped_never_starts(shop, strike, status):
    lock = filling.text("lock ", filling.NUMBER)
    struck = start(shop, strike, lock_name=lock, open_lock=lock)
    stopped = ended_jobs(shop)[struck + 1]
    assert (stopped.status, stopped.tries, stopped.started_at) == (status, 0, None)
    assert order(shop) == [n for n in range(COUNT) if n != struck + 1]
    shop.wait_for(shop.tasks.submit("note", {"item": 0}, lock=stopped.lock))


@on_sqlite
def test_no_reserved_item_starts_after_a_pause(shop):
    struck = start(shop, "pause_the_next", task=True)
    assert shop.wait_for(1, "paused").success == struck + 1
    shop.tasks.resume(1)
    shop.wait_for(1)
    assert order(shop) == list(range(COUNT))


@on_sqlite
def test_each_job_starts_only_after_its_mark_is_on_the_disk(shop, sandbox):
    code = """
import contextlib, os, sqlite3, tools
def sync(file, real=os.fdatasync):
    with contextlib.closing(sqlite3.connect(file.name.removesuffix("-wal"))) as database:
        query = "SELECT started_items FROM gsyncinvoke_shares"
        leases = database.execute(query).fetchall()
    real(file)
    for ids, letters, *_ in (text.splitlines() + [""] for (text,) in leases):
        started = [job for job, letter in zip(ids.split(), letters) if letter == "s"]
        tools.note("done", " ".join(["synced", *started]))
os.fdatasync = sync
"""
    start(shop, "nothing", code=code)
    ended_jobs(shop)
    synced, ran = set(), 0
    for kind, *numbers in map(str.split, lines(sandbox.path / "done")):
        if kind == "synced":
            synced.update(map(int, numbers))
        else:
            assert int(numbers[0]) + 1 in synced
            ran += 1
    assert ran == COUNT
