"""Keeping other sites out: the headers of every response, and the check of every change."""

import re
import secrets

from werkzeug import Request, Response
from werkzeug.exceptions import Forbidden

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}
_COOKIE = "gsyncinvoke_csrf"
_LARGEST_FORM = 2**14


def form_token(request: Request) -> str:
    """The browser keeps the token, so it needs no shared secret and survives a restart."""
    kept = request.cookies.get(_COOKIE, "")
    return kept if re.fullmatch("[0-9a-f]{32}", kept) else secrets.token_hex(16)


def keep_token(request: Request, response: Response, token: str) -> None:
    if request.cookies.get(_COOKIE) != token:
        response.set_cookie(_COOKIE, token, secure=request.is_secure, httponly=True, samesite="Lax")


def check_post(request: Request) -> None:
    """A sibling domain or another port can plant a cookie, so the token alone is not enough."""
    if not _is_same_origin(request):
        raise Forbidden(
            "Nothing was changed: this request came from another site. If it did not, make the "
            "proxy pass the Host header on. In nginx: proxy_set_header Host $http_host;"
        )
    request.max_content_length = _LARGEST_FORM
    if not same_text(request.form.get("csrf", ""), form_token(request)):
        raise Forbidden(
            "Nothing was changed: the form has expired, or cookies are blocked. Open the page "
            "again, and repeat the change."
        )


def same_text(given: str, secret: str) -> bool:
    return secrets.compare_digest(given.encode(errors="replace"), secret.encode(errors="replace"))


def _is_same_origin(request: Request) -> bool:
    # Browsers send this header only to HTTPS and loopback. Elsewhere they send Origin.
    if request.headers.get("Sec-Fetch-Site", "same-origin") != "same-origin":
        return False
    if "Sec-Fetch-Site" in request.headers or request.origin is None:
        return True
    scheme, _, origin = request.origin.lower().partition("://")
    name, port = _split_host(origin)
    usual = "443" if scheme == "https" else "80"
    # nginx's $host has no port. Without a proxy, no port means the usual one.
    is_proxied = "X-Forwarded-For" in request.headers or "X-Forwarded-Host" in request.headers
    may_lack_port = not port or is_proxied or request.environ["SERVER_PORT"] not in ("80", "443")
    hosts = ",".join(request.headers.get(each, "") for each in ("Host", "X-Forwarded-Host"))
    named = {_split_host(host.strip().lower()) for host in hosts.split(",") if host}
    return (name, port or usual) in named or (may_lack_port and (name, "") in named)


def _split_host(host: str) -> tuple[str, str]:
    name, _, port = host.rpartition(":")
    return (name, port) if port.isdecimal() else (host, "")
