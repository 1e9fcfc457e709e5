"""Run by Django's test runner."""

from django.test import SimpleTestCase, TestCase, TransactionTestCase

from gsyncinvoke import ConfigError, serving
from gsyncinvoke.testing import inline

from .models import Row
from .pools import add, sync, tasks


class Inline(TestCase):
    def test(self):
        Row.objects.create()
        with inline(sync):
            sync.invoke().add()
            sync.invoke().add()
        self.assertEqual(Row.objects.count(), 3)


class Served(TransactionTestCase):
    def test(self):
        with serving("shop.pools"):
            sync.invoke(60).add()
            tasks.wait(add.submit(), 60)
        self.assertEqual(Row.objects.count(), 2)


class InMemory(TestCase):
    def test(self):
        with (
            serving("shop.pools", run_tasks=False),
            self.assertRaisesRegex(ConfigError, "TEST.*inline"),
        ):
            sync.invoke(60).add()


class NoDatabase(SimpleTestCase):
    def test(self):
        with serving("shop.pools", run_tasks=False):
            self.assertIs(sync.invoke(60).debug(), False)
            self.assertEqual(sync.invoke(60).cache_uses(), 1)
            self.assertIn("locmem", sync.invoke(60).mail_backend())
            with self.assertRaisesRegex(ConfigError, "TransactionTestCase"):
                sync.invoke(60).add()


class UnderRun(TestCase):
    def test(self):
        for use in (sync.invoke(60).add, add.submit):
            with self.assertRaisesRegex(ConfigError, "gsyncinvoke.serving"):
                use()


class RealQueue(TestCase):
    def test(self):
        with self.assertRaisesRegex(ConfigError, "may be the real one"):
            add.submit()
        with self.assertRaisesRegex(ConfigError, "may be the real one"), serving("shop.pools"):
            pass
