"""The dashboard on a loopback port of its own, for `gsyncinvoke web`."""

import socket
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

from werkzeug import Request, Response
from werkzeug.http import dump_cookie
from werkzeug.serving import BaseWSGIServer, WSGIRequestHandler, make_server

from ._app import Dashboard
from ._pools import ServerPages
from ._security import HEADERS, same_text

if TYPE_CHECKING:
    from _typeshed.wsgi import StartResponse, WSGIEnvironment

ADDRESS = "127.0.0.1"
_HOSTS = (ADDRESS, "localhost", "[::1]")


class LocalDashboard:
    """Lets in whoever has the token. The first visit moves it from the URL into a cookie."""

    def __init__(
        self,
        server_pages: ServerPages,
        queue: Any,
        token: str,
        access: Literal["read", "write"],
    ) -> None:
        self._token = token
        self._dashboard = Dashboard(server_pages, queue, lambda _: access)

    def __call__(
        self, environ: "WSGIEnvironment", start_response: "StartResponse"
    ) -> Iterable[bytes]:
        request = Request(environ, shallow=True)
        # Cookies ignore the port, so two dashboards need two names.
        cookie = f"gsyncinvoke_token_{environ['SERVER_PORT']}"
        # Another site can point its own name at 127.0.0.1. An SSH tunnel may change the port.
        host = request.headers.get("Host", "").lower()
        name, _, port = host.rpartition(":")
        if host not in _HOSTS and not (name in _HOSTS and port.isdecimal()):
            refusal = f"This dashboard answers only as {ADDRESS} or localhost.\n"
        elif same_text(request.cookies.get(cookie, ""), self._token):
            return self._dashboard(environ, start_response)
        elif same_text(request.args.get("token", ""), self._token):
            header = ("Set-Cookie", dump_cookie(cookie, self._token, httponly=True, samesite="Lax"))

            def start(status: str, headers: list[tuple[str, str]], *rest: Any) -> Any:
                return start_response(status, [*headers, header], *rest)

            return self._dashboard(environ, start)
        else:
            refusal = "Open the address that `gsyncinvoke web` printed, with its token.\n"
        return Response(refusal, 403, HEADERS)(environ, start_response)


class _QuietHandler(WSGIRequestHandler):
    """Logs no request: an open page makes one each second, and the first has the token."""

    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        pass


def listen(application: LocalDashboard, port: int) -> BaseWSGIServer:
    """Raises OSError if the port is taken."""
    with socket.create_server((ADDRESS, port)) as listener:
        return make_server(
            ADDRESS,
            listener.getsockname()[1],
            application,
            threaded=True,
            request_handler=_QuietHandler,
            fd=listener.fileno(),
        )
