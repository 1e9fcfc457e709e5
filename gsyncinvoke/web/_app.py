"""The WSGI application: who may ask, which page answers, and what an error looks like."""

import re
import sys
from collections.abc import Callable, Iterable
from importlib.resources import files
from typing import TYPE_CHECKING, Any, Literal
from urllib.parse import quote

from werkzeug import Request, Response
from werkzeug.exceptions import Forbidden, HTTPException, MethodNotAllowed, NotFound
from werkzeug.routing import Map, Rule

from .._caller.invoker import SyncInvoker, definition_of
from .._core.errors import ConfigError
from .._launcher.readings import read_own_servers
from .._os import native
from . import _security as security
from ._page import PageRequest, compile_templates
from ._pools import ServerPages

if TYPE_CHECKING:
    from _typeshed.wsgi import StartResponse, WSGIApplication, WSGIEnvironment

    from ..tasks import TaskQueue

Authorize = Callable[["WSGIEnvironment"], Literal["read", "write"] | None]

_STATIC_TYPES = {
    "dashboard.css": "text/css",
    "live.js": "text/javascript",
    "charts.js": "text/javascript",
    "icon.svg": "image/svg+xml",
}
_ROUTES = (
    ("GET", "/", "overview"),
    ("GET", "/static/<name>", "static"),
    ("GET", "/pools", "pools"),
    ("GET", "/blocking", "blocking"),
    ("GET", "/tasks", "tasks"),
    ("GET", "/tasks/<int:task_id>", "task"),
    ("GET", "/tasks/<any(retry, cancel):verb>-all", "confirm_all"),
    ("POST", "/tasks/<any(retry, cancel):verb>-all", "change_all"),
    ("GET", "/tasks/<int:task_id>/items/<int(max=9999999999999):number>", "item"),
    ("GET", "/tasks/<int:task_id>/<any(failures, retries, unserved):kind>.csv", "export"),
    ("GET", "/tasks/<int:task_id>/<any(cancel, 'retry-in-doubt'):verb>", "confirm"),
    (
        "POST",
        "/tasks/<int:task_id>/<any(pause, resume, cancel, retry, 'retry-in-doubt'):verb>",
        "change",
    ),
    ("GET", "/failures", "failures"),
    ("GET", "/schedules", "schedules"),
    ("POST", "/schedules/run", "run_schedule"),
    ("GET", "/dispatchers", "dispatchers"),
)
_SECTIONS = ("overview", "pools", "blocking", "tasks", "failures", "schedules", "dispatchers")
# With these settings the router never redirects, which would need to know the public host.
_URLS = Map(
    [Rule(path, endpoint=name, methods=[method]) for method, path, name in _ROUTES],
    strict_slashes=False,
    merge_slashes=False,
)


def dashboard(*sources: "SyncInvoker[Any] | TaskQueue", authorize: Authorize) -> "WSGIApplication":
    """A WSGI application that shows any number of pools and one task queue, under any prefix.

    `authorize` gets the environ of every request, and returns "read", "write", or None for a 403.
    """
    if not callable(authorize):
        raise ConfigError(
            f"authorize is {authorize!r}. Pass a function that takes the WSGI environ and returns "
            '"read", "write" or None.'
        )
    invokers = [each for each in sources if isinstance(each, SyncInvoker)]
    # A dashboard of pools alone must not need SQLAlchemy. Whoever has a queue has imported this.
    module = sys.modules.get("gsyncinvoke.tasks")
    queues = [each for each in sources if module and isinstance(each, module.TaskQueue)]
    if not sources or len(invokers) + len(queues) < len(sources):
        raise ConfigError("Pass SyncInvokers, a TaskQueue, or both: dashboard(sync, tasks, ...).")
    if len(queues) > 1:
        raise ConfigError("A dashboard shows one TaskQueue. Mount one dashboard for each.")
    names = [definition_of(each).settings.name for each in invokers]
    return Dashboard(ServerPages(read_own_servers, names), queues[0] if queues else None, authorize)


class Dashboard:
    """Keeps nothing that a later request needs, so any web worker can answer any request."""

    def __init__(self, server_pages: ServerPages, queue: Any, authorize: Authorize) -> None:
        self._server_pages = server_pages
        self._authorize = authorize
        self._static = {
            name: (files(__package__) / "static" / name).read_bytes() for name in _STATIC_TYPES
        }
        self._views: dict[str, Callable[..., Response]] = {
            "overview": self._overview,
            "static": self._static_file,
            **server_pages.views(),
        }
        self._task_summary: Callable[[], dict[str, Any]] = dict
        if queue is not None:
            from ..tasks._admin import Admin
            from ._search import SearchPages
            from ._tasks import TaskPages

            admin = Admin(queue)
            self._task_summary = (search_pages := SearchPages(admin)).summary
            for pages in (TaskPages(admin), search_pages):
                names = (name for _, _, name in _ROUTES if hasattr(pages, name))
                self._views.update({name: getattr(pages, name) for name in names})
        self._sections = [name for name in _SECTIONS if name in self._views]
        if native.current_hub() is not None:
            # Now, because a page's first request would hold the hub while it did so.
            compile_templates()

    def __call__(
        self, environ: "WSGIEnvironment", start_response: "StartResponse"
    ) -> Iterable[bytes]:
        access = self._authorize(environ)
        if access in ("read", "write"):
            response = self._answer(Request(environ), can_write=access == "write")
        elif access:
            raise ConfigError(f'authorize returned {access!r}. Return "read", "write" or None.')
        else:
            response = Response("You may not see this dashboard.\n", 403)
        response.headers.update(security.HEADERS)
        return response(environ, start_response)

    def _answer(self, http: Request, can_write: bool) -> Response:
        # A proxy's prefix may end in a slash, and a link that starts with two names another host.
        urls = _URLS.bind("", re.sub("/+", "/", f"/{quote(http.script_root)}"))
        request = PageRequest(http, urls, self._sections, can_write)
        back = request.url("overview")
        try:
            name, arguments = urls.match(http.path, http.method)
            if name not in self._views:
                raise NotFound
            if name in ("confirm", "change"):
                back = request.url("task", task_id=arguments["task_id"])
            if http.method == "POST" or name.startswith("confirm"):
                if not can_write:
                    raise Forbidden("You may look, but not change anything.")
                if http.method == "POST":
                    security.check_post(http)
            return self._views[name](request, **arguments)
        except HTTPException as error:
            is_outage = error.code == 503 and http.method != "POST"
            response = request.page(
                "error", refresh=2 if is_outage else None, error=error, back=back
            )
            response.status_code = error.code or 500
            if isinstance(error, MethodNotAllowed):
                response.allow.update(error.valid_methods or ())
            return response

    def _static_file(self, request: PageRequest, name: str) -> Response:
        if name not in self._static:
            raise NotFound
        return Response(self._static[name], mimetype=_STATIC_TYPES[name])

    def _overview(self, request: PageRequest) -> Response:
        values = {"problem": None, "stats": None, **self._task_summary()}
        values.update(self._server_pages.summary())
        return request.page("overview", "overview", refresh=1, **values)
