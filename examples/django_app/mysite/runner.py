import os
import tempfile

from django.conf import settings
from django.test.runner import DiscoverRunner


class Runner(DiscoverRunner):
    """Gives the tests, and the workers that they start, a task queue of their own."""

    def run_tests(self, *args, **kwargs):
        with tempfile.TemporaryDirectory() as folder:
            settings.TASKS_URL = os.environ["TASKS_URL"] = f"sqlite:///{folder}/tasks.db"
            return super().run_tests(*args, **kwargs)
