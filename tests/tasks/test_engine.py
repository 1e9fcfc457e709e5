"""What holds for tasks and jobs alike: marks, fences, order and fairness. And named queues."""

import signal
from collections import Counter
from datetime import timedelta

import psutil
import pytest
from databases import make_engine
from harness import CLI, Gate, freeze, lines, wait_until
from tasking import kill_at_once, on_any, on_sqlite

from gsyncinvoke.tasks._db import rows, states, sweep
from gsyncinvoke.tasks._model import FINISHED


def test_every_state_can_be_reached_and_leads_to_an_end():
    moves = [pair for change in states.TRANSITIONS.values() for pair in change.items()]

    def reached_from(*start):
        found = set(start)
        while new := {target for source, target in moves if source in found} - found:
            found |= new
        return found

    assert reached_from(states.WAITING, states.READY) == set(states.TaskState)
    assert all(states.PRUNING in reached_from(state) for state in states.TaskState)


def test_only_take_begins_a_hold_and_only_the_end_of_a_lease_ends_it():
    def changes(is_held):
        return {
            name
            for name, moves in states.TRANSITIONS.items()
            if any((a.is_held, b.is_held) == (not is_held, is_held) for a, b in moves.items())
        }

    assert changes(True) == {"take"}
    assert changes(False) == {"put back", "hand back", "fail", "finish"}


def test_only_retry_reopens_what_has_finished():
    assert {
        name
        for name, moves in states.TRANSITIONS.items()
        for source, target in moves.items()
        if source.status in FINISHED and target.status not in (source.status, None)
    } == {"retry"}


@pytest.mark.quick
@on_sqlite
def test_a_job_whose_result_cannot_be_stored_is_done(mail):
    shop = mail(job={"retries": 3})
    plain, odd = shop.submit("send", result=7), shop.submit("send", item=1, unstorable=True)
    shop.dispatcher()
    assert shop.tasks.wait(plain, 60).result == 7
    info = shop.wait_for(odd)
    assert (info.result, "The job ran" in info.memo, "of type int" in info.memo) == (
        None,
        True,
        True,
    )
    assert (shop.tasks.retry(odd), shop.runs(0)) == (0, Counter([0, 1]))


@on_sqlite
def test_a_worker_that_is_clean_after_a_timeout_runs_the_next_job(mail):
    shop = mail(job={}, job_workers=1)
    shop.submit("send", time_out=[0])
    following = shop.submit("send", item=1)
    shop.dispatcher()
    shop.wait_for(following)
    first, second = shop.tries(0)
    assert first.pid == second.pid


@on_sqlite
def test_a_job_is_not_marked_while_its_worker_is_starting(mail, sandbox):
    shop, importing = mail(job={}, job_workers=1), Gate(sandbox, "import")
    shop.dispatcher()
    shop.wait_for(shop.submit("send"))
    sandbox.write("import-waits", "")
    kill_at_once([psutil.Process(shop.tries(0)[0].pid)])
    importing.wait_for()
    job_id = shop.submit("send", item=1)
    wait_until(lambda: shop.column(job_id, "counted"))
    assert shop.column(job_id, "attempt") == 0
    kill_at_once(sandbox.processes("gsyncinvoke: job runner"))
    importing.open()
    assert (shop.wait_for(job_id).tries, shop.runs(0)) == (1, Counter([0, 1]))


def test_jobs_of_all_names_start_by_priority_and_then_age(mail):
    shop = mail(job={"idempotent": False}, job_workers=1)
    priorities = [-100, 5, 0, 5, -100, 0] * 4
    ids = [
        shop.tasks.submit(*[("send", {}), ("ended", {"task_id": 1})][n % 2], priority=priority)
        for n, priority in enumerate(priorities)
    ]
    shop.dispatcher()
    expected = [job_id for _, job_id in sorted(zip([-p for p in priorities], ids, strict=True))]
    starts = [shop.wait_for(job_id).started_at for job_id in expected]
    assert starts == sorted(starts)


@pytest.mark.parametrize("database", ["postgresql", "mariadb"], indirect=True)
def test_a_job_whose_row_the_sweep_has_locked_keeps_its_turn(mail, sandbox):
    shop = mail(job={}, job_workers=1)
    shop.submit("send", item=1)
    first = shop.tasks.submit("send", {"item": 0}, priority=5)
    code = """
import tools
from gsyncinvoke.tasks._run import job_runner
job_runner._LONGEST_WAIT_FOR_SWEEP = 1000
real = job_runner.sweep.is_under_way
job_runner.sweep.is_under_way = lambda c: tools.note("looks", 1) or real(c)
"""
    with make_engine(shop.url, isolation_level="READ COMMITTED").begin() as connection:
        sweep.lock(connection)
        rows.fetch(connection, first, lock=True)
        shop.dispatcher(env={"PRELUDE": code})
        wait_until(lambda: len(lines(sandbox.path / "looks")) > 3 or shop.tries(0))
    wait_until(lambda: len(shop.tries(0)) == 2)
    assert [each.item for each in shop.tries(0)] == [0, 1]


