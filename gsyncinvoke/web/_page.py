"""Turning a template into the answer to one request, and how pages write numbers and times."""

import re
from dataclasses import dataclass
from datetime import datetime, timezone
from itertools import cycle
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape
from werkzeug import Request, Response
from werkzeug.exceptions import BadRequest
from werkzeug.routing import MapAdapter
from werkzeug.utils import redirect

from . import _security as security

_UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))
# A link names a notice and never carries its text, so nobody can put words on the page.
_NOTICES = {
    "pause": "Paused. Running items finish first.",
    "resume": "Resumed.",
    "cancel": "Cancelled. Running items finish first.",
    "retry": "Retry started. Items in doubt are left out.",
    "retry-in-doubt": "Retry started, with the items in doubt.",
    "submitted": "Submitted.",
    "unfinished": "Nothing was submitted: this run of the schedule has not finished.",
    "repeated": "This run had just been submitted, so no second one was.",
    "retry-all": "Retry started for {}.",
    "cancel-all": "Cancelled {}. Running items finish first.",
    "none-left": "None of them was left to change. They may have been changed a moment ago.",
}


def duration(seconds: float | None) -> str:
    """In its two largest units: `3 h 20 min`."""
    if seconds is None:
        return ""
    if seconds < 10:
        return f"{seconds * 1000:.0f} ms" if seconds < 0.9995 else f"{seconds:.1f} s"
    parts: list[str] = []
    rest = round(seconds)
    for name, size in _UNITS:
        count, rest = divmod(rest, size)
        if count or parts:
            parts.append(f"{count} {name}" if count else "")
    return " ".join(parts[:2]).strip()


def relative(moment: datetime, now: datetime) -> str:
    seconds = (moment - now).total_seconds()
    for name, size in _UNITS:
        if abs(seconds) >= size * (2 if size > 60 else 1):
            text = f"{int(abs(seconds) / size):,} {name}"
            return f"in {text}" if seconds > 0 else f"{text} ago"
    return "now"


def _label_cells(rows: Markup, headings: list[str]) -> Markup:
    """A phone shows no row of headings. Users' text is escaped, so each "<td" is one of ours."""
    labels = cycle(
        "" if each[-1] == "*" else f' data-label="{each.strip(">")}"' for each in headings
    )
    return Markup(re.sub("<td", lambda _: f"<td{next(labels)}", rows))


def _count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _shortened(text: str, longest: int) -> str:
    """Without its middle, because a traceback matters at both ends."""
    half = longest // 2
    return text if len(text) <= longest else f"{text[:half]}\n…\n{text[-half:]}"


_templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    auto_reload=False,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters.update(
    duration=duration,
    relative=relative,
    label_cells=_label_cells,
    utc=lambda moment: f"{moment.astimezone(timezone.utc):%Y-%m-%d %H:%M:%S} UTC",
    number="{:,}".format,
    count_of=_count_of,
    shortened=_shortened,
    per_second=lambda rate: f"{rate:,.0f}/s" if rate >= 10 else f"{rate:.2g}/s",
)


def compile_templates() -> None:
    for name in _templates.list_templates():
        _templates.get_template(name)


@dataclass(frozen=True)
class PageRequest:
    """One authorized request."""

    http: Request
    urls: MapAdapter
    sections: list[str]
    can_write: bool

    def url(self, view: str, /, **values: Any) -> str:
        """A path with no host, which is right behind any proxy."""
        return self.urls.build(view, values)

    def number(self, name: str) -> int | None:
        """From the address or the form."""
        if (text := self.http.values.get(name)) is None:
            return None
        if not (text.isdecimal() and len(text) <= 19 and int(text) < 2**63):
            raise BadRequest(f"{name} must be a whole number.")
        return int(text)

    def link_ids(self, text: str) -> Markup:
        """A message in which each "task 41" is a link."""

        def link(found: re.Match[str]) -> str:
            return f'<a href="{escape(self.url("task", task_id=int(found[1])))}">{found[0]}</a>'

        return Markup(re.sub(r"\b(?:[Tt]ask|[Jj]ob) #?([0-9]{1,18})\b", link, escape(text)))

    def redirect(self, view: str, /, **values: Any) -> Response:
        return redirect(self.url(view, **values), 303)

    def _notice(self) -> str:
        count = self.http.args.get("count", 0, int)
        return _NOTICES.get(self.http.args.get("notice", ""), "").format(_count_of(count, "task"))

    def page(
        self, template: str, section: str | None = None, *, refresh: int | None, **values: Any
    ) -> Response:
        """`refresh`: the seconds between the page's updates."""
        token = security.form_token(self.http)
        text = _templates.get_template(f"{template}.html").render(
            url=self.url,
            link_ids=self.link_ids,
            sections=self.sections,
            section=section,
            refresh=refresh,
            notice=self._notice(),
            can_write=self.can_write,
            csrf=token,
            **values,
        )
        # Stored text may hold a lone surrogate, which UTF-8 cannot carry.
        response = Response(text.encode(errors="backslashreplace"), mimetype="text/html")
        security.keep_token(self.http, response, token)
        return response
