import shutil
from pathlib import Path

import django
import pytest

HERE = Path(__file__).parent
# `make test-django` runs it, with a Python that is new enough for Django 6.
collect_ignore = ["test_django_backend.py"] if django.VERSION < (6,) else []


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
