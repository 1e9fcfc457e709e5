"""Schedules, on each of the three databases."""

import contextlib
import glob
import re
from collections import Counter
from datetime import datetime, timedelta, timezone

import pytest
import sqlalchemy as sa
from harness import need, wait_until
from tasking import on_sqlite

from gsyncinvoke import ConfigError
from gsyncinvoke.tasks import TaskQueue
from gsyncinvoke.tasks._db import schedules
from gsyncinvoke.tasks._db.schema import Now
from gsyncinvoke.tasks._schedule import Schedule
from gsyncinvoke.tasks._store.database import Database

DAY = 86400_000
YEAR = 366 * DAY


def yearly(**more):
    return [{"task_or_job": "Mail", "cron": "0 3 1 1 *", "owner": "cron", **more}]


def let_years_pass(shop, count):
    shop.sql(f"UPDATE gsyncinvoke_schedules SET checked_at = checked_at - {count * YEAR}")


@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
def test_three_dispatchers_with_wrong_clocks_submit_once_a_tick(mail):
    library = need(glob.glob("/usr/lib/*/faketime/libfaketime.so.1"), "apt-get install faketime")
    shop = mail(job={}, schedules=[{"task_or_job": "send", "cron": "* * * * * *"}])
    dispatchers = [shop.dispatcher()]
    for offset in ("+10m", "-10m"):
        dispatchers.append(shop.dispatcher(env={"LD_PRELOAD": library[0], "FAKETIME": offset}))

    def ticks():
        """Each task is in the log with its tick, though it may be stored in the next second."""
        output = "".join(each.output for each in dispatchers)
        return dict(re.findall(r"submitted task (\d+) for (\S+ \S+)", output))

    count = len(shop.tasks.search(limit=1000))
    wait_until(lambda: len(shop.tasks.search(limit=1000)) >= count + 2)
    found = shop.tasks.search(limit=1000)
    wait_until(lambda: all(str(info.id) in ticks() for info in found))
    assert set(Counter(ticks().values()).values()) == {1}
    assert abs(datetime.now(timezone.utc) - found[0].created_at).total_seconds() < 300


def test_of_those_who_race_for_a_tick_only_one_sees_it(mail, background):
    shop = mail(schedules=yearly())

    def look():
        with contextlib.closing(Database(shop.config)) as database:
            schedule = shop.config.schedules["Mail"]
            tick = database.write(lambda c: schedules.advance(c, "Mail", schedule, is_first=True))
            return tick.submitted or tick.skipped_for

    for expected in ([], [1]):
        looks = [background(look) for _ in range(6)]
        assert [each.result() for each in looks if each.result()] == expected
        let_years_pass(shop, 1)


@on_sqlite
def test_downtime_runs_only_the_latest_tick_and_an_unfinished_run_skips_one(mail, gate, caplog):
    shop = mail(schedules=yearly(params={"n": 1, "wait": [0]}))
    look(shop)
    assert shop.tasks.search() == []
    let_years_pass(shop, 3)
    shop.dispatcher()
    gate.wait_for()
    let_years_pass(shop, 1)
    look(shop)
    assert "skipped a tick, because its last run, task 1, is unfinished" in caplog.text
    assert shop.admin.run_schedule("Mail") == (1, False)
    gate.open()
    assert shop.wait_for(1).owner == "cron"
    assert len(shop.tasks.search()) == 1
    assert shop.admin.run_schedule("Mail") == (2, True)


def look(shop, ticker=None):
    """One poll of a dispatcher, a new one unless its ticker is given."""
    with contextlib.closing(Database(shop.config)) as database:
        now = database.run(lambda connection: connection.scalar(sa.select(Now())))
        return (ticker or schedules.Ticker(shop.config)).advance(database.write, now) - now


@on_sqlite
@pytest.mark.quick
def test_a_changed_expression_starts_from_now(mail):
    mail(schedules=yearly()).admin.run_schedule("Mail")
    shop = mail(schedules=yearly(cron="0 4 1 1 *"))
    shop.tasks.cancel(1)
    let_years_pass(shop, 1)
    look(shop)
    assert shop.sql("SELECT cron FROM gsyncinvoke_schedules") == [("0 4 1 1 *",)]
    assert len(shop.tasks.search()) == 1


