from django.http import Http404, JsonResponse
from django.views.decorators.http import require_POST

from gsyncinvoke.tasks import TaskNotFound

from .pools import shop
from .tasks import RaisePrices, tasks


def products(request):
    return JsonResponse({"products": shop.invoke(5).products()})


@require_POST
def buy(request, name):
    is_sold = shop.invoke(5).buy(name)
    return JsonResponse({"sold": is_sold}, status=200 if is_sold else 409)


@require_POST
def raise_prices(request):
    return JsonResponse({"task_id": tasks.submit(RaisePrices, {"cents": 10})}, status=202)


def progress(request, task_id):
    try:
        return JsonResponse({"status": tasks.get(task_id).status.value})
    except TaskNotFound:
        raise Http404 from None
