"""What preload saves with a real model, and how max_workers follows a step in the load."""

import json
import os
import subprocess
import sys

from models import model_environment
from results import ROUNDS
from servers import SUBJECT

VARIANTS = {"each worker imports": False, "preload": True}


def preload(results):
    env = model_environment()
    for name, is_on in VARIANTS.items():
        calls = 10_000 if is_on else 0
        figures = _run("memory", calls, "weights", env=env, workers=4, preload=is_on)
        for moment, megabytes in figures.items():
            results.add("Four workers of MiniLM: PSS, MiB", f"{name}, {moment}", megabytes)
    for name, is_on in VARIANTS.items():
        for took in _run("replacement", ROUNDS, "weights", env=env, workers=1, preload=is_on):
            results.add("MiniLM: from SIGKILL to the next answer, ms", name, took)


def autoscaling(results):
    """From 20 to 200 calls a second of 50 ms each, which keep 10 workers busy."""
    for name, is_on in VARIANTS.items():
        figures = _run("step", 200, workers=2, max_workers=64, idle_timeout=3, preload=is_on)
        for measure, value in figures.items():
            results.add(f"A tenfold step: {measure}", name, value)


def _run(*arguments, env=(), **pool):
    command = [sys.executable, SUBJECT / "scaling_run.py", *map(str, arguments)]
    environment = {**os.environ, **dict(env), "POOL": json.dumps(pool)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stderr)
    return json.loads(result.stdout)
