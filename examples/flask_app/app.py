"""The views. None of them blocks its gevent worker, except one that shows what happens then."""

import csv
import io
import re
from collections import Counter
from dataclasses import asdict
from functools import lru_cache

from drivers import Reports, SendCoupon, reports, sync, tasks
from flask import Flask, Response, abort, render_template, request, send_file, url_for
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from werkzeug.exceptions import HTTPException
from werkzeug.middleware.dispatcher import DispatcherMiddleware

from gsyncinvoke import InvokeTimeout, PoolBusy, PoolUnavailable, WorkerLost
from gsyncinvoke.metrics import PoolCollector, TaskCollector
from gsyncinvoke.tasks import TaskNotFound
from gsyncinvoke.web import dashboard

LARGEST_ID = 2**63 - 1
PROXY_HEADERS = ("FORWARDED", "X_FORWARDED_FOR", "X_REAL_IP")


def from_this_machine(environ):
    """Who may use the dashboard. A real application would check its own login here."""
    is_loopback = environ.get("REMOTE_ADDR") in ("127.0.0.1", "::1", "::ffff:127.0.0.1")
    # A proxy on this machine makes every visitor look local.
    is_proxied = any(f"HTTP_{name}" in environ for name in PROXY_HEADERS)
    # Another site can point its own name at 127.0.0.1.
    host = re.sub(r":\d+$", "", environ.get("HTTP_HOST", ""))
    is_local_name = host in ("localhost", "127.0.0.1", "[::1]")
    return "write" if is_loopback and is_local_name and not is_proxied else None


app = Flask(__name__)
app.config["MAX_CONTENT_LENGTH"] = 200 * 2**20
ops = dashboard(sync, reports, tasks, authorize=from_this_machine)
app.wsgi_app = DispatcherMiddleware(app.wsgi_app, {"/ops": ops})
registry = CollectorRegistry()
registry.register(PoolCollector(sync, reports))
registry.register(TaskCollector(tasks))


@app.get("/")
def index():
    """This page."""
    routes = [
        ("POST" if "POST" in rule.methods else "GET", rule.rule, view.__doc__)
        for rule in app.url_map.iter_rules()
        if rule.endpoint != "static" and (view := app.view_functions[rule.endpoint])
    ]
    return render_template("index.html", routes=routes)


@app.get("/ping")
def ping():
    """Answers at once, whatever the workers are doing."""
    return {"pong": True}


@app.get("/users/<int:user_id>")
def show_user(user_id):
    """One user, or 404."""
    user = sync.invoke().find_user(user_id) if user_id <= LARGEST_ID else None
    if user is None:
        abort(404, f"There is no user {user_id}.")
    return asdict(user)


@app.get("/users.csv")
def export_users():
    """Every user, streamed from a worker."""
    return Response(map(as_csv, sync.invoke(60).export()), mimetype="text/csv")


@app.post("/compress")
def compress():
    """Takes an upload named `file`, and answers with it as a .gz download."""
    if not (upload := request.files.get("file")):
        abort(400, "Choose a file, or send one: curl -F file=@NAME.")
    name = "".join(filter(str.isprintable, upload.filename))
    packed = reports.invoke(60).compress(upload)
    return send_file(packed, "application/gzip", as_attachment=True, download_name=f"{name}.gz")


@app.get("/slow")
def slow():
    """Blocks for ?seconds=5 within ?timeout=2. 504 if it runs out, 503 if the pool is full."""
    seconds = number(request.args, "seconds", 5.0, 0, 60)
    timeout = number(request.args, "timeout", 2.0, 0.01, 60)
    return {"report": reports.invoke(timeout).build(seconds)}


@app.get("/hash/blocking")
def hash_here():
    """Hashes a password in the web worker, which answers nobody else meanwhile."""
    return {"hash": Reports().hash_password("secret")}


@app.get("/hash/offloaded")
def hash_in_a_worker():
    """Hashes the same password in a worker."""
    return {"hash": reports.invoke(20).hash_password("secret")}


@app.get("/workers")
def workers():
    """What the workers of the slow pool are doing."""
    return [asdict(worker) for worker in reports.worker_info()]