@on_sqlite
def test_a_spread_task_ends_with_its_last_item_while_a_higher_one_waits(mail, gate):
    shop = mail(job={}, task={"spread": True, "on_end": True}, processes=1)
    low = shop.submit("Mail", n=3, wait=[2])
    shop.dispatcher()
    gate.wait_for()
    high = shop.tasks.submit("Mail", {"n": 10_000, "seconds": 0.1}, priority=100)
    gate.open()
    shop.wait_for(low)
    shop.wait_for(shop.tasks.search(name="ended")[0].id)
    wait_until(lambda: shop.tries(high))


@pytest.mark.parametrize("threads", [1, 2])
@on_sqlite
def test_gevents_timeout_is_retried_as_any_exception(mail, threads):
    retries = {"retries": 1, "retry_delay": 0}
    shop = mail(job=retries, task={**retries, "threads": threads})
    job_id = shop.submit("send", gevent_timeout=[0])
    task_id = shop.submit("Mail", n=1, gevent_timeout=[0])
    shop.dispatcher()
    assert (shop.wait_for(job_id).tries, shop.wait_for(task_id).success) == (2, 1)


@on_sqlite
def test_jobs_that_keep_slowing_down_starve_no_later_job(mail):
    # With two workers, the order of the tries would not be that in which they were taken.
    shop = mail(job={}, job_workers=1)
    for n in range(30):
        shop.submit("send", item=n, always_slow_down=[n], pause=0)
    shop.dispatcher()
    wait_until(lambda: len(shop.tries(0)) > 60)
    job_id = shop.submit("send", item=99)
    before = len(shop.tries(0))
    shop.wait_for(job_id)
    # Each of the others may have one more turn.
    assert [each.item for each in shop.tries(0)].index(99) - before <= 30


@pytest.mark.parametrize("priority", [0, 100])
@on_sqlite
def test_a_task_that_waits_for_its_rate_gives_way(mail, sandbox, priority):
    shop = mail(task={"rate": 12 / 60}, processes=1)
    sandbox.env["GSYNCINVOKE_APP"] = "both"
    code = "from mailing import *\ntasks.register(type('Urgent', (Mail,), {}))"
    sandbox.write("both.py", code)
    slow = shop.submit("Mail", n=1000)
    shop.dispatcher()
    wait_until(lambda: shop.tries(slow))
    urgent = shop.cli("submit", "Urgent", "--priority", priority)
    assert urgent.returncode == 0, urgent.stderr
    shop.wait_for(slow + 1)
    assert shop.tasks.get(slow).fail == 0


@pytest.mark.parametrize("database", ["sqlite", "postgresql"], indirect=True)
def test_a_run_that_has_lost_its_lease_cannot_end_the_next(mail, sandbox):
    shop = mail(job={"idempotent": True})
    first, second = Gate(sandbox, "first"), Gate(sandbox, "second")
    job_id = shop.submit("send", wait=[0])
    old = shop.dispatcher(env={"GATE": "first"})
    first.wait_for()
    frozen = sandbox.processes("gsyncinvoke: dispatcher") + sandbox.processes("gsyncinvoke: job r")
    with shop.locked():
        for process in frozen:
            freeze(process.pid)
    first.open()
    wait_until(lambda: shop.runs(0))
    shop.let_the_lease_expire()
    shop.dispatcher(env={"GATE": "second"})
    second.wait_for()
    for process in frozen:
        process.resume()
    old.wait_for_output("has lost its lease")
    assert shop.tasks.get(job_id).status == "running"
    second.open()
    assert shop.wait_for(job_id).result == "second"


