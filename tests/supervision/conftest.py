import runpy

import pytest
from harness import APPS


@pytest.fixture
def errand(sandbox):
    """Submits the task of `errands`."""
    queue = runpy.run_path(str(APPS / "errands.py"))["tasks"]
    yield lambda: queue.submit("Errand")
    queue._access.close()
