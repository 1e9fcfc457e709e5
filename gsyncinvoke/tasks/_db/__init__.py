"""The tables, and every statement that reads or writes them."""

import re

import sqlalchemy

from ..._core.errors import ConfigError

if tuple(map(int, re.findall(r"\d+", sqlalchemy.__version__)[:3])) < (2, 0, 16):
    raise ConfigError(
        f"Tasks need SQLAlchemy 2.0.16 or later, and {sqlalchemy.__version__} is installed. "
        "Run: pip install --upgrade SQLAlchemy"
    )
