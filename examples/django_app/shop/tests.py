from django.core import mail
from django.test import TestCase, TransactionTestCase

import gsyncinvoke
from gsyncinvoke.testing import inline

from .models import Product
from .pools import shop
from .tasks import tasks


class InThisProcess(TestCase):
    def test_the_last_one_is_sold_once_and_reordered(self):
        Product.objects.create(name="tea", stock=1)
        with inline(shop), inline(tasks):
            self.assertEqual(self.client.post("/buy/tea").status_code, 200)
            self.assertEqual(self.client.post("/buy/tea").status_code, 409)
        self.assertEqual(Product.objects.get().stock, 0)
        self.assertEqual([each.subject for each in mail.outbox], ["More tea, please"])


class WithRealWorkers(TransactionTestCase):
    """Not a TestCase, whose rows are never committed, so that no worker would see them."""

    def test_prices_rise(self):
        Product.objects.create(name="tea", cents=140)
        with gsyncinvoke.serving("shop.pools"):
            task_id = self.client.post("/prices").json()["task_id"]
            tasks.wait(task_id, timeout=60)
            reply = self.client.get("/", headers={"Accept-Language": "de"})
        self.assertEqual(reply.json()["products"][0]["price"], "1,50")
