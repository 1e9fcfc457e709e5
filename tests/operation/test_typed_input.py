"""What people type. These commands start no process, so they run in the test's own."""

import json
import sys
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import click
import pytest
from click.testing import CliRunner

from gsyncinvoke import ConfigError
from gsyncinvoke._cli import main
from gsyncinvoke._cli.tasks.arguments import parse_age, read_run_at
from gsyncinvoke.tasks._admin import match_name

pytestmark = pytest.mark.quick


def listed(cli, *options, field="id"):
    return [each[field] for each in json.loads(cli("list", "--json", *options))]


def options_with_one_value(command=main, path=()):
    for option in command.params:
        if isinstance(option, click.Option) and not (option.is_flag or option.multiple):
            yield (*path, option.opts[-1])
    for name, each in getattr(command, "commands", {}).items():
        yield from options_with_one_value(each, (*path, name))


@pytest.mark.parametrize("words", list(options_with_one_value()), ids=" ".join)
def test_no_option_drops_a_value(words):
    option = words[-1]
    result = CliRunner().invoke(main, [*words, "1", f"{option}=2"])
    assert result.exit_code == 2
    assert f"{option} takes one value, and was given 2 times" in result.output


def test_several_statuses_are_all_listed(cli):
    for _ in range(4):
        cli("submit", "Count")
    cli("pause", 2)
    cli("cancel", 3)
    assert listed(cli, "--status", "pending", "--status", "Canceled") == [4, 3, 1]
    assert listed(cli, "--status", "paused, pending", "--offset", 1, "--limit", 1) == [2]


def test_naming_two_queues_is_refused(cli, sandbox):
    source = "from gsyncinvoke.tasks import TaskQueue as Q\na, b = Q(), Q('sqlite:///b.db')"
    sandbox.write("two_queues.py", source)
    message = cli("-A", "two_queues:a", "-A", "two_queues:b", "list", fails=True)
    del sys.modules["two_queues"]
    assert "several TaskQueues" in message


@pytest.mark.parametrize(
    ("text", "hours"),
    [("90m", 1.5), ("90 MIN", 1.5), (" 12H ", 12), ("1.5d", 36), ("1d 12h", 36), ("2 weeks", 336)],
)
def test_ages(text, hours):
    assert parse_age(text).total_seconds() == hours * 3600


@pytest.mark.parametrize(
    ("age", "words"),
    [
        ("6M", "'M' is ambiguous"),
        ("1d 6 M", "'M' is ambiguous"),
        ("6 months", "'months' is ambiguous"),
        ("6mo", "'mo' is ambiguous"),
        ("1y", "'y' is ambiguous"),
        ("500ms", "'ms' is not a unit"),
        ("30", "a number and a unit"),
        ("1,5d", "a number and a unit"),
        ("-1d", "a number and a unit"),
    ],
)
def test_an_unclear_age_is_refused(cli, age, words):
    assert words in cli("prune", "--older-than", age, fails=True)


def test_a_dry_run_deletes_nothing(cli):
    cli("submit", "Count")
    cli("submit", "Count")
    cli("cancel", 1)
    assert cli("prune", "--dry-run") == "Would delete 0 finished tasks.\n"
    assert cli("prune", "--dry-run", "--older-than", "0") == "Would delete 1 finished task.\n"
    assert listed(cli) == [2, 1]


def test_prune_takes_a_date(cli, make_shop):
    shop = make_shop()
    midnight = int(datetime(2020, 3, 1, tzinfo=timezone.utc).timestamp() * 1000)
    for ended_at in (midnight - 3_600_000, midnight + 3_600_000):
        cli("cancel", task_id := shop.submit())
        shop.sql(f"UPDATE gsyncinvoke_tasks SET ended_at = {ended_at} WHERE id = {task_id}")
    assert "in the future" in cli("prune", "--older-than", "2999-01-01", fails=True)
    assert "the year first" in cli("prune", "--older-than", "01/03/2020", fails=True)
    assert "Deleted 1 finished task that ended" in cli("prune", "--older-than", "2020-03-01")
    assert listed(cli) == [2]


@pytest.mark.parametrize("typed", ["SendCoupon", "sendcoupon", "send_coupon", "SEND-COUPON "])
def test_a_name_is_matched_however_it_is_spelled(typed):
    assert match_name(typed, ["Send", "SendCoupon"]) == "SendCoupon"


def test_a_name_that_two_tasks_share_must_be_exact():
    names = ["SendCoupon", "send_coupon"]
    assert [match_name(name, names) for name in names] == names
    with pytest.raises(ConfigError, match="SendCoupon or send_coupon"):
        match_name("sendcoupon", names)