@on_sqlite
def test_a_named_queue_has_its_own_workers_and_dispatchers(mail, sandbox, gate):
    shop = mail(job={"queue": "slow"}, job_workers={"default": 1, "slow": 1})
    slow = [shop.submit("send", item=n, wait=[n]) for n in range(3)]
    task_id, quick = shop.submit("Mail"), shop.submit("ended", task_id=1)
    only_slow = sandbox.start(*CLI, "tasks", "work", "--queue", "slow")
    gate.wait_for()
    only_slow.wait_for_output("ended stays pending. It waits for a dispatcher that serves")
    assert [shop.column(each, "attempt") for each in (task_id, quick)] == [0, 0]
    sandbox.start(*CLI, "tasks", "work", "--queue", "default")
    assert (shop.wait_for(task_id).queue, shop.wait_for(quick).queue) == ("default", "default")
    assert [(shop.tasks.get(each).queue, shop.tasks.get(each).status) for each in slow] == [
        *(("slow", "running"), ("slow", "pending"), ("slow", "pending"))
    ]
    assert only_slow.output.count("ended stays pending") == 1


@on_sqlite
def test_items_that_fail_alike_store_and_log_one_traceback(mail):
    shop = mail(task={"idempotent": True})
    task_id = shop.submit("Mail", n=500, **{"raise": list(range(500))})
    dispatcher = shop.dispatcher()
    assert shop.wait_for(task_id).fail == 500
    dispatcher.wait_for_output("490 more tries have failed alike")
    assert shop.sql("SELECT failures FROM gsyncinvoke_tracebacks") == [(500,)]
    assert shop.sql("SELECT DISTINCT messages FROM gsyncinvoke_failures") == [(None,)]
    (last,) = shop.tasks.failures(task_id, offset=499)
    assert last.traceback.endswith('raise ConnectionError("503")\nConnectionError: 503\n')
    assert (dispatcher.output.count("Traceback"), dispatcher.output.count(" failed: ")) == (1, 10)


@on_sqlite
def test_every_way_to_fail_shows_where_the_code_was(mail, sandbox):
    shop = mail(job={}, task={"retries": 1, "retry_delay": 3600})
    ids = {
        "tools.time_out()": shop.submit("send", time_out=[0]),
        "tools.segfault()": shop.submit("send", segfault=[0]),
        "return range(": shop.submit("Mail", n="many"),
    }
    waiting = shop.submit("Mail", n=1, **{"raise": [0]})
    dispatcher = shop.dispatcher()
    for line, task_id in ids.items():
        assert line in shop.wait_for(task_id, "failed").traceback
        dispatcher.wait_for_output(line)
    dispatcher.wait_for_output("wait for their next try")
    assert 'raise ConnectionError("503")' in shop.wait_for(waiting, "pending").traceback
    sandbox.write("start-broken", "")
    starting = shop.submit("Mail")
    dispatcher.wait_for_output('raise ConnectionError("the provider is down")')
    wait_until(lambda: "in on_worker_start" in shop.tasks.get(starting).traceback)


@on_any("postgresql")
def test_keep_prunes_only_what_is_old_enough_in_its_status(mail):
    shop = mail(job={}, task={"retries": 0})
    done, failed = shop.submit("Mail", n=2, refuse=[1]), shop.submit("send", refuse=[0])
    recent = shop.submit("send")
    dispatcher = shop.dispatcher()
    for each, status in ((done, "done"), (failed, "failed"), (recent, "done")):
        shop.wait_for(each, status)
    dispatcher.signal(signal.SIGTERM)
    two_days = timedelta(days=2) // timedelta(milliseconds=1)
    shop.sql(f"UPDATE gsyncinvoke_tasks SET ended_at = ended_at - {two_days} WHERE id < {recent}")
    shop.dispatcher(env={"KEEP_DAYS": '{"done": 1}'})
    wait_until(lambda: [each.id for each in shop.tasks.search()] == [recent, failed])
    assert shop.sql("SELECT task_id FROM gsyncinvoke_failures") == [(failed,)]
    assert +Counter(shop.tasks.stats().by_status) == {"done": 1, "failed": 1}


COUNTING = """
import psutil
from mailing import *

@tasks.job(retries=5, retry_delay=0)
def count_descriptors():
    tools.note("descriptors", psutil.Process(int(os.environ["RUNNER"])).num_fds())
    raise ConnectionError

os.environ.setdefault("RUNNER", str(os.getpid()))
"""


@on_sqlite
def test_a_run_in_the_foreground_keeps_no_descriptor_from_one_try_to_the_next(mail, sandbox):
    sandbox.write("counting.py", COUNTING)
    shop = mail(job={})
    sandbox.env["GSYNCINVOKE_APP"] = "counting"
    assert shop.cli("submit", "count_descriptors").returncode == 0
    assert shop.cli("run", 1).returncode == 1
    counts = list(map(int, lines(sandbox.path / "descriptors")))
    assert len(counts) == 6
    assert min(counts[-2:]) <= counts[2]
