from datetime import timedelta

from django.core.mail import send_mail
from django.db.models import F

from gsyncinvoke.tasks import Task, TaskQueue

from .models import Product

tasks = TaskQueue("django://", keep=timedelta(days=30))


@tasks.job(retries=3, retry_delay=[60, 600], retry_on=(OSError,))
def reorder(name):
    send_mail(f"More {name}, please", "", "shop@example.com", ["supplier@example.com"])


@tasks.register
class RaisePrices(Task):
    def items(self):
        return list(Product.objects.order_by("id").values_list("id", flat=True))

    def do(self, item):
        Product.objects.filter(id=item).update(cents=F("cents") + self.params["cents"])
