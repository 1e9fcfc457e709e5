import sys

import pytest
from browsing import chromium
from click.testing import CliRunner

from gsyncinvoke._cli import main


@pytest.fixture
def cli(make_shop, sandbox, monkeypatch):
    """Runs `gsyncinvoke tasks ...` in this process, for verbs that start no other."""
    if "QUEUE" not in sandbox.env:
        make_shop()
    monkeypatch.setenv("GSYNCINVOKE_APP", "jobs")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(sandbox.path)

    def run(*arguments, fails=False, input=None):
        sys.modules.pop("jobs", None)
        result = CliRunner().invoke(
            main, ["tasks", *map(str, arguments)], input=input, catch_exceptions=False
        )
        assert bool(result.exit_code) == fails, result.output
        return result.output if fails else result.stdout

    return run


@pytest.fixture(scope="session")
def one_browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def browser(one_browser, sandbox):
    """It leaves the page before the servers stop, which its open connections would hold up."""
    yield one_browser
    one_browser.reset()


@pytest.fixture(autouse=True)
def patient_reads(monkeypatch):
    """On a busy machine, a first read that creates the tables could be taken for an outage."""
    monkeypatch.setattr("gsyncinvoke.tasks._admin.READ_TIMEOUT", 60)
