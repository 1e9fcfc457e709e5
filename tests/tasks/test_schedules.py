"""Schedules, on each of the three databases."""

import contextlib
import glob
from collections import Counter
from datetime import datetime, timezone

import pytest
from harness import need, wait_until
from tasking import on_sqlite

from gsyncinvoke import ConfigError
from gsyncinvoke.tasks import TaskQueue
from gsyncinvoke.tasks._db import schedules
from gsyncinvoke.tasks._db.database import Database
from gsyncinvoke.tasks._schedule import Schedule

YEAR = 366 * 86400_000


def yearly(**more):
    return [{"task_or_job": "Mail", "cron": "0 3 1 1 *", "owner": "cron", **more}]


def let_years_pass(shop, count):
    shop.sql(f"UPDATE gsyncinvoke_schedules SET checked_at = checked_at - {count * YEAR}")


def test_three_dispatchers_with_wrong_clocks_submit_once_a_tick(mail, database):
    library = need(glob.glob("/usr/lib/*/faketime/libfaketime.so.1"), "apt-get install faketime")
    shop = mail(job={}, schedules=[{"task_or_job": "send", "cron": "* * * * * *"}])
    # SQLite's clock is that of whoever asks.
    offsets = ("+10m", "-10m") if database else ("-10m", "-10m")
    shop.dispatcher()
    for offset in offsets:
        shop.dispatcher(env={"LD_PRELOAD": library[0], "FAKETIME": offset})
    count = len(shop.tasks.search(limit=1000))
    wait_until(lambda: len(shop.tasks.search(limit=1000)) >= count + 4)
    seconds = [int(info.created_at.timestamp()) for info in shop.tasks.search(limit=1000)]
    # A task may be stored in the second after its tick, which is that of the next.
    assert max(Counter(seconds).values()) <= 2
    assert abs(datetime.now(timezone.utc).timestamp() - seconds[0]) < 300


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


def test_downtime_runs_only_the_latest_tick_and_an_unfinished_run_skips_one(mail, gate):
    shop = mail(schedules=yearly(params={"n": 1, "wait": [0]}))
    first = shop.dispatcher()
    wait_until(
        lambda: shop.tasks.search() == [] and shop.sql("SELECT * FROM gsyncinvoke_schedules")
    )
    first.stop()
    let_years_pass(shop, 3)
    shop.dispatcher()
    gate.wait_for()
    let_years_pass(shop, 1)
    shop.dispatcher().wait_for_output("skipped a tick, because its last run, task 1, is unfinished")
    assert shop.admin.run_schedule("Mail") == (1, False)
    gate.open()
    assert shop.wait_for(1).owner == "cron"
    assert len(shop.tasks.search()) == 1
    assert shop.admin.run_schedule("Mail") == (2, True)


@on_sqlite
def test_a_changed_expression_starts_from_now(mail):
    mail(schedules=yearly()).admin.run_schedule("Mail")
    shop = mail(schedules=yearly(cron="0 4 1 1 *"))
    shop.tasks.cancel(1)
    let_years_pass(shop, 1)
    shop.dispatcher()
    wait_until(lambda: shop.sql("SELECT cron FROM gsyncinvoke_schedules") == [("0 4 1 1 *",)])
    assert len(shop.tasks.search()) == 1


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
        ({"cron": None}, "not a string"),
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
