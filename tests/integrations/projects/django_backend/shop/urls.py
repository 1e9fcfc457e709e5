from django.db import transaction
from django.http import JsonResponse
from django.tasks import default_task_backend as backend
from django.urls import path

from .models import Row


def order(request):
    from .tasks import finds

    with transaction.atomic():
        result = finds.enqueue(Row.objects.create().id)
        with transaction.atomic():
            finds.enqueue(0)
            transaction.set_rollback(True)
    backend.tasks.wait(result.id, 60)
    return JsonResponse(finds.get_result(result.id).return_value, safe=False)


urlpatterns = [path("order", order)]
