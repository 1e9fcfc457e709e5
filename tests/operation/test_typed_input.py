"""What people type. These commands start no process, so they run in the test's own."""

import json
import sys

import click
import pytest
from click.testing import CliRunner

from gsyncinvoke._cli import main
from gsyncinvoke._cli.tasks.times import parse_age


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
