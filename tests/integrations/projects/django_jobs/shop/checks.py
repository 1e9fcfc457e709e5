"""Run by Django's test runner."""

from django.db import connection, transaction
from django.test import SimpleTestCase, TestCase, TransactionTestCase

from gsyncinvoke import ConfigError, serving
from gsyncinvoke.tasks import TaskQueue
from gsyncinvoke.testing import inline

from .models import Row
from .queue import tasks
from .tasks import finds


class Stored(TestCase):
    def test_a_job_is_in_the_tests_transaction(self):
        self.assertEqual(tasks.search(), [])
        with self.captureOnCommitCallbacks() as callbacks, self.assertNumQueries(0):
            job_id = finds.submit(7)
        self.assertEqual(callbacks, [])
        self.assertEqual(tasks.get(job_id).params, {"row_id": 7})
        self.assertTrue(tasks.cancel(job_id))

    test_and_so_the_next_test_does_not_see_it = test_a_job_is_in_the_tests_transaction

    def test_inline_sees_the_tests_rows(self):
        with inline(tasks):
            self.assertIs(tasks.get(finds.submit(Row.objects.create().id)).result, True)
        self.assertEqual(tasks.search(), [])

    def test_an_unknown_alias_is_named(self):
        with self.assertRaisesRegex(ConfigError, "'other', and DATABASES has only default"):
            TaskQueue("django://other").search()


class Committed(TransactionTestCase):
    def test_a_job_outlasts_its_transaction(self):
        self.assertEqual(tasks.search(), [])
        with transaction.atomic():
            first = finds.submit(1)
        self.assertEqual([finds.submit(2), first], [each.id for each in tasks.search()])

    test_but_not_its_test = test_a_job_outlasts_its_transaction

    def test_real_workers(self):
        if connection.vendor == "sqlite":
            with self.assertRaisesRegex(ConfigError, "TEST.*test.sqlite3"), serving("shop.queue"):
                pass
        else:
            with serving("shop.queue"):
                self.assertIs(tasks.wait(finds.submit(Row.objects.create().id), 60).result, True)


class NoDatabase(SimpleTestCase):
    def test_a_submit_is_refused_as_a_query_is(self):
        with self.assertRaisesRegex(AssertionError, "not allowed in SimpleTestCase"):
            finds.submit(1)
