from django.core import mail
from django.http import JsonResponse
from django.urls import path
from django.utils import timezone, translation

from .pools import sync


def describe(request):
    # The locmem backend makes this outside a test run too.
    mail.outbox = []
    call = sync.invoke(60)
    with translation.override("de"), timezone.override("Asia/Tokyo"):
        first = call.describe()
    return JsonResponse([first, call.describe(), call.cache_uses()], safe=False)


urlpatterns = [path("ping", describe)]
