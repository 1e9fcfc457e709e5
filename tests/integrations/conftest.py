import shutil
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture
def copy(sandbox):
    """Copies a file or a project from beside the tests into the sandbox."""

    def copy(name):
        if (source := HERE / name).is_dir():
            ignore = shutil.ignore_patterns("__pycache__")
            shutil.copytree(source, sandbox.path, ignore=ignore, dirs_exist_ok=True)
        else:
            shutil.copy(source, sandbox.path)

    return copy
