"""Turning a template into the answer to one request."""

from dataclasses import dataclass
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from werkzeug import Request, Response
from werkzeug.routing import MapAdapter
from werkzeug.utils import redirect

from . import _security as security
from ._formats import FILTERS

# A link names a notice and never carries its text, so nobody can put words on the page.
_NOTICES = {
    "pause": "Paused. Running items finish first.",
    "resume": "Resumed.",
    "cancel": "Cancelled. Running items finish first.",
    "retry": "Retry started. Items in doubt are left out.",
    "retry-in-doubt": "Retry started, with the items in doubt.",
    "submitted": "Submitted.",
    "unfinished": "Nothing was submitted: this run of the schedule has not finished.",
}

_templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    auto_reload=False,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters.update(FILTERS)


@dataclass(frozen=True)
class Visit:
    """One authorized request."""

    request: Request
    urls: MapAdapter
    sections: list[str]
    can_write: bool

    def url(self, view: str, /, **values: Any) -> str:
        """A path with no host, which is right behind any proxy."""
        return self.urls.build(view, values)

    def redirect(self, view: str, /, **values: Any) -> Response:
        return redirect(self.url(view, **values), 303)

    def page(
        self, template: str, section: str | None = None, *, refresh: int | None, **values: Any
    ) -> Response:
        """`refresh`: the seconds between the page's updates."""
        token = security.form_token(self.request)
        text = _templates.get_template(f"{template}.html").render(
            url=self.url,
            sections=self.sections,
            section=section,
            refresh=refresh,
            notice=_NOTICES.get(self.request.args.get("notice", "")),
            can_write=self.can_write,
            csrf=token,
            **values,
        )
        # Stored text may hold a lone surrogate, which UTF-8 cannot carry.
        response = Response(text.encode(errors="backslashreplace"), mimetype="text/html")
        security.keep_token(self.request, response, token)
        return response
