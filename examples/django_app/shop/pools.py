from django.db import transaction
from django.db.models import F
from django.utils.formats import number_format

from gsyncinvoke import Driver, SyncInvoker

from .models import Product
from .tasks import reorder


class Shop(Driver):
    def products(self):
        # Plain data. The price is written in the language of the request.
        return [
            {"name": each.name, "price": number_format(each.cents / 100, 2), "stock": each.stock}
            for each in Product.objects.order_by("name")
        ]

    @transaction.atomic
    def buy(self, name):
        is_sold = Product.objects.filter(name=name, stock__gt=0).update(stock=F("stock") - 1)
        if is_sold and Product.objects.filter(name=name, stock=0).exists():
            # The job is stored only if the sale is.
            reorder.submit(name)
        return bool(is_sold)

    def restock(self, name, count):
        Product.objects.update_or_create(name=name, defaults={"stock": count})


shop = SyncInvoker(Shop, workers=2, integrations=["django"])
