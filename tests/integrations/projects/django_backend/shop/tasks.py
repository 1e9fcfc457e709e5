import asyncio
import json

import tools
from django.dispatch import receiver
from django.tasks import signals, task

from .models import Row


@task
def finds(row_id):
    return Row.objects.filter(id=row_id).exists()


@task
async def echo(*args, **kwargs):
    await asyncio.sleep(0)
    return args, kwargs, {1: None}


@task
def parse(text):
    return json.loads(text)


@task
def hang():
    tools.time_out()


@task(takes_context=True)
def fail_until(context, attempt):
    if context.attempt < attempt:
        raise OSError(context.attempt)
    return context.task_result.task.priority


@task
def return_a_set():
    tools.note("ran", "return_a_set")
    return {1}


@receiver([signals.task_enqueued, signals.task_started, signals.task_finished])
def note(task_result, **_):
    tools.note(f"signals-{task_result.id}", task_result.status)
