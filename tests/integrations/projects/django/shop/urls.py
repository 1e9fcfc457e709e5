from django.core import mail
from django.http import JsonResponse
from django.urls import path
from django.utils import timezone, translation

from .pools import sync


def describe(request):
    # This makes mail.outbox, as a test run does.
    mail.get_connection("django.core.mail.backends.locmem.EmailBackend")
    call = sync.invoke(60)
    with translation.override("de"), timezone.override("Asia/Tokyo"):
        first = call.describe()
    return JsonResponse([first, call.describe(), call.cache_uses()], safe=False)


urlpatterns = [path("ping", describe)]
