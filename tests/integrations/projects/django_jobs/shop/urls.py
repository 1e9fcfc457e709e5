import contextlib
import select
from datetime import timedelta
from unittest import mock

from django.db import connection, transaction
from django.http import JsonResponse
from django.urls import path
from werkzeug.test import Client

from gsyncinvoke import ConfigError
from gsyncinvoke.tasks import TaskNotFound, TaskQueue
from gsyncinvoke.tasks._db import rows, sweep
from gsyncinvoke.tasks._store import wakeup
from gsyncinvoke.tasks._store.database import Database
from gsyncinvoke.web import dashboard

from .models import Row
from .queue import tasks


@contextlib.contextmanager
def rolled_back():
    with transaction.atomic():
        yield
        transaction.set_rollback(True)


def submit(owner, queue=tasks, **options):
    return queue.submit("finds", {"row_id": Row.objects.create().id}, owner=owner, **options)


def order(request):
    with rolled_back():
        submit("rolled back")
    with transaction.atomic():
        # Every request wants this lock. One that waited for it in another's submit would hang.
        Row.objects.filter(id=-1).update(id=-1)
        job_id = submit("kept", key=(key := request.GET["key"]))
        with rolled_back():
            submit("savepoint")
        assert submit("duplicate", key=key) == job_id
        assert tasks.get(job_id).status == "pending"
        assert tasks.cancel(submit("cancelled"))
    return JsonResponse(tasks.wait(job_id, 60).result, safe=False)


def submit_first(request):
    """SQLite would not wait for the runner's lock if the submit had read before it wrote."""
    for _ in range(30):
        with transaction.atomic():
            job_id = tasks.submit("finds", {"row_id": -2}, owner="first")
    return JsonResponse(tasks.wait(job_id, 60).result, safe=False)


def by_url(request):
    """A queue with an ordinary URL, and Django's connection as an argument."""
    other = queue_at(request.GET["url"])
    with rolled_back():
        submit("rolled back", other, connection=connection)
    with transaction.atomic():
        job_id = submit("by url", other, connection=connection)
    return JsonResponse(tasks.wait(job_id, 60).result, safe=False)


def queue_at(url):
    queue = TaskQueue(url)
    queue.job(name="finds")(stand_in)
    return queue


def stand_in(row_id):
    raise AssertionError("only the dispatcher of the real queue runs jobs")


def wakes(request):
    """Whether a listener, such as a job runner, is told after the commit."""
    channel = rows.channel_for({"is_job": 1})
    with contextlib.closing(wakeup.Listener(Database(tasks._access.config()), channel)) as listener:
        with transaction.atomic():
            submit("wakes")
            listener.clear()
        return JsonResponse(bool(select.select(listener.descriptors(), [], [], 0)[0]), safe=False)


def housekeeping(request):
    """Outside a transaction, one of so many submits would sweep."""
    with rolled_back(), mock.patch.object(sweep, "sweep") as swept:
        for _ in range(sweep.BATCH):
            tasks.submit("finds", {"row_id": 0})
        try:
            tasks.prune(timedelta(0))
        except ConfigError as error:
            refusal = str(error)
    return JsonResponse([swept.call_count, refusal], safe=False)


def in_a_transaction(request):
    """As all views are, with ATOMIC_REQUESTS."""
    client = Client(dashboard(tasks, authorize=lambda _: "read"))
    with rolled_back():
        job_id = submit("rolled back")
        pages = [client.get(page).status_code for page in ("/", "/tasks", f"/tasks/{job_id}")]
        try:
            tasks.wait(job_id, 60)
        except TaskNotFound as error:
            return JsonResponse([pages, str(error)], safe=False)


def open_retry(request):
    """While a retry is not committed, another job fails alike. Then both count as failed, once."""
    other, wrong = queue_at(request.GET["url"]), {"row_id": "no number"}
    first = tasks.wait(tasks.submit("finds", wrong), 60).id
    with rolled_back():
        assert tasks.retry(first) == 1
    with transaction.atomic():
        assert tasks.retry(first) == 1
        status = tasks.wait(other.submit("finds", wrong), 20).status
    assert tasks.wait(first, 60).status == "failed"
    with connection.cursor() as cursor:
        cursor.execute("SELECT failures FROM gsyncinvoke_tracebacks")
        return JsonResponse([status, *cursor.fetchall()], safe=False)


def open_pause(request):
    """While the pause of a job with a lock is not committed, a delayed job runs."""
    other, params = queue_at(request.GET["url"]), {"row_id": -1}
    paused = tasks.submit("finds", params, lock="x", run_at=timedelta(days=1))
    with transaction.atomic():
        assert tasks.pause(paused)
        delayed = other.submit("finds", params, run_at=timedelta(milliseconds=1))
        return JsonResponse(tasks.wait(delayed, 20).status, safe=False)


def owners(request):
    return JsonResponse(sorted({each.owner for each in tasks.search(limit=1000)}), safe=False)


VIEWS = order, submit_first, by_url, wakes, housekeeping, in_a_transaction, owners
urlpatterns = [path(view.__name__, view) for view in (*VIEWS, open_retry, open_pause)]
