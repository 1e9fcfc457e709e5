"""The dashboard: web pages that show pools and tasks, and steer tasks."""

try:
    from ._app import dashboard
except ModuleNotFoundError as _error:
    from .._core.text import missing_extra

    if _error.name not in ("jinja2", "werkzeug"):
        raise
    raise missing_extra("web", _error.name.capitalize()) from _error

__all__ = ["dashboard"]
