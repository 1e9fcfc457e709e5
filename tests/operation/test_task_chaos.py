import sys

import pytest
from harness import ROOT


@pytest.mark.parametrize("name", ["SQLite", "PostgreSQL", "MariaDB"])
def test_a_short_chaos_run(sandbox, request, name):
    if name != "SQLite":
        # Skips, with the remedy, where the server is not installed.
        request.getfixturevalue(name.lower())
    script = ROOT / "benchmarks/chaos_tasks.py"
    size = ("--hosts", 2, "--faults", 6, "--items", 150)
    result = sandbox.run(sys.executable, script, "--database", name, *size)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"{name} broken: []" in result.stdout