def test_single_parameters_are_added_to_the_others(cli):
    pairs = ("n=1", "zip=01234", "url=a=b", "dry=false", "ids=[1,2]", 'id="7"', "to = Nan", "x=NaN")
    pairs += ("price=9.90", "step=1e-3", f"big={2**70}")
    cli("submit", "count", "--params", '{"a": 1}', *(f"--param={pair}" for pair in pairs))
    assert listed(cli, field="params") == [
        {"a": 1, "n": 1, "zip": "01234", "url": "a=b", "dry": False, "ids": [1, 2], "id": "7"}
        | {"to": "Nan", "x": "NaN", "price": 9.9, "step": 0.001, "big": 2**70}
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_parameters_from_a_file_or_standard_input(cli, sandbox, encoding):
    data = '{\r\n  "city": "Zürich 北京"\r\n}\r\n'.encode(encoding)
    (sandbox.path / "my params.json").write_bytes(data)
    cli("submit", "Count", "--params", "@my params.json")
    cli("submit", "Count", "--params", "-", input=data)
    assert listed(cli, field="params") == [{"city": "Zürich 北京"}] * 2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--param", "n"), "is not NAME=VALUE"),
        (("--param", "dry=False"), "Write dry=false"),
        (("--param", "sha=1234e56"), "would be 1.234e+59"),
        (("--param", "d=0.1234567890123456789"), "would be 0.12345678901234568"),
        (("--param", "big=1.0e999"), "would be inf"),
        (("--param", "ids=[1,2"), "'ids' is not JSON"),
        (("--param", "n=1", "--param", "n=2"), "'n' is given more than once"),
        (("--param", "n=1", "--params", '{"n": 2}'), "'n' is given more than once"),
        (("--params", '{"n": 1, "n": 2}'), "'n' is given more than once"),
        (("--param", "n=1", "--params", "[1]"), "--params is not one"),
        (("--params", "@missing"), "cannot read missing"),
        (("--params", "latin.json"), "write @latin.json"),
        (("--params", "@latin.json"), "Save it as UTF-8"),
        (("--params", "-"), "standard input is empty"),
        (("--params", "@/dev/zero"), "over the limit"),
        (("--run-at", "2030-01-31 09:00"), "no time zone. Write '2030-01-31 09:00Z'"),
        (("--run-at", "2030-01-31"), "no time zone"),
        (("--run-at", "1.2.2030 09:00Z"), "the year first"),
        (("--run-at", "2030-02-30 09:00Z"), "not on the calendar"),
        (("--run-at", "2030-01-31 09:00 CST"), "'CST' does not name one time zone"),
        (("--run-at", "2030-10-27 02:30 Europe/Berlin"), "+0200 or +0100"),
        (("--run-at", "in 6M"), "'M' is ambiguous"),
        (("--run-at", "999999w"), "after the year 9999"),
        (("--run-at", "soon"), "is not a time"),
    ],
)
def test_an_unclear_submit_stores_nothing(cli, sandbox, arguments, words):
    (sandbox.path / "latin.json").write_bytes('"Zürich"'.encode("cp1252"))
    assert words in cli("submit", "Count", *arguments, fails=True)
    assert listed(cli) == []


@pytest.mark.parametrize(
    "text",
    [
        "2030-01-31T08:00:00Z",
        "2030-01-31t08:00:00.000z",
        "2030/1/31 8:00 UTC",
        "2030-01-31 09:00+01:00",
        "2030-01-31 02:30:00 -0530",
        "2030-01-31 09:00 europe/berlin",
    ],
)
def test_times(text):
    assert read_run_at(text) == datetime(2030, 1, 31, 8, tzinfo=timezone.utc)


def test_run_at_is_stored(cli, make_shop):
    shop = make_shop()
    cli("submit", "Count", "--run-at", "2030-01-31 09:00 Europe/Berlin")
    assert shop.column(1, "run_at") == 1_896_076_800_000
    before = datetime.now(timezone.utc) - timedelta(seconds=1)
    cli("submit", "Count", "--run-at", "in 2h")
    submitted = datetime.fromtimestamp(shop.column(2, "run_at") / 1000 - 7200, timezone.utc)
    assert before <= submitted <= datetime.now(timezone.utc)


@pytest.mark.slow
def test_typed_values_reach_the_task_and_are_shown(cli, make_shop):
    shop = make_shop()
    value = [UUID(int=1), Decimal("1.10"), date(2030, 1, 31), datetime(2030, 1, 31, 9)]
    shown = [str(UUID(int=1)), "1.10", "2030-01-31", "2030-01-31T09:00:00"]
    task_id = shop.tasks.submit("Quote", {"text": value})
    assert shop.cli("run", task_id).returncode == 0
    assert [failure.item for failure in shop.tasks.failures(task_id)] == [value]
    task = json.loads(cli("show", task_id, "--json"))
    assert (task["params"], task["failures"][0]["item"]) == ({"text": shown}, shown)
    assert cli("show", task_id).count(json.dumps(shown)) == 2
