"""The code in the manual's pages on tasks."""

import sys

import pytest
from manual import write_code


@pytest.mark.parametrize("page", ["docs/reference/task-options.rst", "docs/reference/jobs.rst"])
def test_a_pages_script_runs(sandbox, page):
    write_code(sandbox, page)
    result = sandbox.run(sys.executable, "main.py")
    assert result.returncode == 0, result.stderr


def test_the_tests_of_jobs_pass(sandbox):
    write_code(sandbox, "docs/reference/jobs.rst")
    result = sandbox.run("pytest", "-q", "test_shop.py")
    assert "2 passed" in result.stdout, result.stdout
