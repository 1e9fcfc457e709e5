"""Keeping a test run off the real task queue.

A task that a test stored there would be run later against the real data, and the test's dispatcher
would run real tasks against the test's data.
"""

import functools
import os
import re
import tempfile
from pathlib import Path

from .._core import context
from .._core.errors import ConfigError


def check_is_for_tests(url: str) -> None:
    if os.environ.get(context.RUNTIME_VARIABLE) and not context.supervised:
        raise ConfigError(
            "Under `gsyncinvoke run`, a test's tasks would run against the real database. Run "
            "the tests without it, and start the workers with `with gsyncinvoke.serving(MODULE):`."
        )
    _check_name(url)


@functools.cache
def _check_name(url: str) -> None:
    from sqlalchemy import make_url

    parsed = make_url(url)
    name = parsed.database or ""
    if parsed.get_backend_name() == "sqlite":
        path = Path(name).resolve()
        if any(path.is_relative_to(Path(top).resolve()) for top in (tempfile.gettempdir(), "/tmp")):
            return
    if not re.search("(?<![a-z])test", os.path.basename(name), re.IGNORECASE):
        raise ConfigError(
            f"A test used the TaskQueue in {name!r}, which may be the real one. For tests, give "
            "the queue a temporary file, or a database with 'test' in its name. If the test needs "
            "no tasks, pass run_tasks=False to serving()."
        )
