import os

import tools
from django.conf import settings
from django.core import mail
from django.core.cache import caches
from django.db import connection
from django.utils import timezone, translation

from gsyncinvoke import Driver, SyncInvoker
from gsyncinvoke._core.driver import current_call
from gsyncinvoke.tasks import TaskQueue

# Before the models, so that the import which Django cuts short has already made it.
tasks = TaskQueue(os.environ.get("TASKS", "sqlite:///tasks.db"), integrations=["django"])

from .models import Row  # noqa: E402


class Rows(Driver):
    def add(self):
        Row.objects.create()

    def describe(self):
        found = [translation.get_language(), timezone.get_current_timezone_name()]
        translation.activate("fr")
        timezone.activate("Europe/Paris")
        return found

    def debug(self):
        return settings.DEBUG

    def mail_backend(self):
        return type(mail.get_connection()).__module__

    def cache_uses(self):
        caches["default"].uses = getattr(caches["default"], "uses", 0) + 1
        return caches["default"].uses


sync = SyncInvoker(Rows, workers=1, integrations=["django"])


@tasks.job
def add():
    Row.objects.create()


@tasks.job
def hang():
    cursor = connection.cursor()
    tools.expire(0.1)
    # The canceller looks at the deadline when a callback is added.
    with current_call.get().cancelled_by(lambda: None):
        cursor.execute("SELECT pg_sleep(1000)")
