"""The test pool and tasks, with a job and a schedule, and the dashboard under /ops."""

from jobs import Count, tasks
from kit import sync
from web import app as site
from werkzeug.middleware.dispatcher import DispatcherMiddleware

from gsyncinvoke.web import dashboard


@tasks.job
def double_it(number):
    return {"twice": number * 2}


tasks.schedule(Count, "0 3 29 2 *", {"n": 2}, tz="Europe/Berlin", name="leap day")

app = DispatcherMiddleware(site, {"/ops": dashboard(sync, tasks, authorize=lambda _: "write")})
