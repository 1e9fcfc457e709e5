"""Jobs and a task that fail in the ways that the person on call meets."""

import tools
from jobs import Count, tasks

from gsyncinvoke.tasks import current_job


def rate_of(order):
    return 1 if tools.exists("mended") else order["currency"]


@tasks.job
def convert(order):
    tools.note("runs", "convert")
    return rate_of(order)


@tasks.job
def echo_error(text):
    raise ValueError(text)


@tasks.job(queue="slow", retries=1, retry_delay=0)
def export():
    if current_job().try_number == 1:
        raise ConnectionError("the first try fails")
    current_job().progress(3, 4)
    tools.wait_at("gate")


@tasks.register(retries=1, retry_delay=3600, pause_after=3)
class Patient(Count):
    pass


@tasks.job(retries=1, retry_delay=3600)
def call_again():
    raise ConnectionError("nobody answers")
