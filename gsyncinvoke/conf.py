"""A ready-made configuration: ``gunicorn -k gevent -c python:gsyncinvoke.conf app:app``."""

from ._launcher.gunicorn import attach as _attach

_attach(globals())
