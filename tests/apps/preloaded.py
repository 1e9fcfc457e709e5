"""The usual pool and application, with an `extra.py` that the test's own process skips."""

import os
import sys

import kit

if "gunicorn.arbiter" in sys.modules:
    from web import app  # noqa: F401

IMPORTED_IN = os.getpid()
if "pytest" not in sys.modules:
    import extra  # noqa: F401

kit.Kit.evaluate = lambda _, expression: eval(expression, dict(sys.modules))
sync = kit.sync
