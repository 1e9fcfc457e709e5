import sys

from harness import ROOT


def test_a_short_chaos_run(sandbox):
    result = sandbox.run(
        sys.executable, ROOT / "benchmarks/chaos.py", "--calls", 10000, "--faults", 25, "--untimed"
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "run twice: 0" in result.stdout
