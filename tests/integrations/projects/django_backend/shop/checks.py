"""Run by Django's test runner."""

import json
import os
import pickle
from datetime import timedelta
from pathlib import Path
from unittest import mock

import django
import sqlalchemy as sa
from django.db import transaction
from django.tasks import default_task_backend as backend
from django.tasks import task, task_backends
from django.tasks.exceptions import TaskResultDoesNotExist
from django.test import TestCase, TransactionTestCase, override_settings
from django.utils import timezone

from gsyncinvoke import ConfigError, InvokeTimeout, serving
from gsyncinvoke.tasks import ItemFailed
from gsyncinvoke.testing import inline

from . import tasks
from .models import Row

OURS = {"BACKEND": "gsyncinvoke.django.Backend"}


def noted(name):
    path = Path(os.environ["SANDBOX"], name)
    return path.read_text().split() if path.exists() else []


def ended(result):
    backend.tasks.wait(result.id, 60)
    result.refresh()
    return result


def undecorated():
    pass


class Stored(TestCase):
    def test_a_result_is_read_back_as_it_was_enqueued(self):
        later = timezone.now().replace(microsecond=0) + timedelta(hours=1)
        chosen = tasks.echo.using(priority=-7, queue_name="slow", run_after=later)
        result = chosen.enqueue((1, b"2"), args=3, kwargs={4: 5})
        self.assertEqual(
            (result.args, result.kwargs), ([[1, "2"]], {"args": 3, "kwargs": {"4": 5}})
        )
        self.assertEqual(tasks.echo.get_result(result.id), result)
        if django.VERSION >= (6, 1):  # No task of Django 6.0 can be pickled.
            self.assertEqual(pickle.loads(pickle.dumps(result)), result)
        self.assertEqual(backend.tasks.get(result.id).name, "shop.tasks.echo")

    @override_settings(USE_TZ=False, TIME_ZONE="Asia/Tokyo")
    def test_naive_times(self):
        later = timezone.now().replace(microsecond=0) + timedelta(hours=1)
        result = tasks.echo.using(run_after=later).enqueue()
        self.assertEqual(tasks.echo.get_result(result.id).task.run_after, later)
        self.assertEqual(backend.tasks.get(result.id).run_at, timezone.make_aware(later))

    def test_what_is_no_task_has_no_result(self):
        job_id = backend.tasks.job(undecorated).submit()
        for result_id in (str(job_id), "123456", "", "4e2c"):
            with self.assertRaises(TaskResultDoesNotExist):
                backend.get_result(result_id)

    def test_inline(self):
        with inline(backend.tasks):
            self.assertIs(tasks.finds.enqueue(Row.objects.create().id).return_value, True)
            with self.assertRaises(json.JSONDecodeError), self.assertLogs("django.tasks", "ERROR"):
                tasks.parse.enqueue("{")

    def test_aliases_in_one_database_share_a_queue(self):
        with override_settings(TASKS={"default": OURS, "b": OURS | {"QUEUES": ["b"]}}):
            self.assertIs(task_backends["b"].tasks, backend.tasks)
            result = tasks.finds.using(backend="b", queue_name="b").enqueue(1)
            self.assertEqual(task_backends["b"].get_result(result.id), result)

    def test_bad_options_are_named(self):
        for options, message in (({"retry": 1}, "'retry'. It takes"), ({"retries": -1}, "retries")):
            changed = override_settings(TASKS={"default": OURS | {"OPTIONS": options}})
            with changed, self.assertRaisesRegex(ConfigError, message):
                task_backends["default"]
        if django.VERSION >= (6, 1):
            with self.assertRaisesRegex(ConfigError, "item_timeout"):
                task(item_timeout=-1)(undecorated)


class Committed(TransactionTestCase):
    def test_a_failed_read_after_the_submit_is_raised_only_if_the_job_is_lost(self):
        failure = sa.exc.OperationalError(None, None, OSError("lost"))
        with mock.patch("gsyncinvoke.tasks._db.queries.get", side_effect=failure):
            kept = tasks.finds.enqueue(1)
            with self.assertRaises(sa.exc.OperationalError), transaction.atomic():
                tasks.finds.enqueue(2)
        self.assertEqual([str(each.id) for each in backend.tasks.search()], [kept.id])


class Served(TransactionTestCase):
    def test(self):
        with serving("mysite.wsgi"):
            self.check_results()
            self.check_errors()
            self.check_late_names()
        self.assertEqual(noted("ran"), ["return_a_set"])

    def check_results(self):
        with transaction.atomic():
            result = tasks.finds.enqueue(Row.objects.create().id)
        self.assertIs(ended(result).return_value, True)
        self.assertTrue(result.enqueued_at <= result.started_at <= result.finished_at)
        result = ended(tasks.echo.using(queue_name="slow").enqueue(1, args=2))
        self.assertEqual(result.return_value, [[1], {"args": 2}, {"1": None}])
        result = ended(tasks.fail_until.using(priority=9).enqueue(2))
        self.assertEqual((result.return_value, result.attempts, result.errors), (9, 2, []))
        sent = ["READY", "RUNNING", "RUNNING", "SUCCESSFUL"]
        self.assertCountEqual(noted(f"signals-{result.id}"), sent)

    def check_errors(self):
        for result, kind, attempts in (
            (tasks.fail_until.enqueue(9), OSError, 2),
            (tasks.parse.enqueue("{"), json.JSONDecodeError, 1),
            (tasks.hang.enqueue(), InvokeTimeout, 1),
            (tasks.return_a_set.enqueue(), ItemFailed, 1),
        ):
            self.assertEqual((ended(result).status, result.attempts), ("FAILED", attempts))
            self.assertIs(result.errors[0].exception_class, kind)
            self.assertIn(kind.__name__, result.errors[0].traceback)
            self.assertEqual(noted(f"signals-{result.id}").count("FAILED"), 1)

    def check_late_names(self):
        from . import late

        self.assertEqual(ended(late.plain.enqueue()).return_value, "found")
        if django.VERSION >= (6, 1):
            result = ended(late.with_options.enqueue())
            self.assertIn("Import shop.late in", result.errors[0].traceback)
        for name in ("os.getpid", "shop.script.main", "shop.tasks.note", "no.such.thing"):
            job_id = backend.tasks.job(name=name)(undecorated).submit()
            self.assertIn("not a function that @task", backend.tasks.wait(job_id, 60).memo)