@app.post("/campaigns")
def start_campaign():
    """Submits the coupon campaign. Takes coupon=7 and days=30, as JSON or a form."""
    if request.headers.get("Sec-Fetch-Site", "same-origin") != "same-origin":
        abort(403, "A page of another site may not start a campaign.")
    given = request.get_json() if request.is_json else request.values
    params = {
        "coupon": number(given, "coupon", 7, 1, 9999),
        "days": number(given, "days", 30, 1, 365),
    }
    # The page says which campaign it saw last. If there is a newer one, the page is out of date,
    # and its user has not chosen to send the coupon again.
    if "seen" in given:
        latest = tasks.search(name="SendCoupon", limit=1)
        if latest and latest[0].id != number(given, "seen", 0, 0, LARGEST_ID):
            abort(409, "Your click started nothing: another campaign was started meanwhile.")
    # With a key, a double click starts one campaign.
    task_id = tasks.submit(SendCoupon, params, owner="shop-1", key=f"coupon-{params['coupon']}")
    url = url_for("show_campaign", task_id=task_id)
    return {"id": task_id, "url": url}, 202, {"Location": url}


@app.get("/campaigns")
def list_campaigns():
    """The last five campaigns and the unfinished ones, the newest first."""
    found = tasks.search(name="SendCoupon", status=["pending", "running", "paused"], limit=100)
    by_id = {task.id: task for task in found + tasks.search(name="SendCoupon", limit=5)}
    return [describe(by_id[task_id]) for task_id in sorted(by_id, reverse=True)]


@app.get("/campaigns/<int:task_id>")
def show_campaign(task_id):
    """A campaign's progress, why mails failed, and how many of those are in doubt."""
    return describe(tasks.get(task_id))


@app.get("/coupons/<int(max=9999):coupon>")
def show_coupon(coupon):
    """How many users have this coupon."""
    return {"users": sync.invoke().count_coupons(coupon)}


@app.get("/metrics")
def metrics():
    """Both pools and the tasks, for Prometheus."""
    return Response(generate_latest(registry), content_type=CONTENT_TYPE_LATEST)


@app.errorhandler(PoolBusy)
@app.errorhandler(PoolUnavailable)
def never_started(error):
    return {"error": str(error)}, 503, {"Retry-After": "1"}


@app.errorhandler(InvokeTimeout)
def timed_out(error):
    return {"error": str(error)}, 504


@app.errorhandler(WorkerLost)
def worker_died(error):
    return {"error": str(error)}, 502


@app.errorhandler(TaskNotFound)
def no_such_task(error):
    return {"error": "There is no such campaign."}, 404


@app.errorhandler(HTTPException)
def http_error(error):
    return {"error": error.description}, error.code


def describe(task):
    fields = ("id", "params", "status", "total", "success", "fail", "memo")
    failures = count_failures(task.id, task.fail, task.modified_at)
    return {**{name: getattr(task, name) for name in fields}, **failures}


@lru_cache(100)
def count_failures(task_id, count, modified_at):
    """The page asks often, so the answer is kept until the count or the status changes."""
    failures = tasks.failures(task_id, limit=count)
    reasons = Counter(each.error for each in failures if not each.in_doubt)
    return {"reasons": reasons, "in_doubt": sum(each.in_doubt for each in failures)}


def number(values, name, default, low, high):
    try:
        value = type(default)(str(values.get(name, default)))
    except (AttributeError, ValueError):
        value = None
    if value is None or not low <= value <= high:
        kind = "whole number" if isinstance(default, int) else "number"
        abort(400, f"{name} must be a {kind} from {low} to {high}.")
    return value


def as_csv(rows):
    text = io.StringIO()
    csv.writer(text).writerows(map(as_cell, row) for row in rows)
    return text.getvalue()


def as_cell(value):
    """A spreadsheet runs text that starts like a formula. An apostrophe keeps it text."""
    # In some countries, a spreadsheet also starts a cell at each semicolon.
    starts = r'(?:^|(?<=[;\r\n]))(?=[ \t"]*[-=+@])'
    return re.sub(starts, "'", value) if isinstance(value, str) else value
