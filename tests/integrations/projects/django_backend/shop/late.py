"""Only the function that enqueues these imports this module."""

import django
from django.tasks import task


@task
def plain():
    return "found"


if django.VERSION >= (6, 1):

    @task(item_timeout=600)
    def with_options():
        return "ran"
