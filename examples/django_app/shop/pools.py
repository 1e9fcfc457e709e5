from django.conf import settings
from django.db.models import F
from django.utils.formats import number_format

from gsyncinvoke import Driver, SyncInvoker
from gsyncinvoke.tasks import Task, TaskQueue

from .models import Product


class Shop(Driver):
    def products(self):
        # Plain data. The price is written in the language of the request.
        return [
            {"name": each.name, "price": number_format(each.cents / 100, 2), "stock": each.stock}
            for each in Product.objects.order_by("name")
        ]

    def buy(self, name):
        return bool(Product.objects.filter(name=name, stock__gt=0).update(stock=F("stock") - 1))

    def restock(self, name, count):
        Product.objects.update_or_create(name=name, defaults={"stock": count})


shop = SyncInvoker(Shop, workers=2, integrations=["django"])
tasks = TaskQueue(settings.TASKS_URL, integrations=["django"])


@tasks.register
class RaisePrices(Task):
    def items(self):
        return list(Product.objects.order_by("id").values_list("id", flat=True))

    def do(self, item):
        Product.objects.filter(id=item).update(cents=F("cents") + self.params["cents"])
