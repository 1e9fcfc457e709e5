import sys

from harness import ROOT
from tasking import on_any


@on_any("postgresql")
def test_a_short_chaos_run(sandbox, database):
    name = "SQLite" if database is None else type(database).__name__
    script = ROOT / "benchmarks/chaos_tasks.py"
    size = ("--hosts", 2, "--faults", 6, "--items", 150)
    result = sandbox.run(sys.executable, script, "--database", name, *size)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"{name} broken: []" in result.stdout