@pytest.mark.quick
@pytest.mark.parametrize("is_restarted", [True, False])
def test_ticks_come_again_once_a_clock_that_was_ahead_is_corrected(mail, is_restarted):
    shop = mail(schedules=yearly(cron="0 3 * * *"))
    ticker = schedules.Ticker(shop.config)
    shop.admin.run_schedule("Mail")
    let_years_pass(shop, -1)
    ticker.advance(lambda _: schedules.Tick(2**46), 2**45)
    assert 0 < look(shop, None if is_restarted else ticker) <= DAY
    let_years_pass(shop, 1)
    look(shop)
    assert len(shop.tasks.search()) == 2


@on_sqlite
@pytest.mark.quick
def test_a_small_step_back_repeats_no_tick(mail):
    shop = mail(schedules=yearly(cron="* * * * * *"))
    look(shop)
    shop.sql("UPDATE gsyncinvoke_schedules SET checked_at = checked_at + 600000")
    assert look(shop) > 500_000


@on_sqlite
@pytest.mark.quick
@pytest.mark.parametrize(
    ("change", "runs"), [("name = 'Old'", 2), ("version = 2", 2), ("is_job = 1", 2), ("id = 1", 1)]
)
def test_a_last_run_that_this_code_cannot_finish_stops_no_tick(mail, change, runs):
    shop = mail(schedules=yearly())
    shop.admin.run_schedule("Mail")
    shop.sql(f"UPDATE gsyncinvoke_tasks SET {change}")
    let_years_pass(shop, 1)
    look(shop)
    assert shop.sql("SELECT count(*) FROM gsyncinvoke_tasks") == [(runs,)]


@on_sqlite
@pytest.mark.quick
def test_an_interval_is_submitted_as_a_cron_expression_is(mail):
    shop = mail()
    shop.tasks.schedule("Mail", timedelta(days=1), {"n": 2})
    assert 0 < look(shop) <= DAY
    let_years_pass(shop, 1)
    look(shop)
    assert [each.params for each in shop.tasks.search()] == [{"n": 2}]
    (listed,) = shop.admin.schedules()
    assert listed.next_run.timestamp() % 86400 == 0


def test_an_interval_ticks_at_its_multiples():
    schedule = Schedule.of(timedelta(seconds=90), "UTC", {})
    stamps = [schedule.next_after(stamp) for stamp in (0, 89_999, 90_000, 1_800_000_000_001)]
    assert stamps == [90_000, 90_000, 180_000, 1_800_000_090_000]
    assert schedule.cron == "every 90 s"


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        ("2030-03-30T12:00", ["03-31T01:00", "04-01T00:30"]),
        ("2030-10-26T12:00", ["10-27T00:30", "10-28T01:30"]),
        # Seen from the second 02:10 of that night, 02:30 has already been.
        ("2030-10-27T01:10", ["10-28T01:30", "10-29T01:30"]),
    ],
)
@pytest.mark.parametrize("cron", ["30 2 * * *", "0 30 2 * * *"])
def test_a_time_that_daylight_saving_skips_or_repeats_runs_once(cron, start, expected):
    schedule = Schedule(cron, "Europe/Berlin", {})
    stamp = int(datetime.fromisoformat(f"{start}+00:00").timestamp() * 1000)
    for text in expected:
        stamp = schedule.next_after(stamp)
        assert datetime.fromtimestamp(stamp / 1000, timezone.utc).isoformat()[5:16] == text


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"cron": "0 25 * * *"}, "Bad hour"),
        ({"cron": "daily"}, "not a cron expression"),
        ({"cron": "0 0 30 2 *"}, "not a cron expression"),
        ({"cron": 90}, "or a timedelta"),
        ({"cron": None}, "not a string"),
        ({"cron": timedelta(0)}, "at least 0.1 s"),
        ({"cron": timedelta(days=1), "tz": "Europe/Berlin"}, "Leave tz out"),
        ({"tz": "Berlin"}, "Europe/Berlin"),
        ({"tz": "Europe"}, "not a time zone"),
        ({"tz": None}, "not a time zone"),
        ({"params": {"x": 1}}, "do not fit"),
        ({"name": None}, "its own name"),
    ],
)
def test_a_bad_schedule_is_refused_at_import(options, words):
    tasks = TaskQueue()

    @tasks.job
    def report():
        pass

    tasks.schedule(report, " @Daily")
    with pytest.raises(ConfigError, match=words):
        tasks.schedule(report, **{"cron": "0 3 * * *", "name": "other", **options})
