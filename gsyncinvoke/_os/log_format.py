"""Writing JSON records in the same shape as the server's own formatter.

That formatter is the user's code, which the supervisor must not run. So the server formats one
sample record, and each value in the result is traced to the record's attribute that it came from.
"""

import json
import logging
import re
from datetime import datetime, timezone
from typing import Any

_DATE_AND_TIME = re.compile(r"\d\d:\d\d:\d\d")
_DAY = 86400


def find_json_template(formatter: logging.Formatter) -> Any:
    """The sample's JSON with "%(attribute)s" for each such value. None if it is not JSON."""
    record = logging.LogRecord(
        "sample.name", logging.WARNING, "/sample/path.py", 987654, "sample text", (), None, "sample"
    )
    try:
        sample = json.loads(formatter.format(record))
    except Exception:
        return None
    attributes = _attributes(record)

    def trace(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: trace(each) for key, each in value.items()}
        for name, known in attributes.items():
            if known and value in (known, str(known)):
                return f"%({name})s"
        if isinstance(value, str) and _DATE_AND_TIME.search(value):
            return "%(iso_time)s"
        if isinstance(value, (int, float)) and abs(value - record.created) < _DAY:
            return "%(created)s"
        if isinstance(value, str):
            # A value such as "path.py:987654" or "WARNING sample text".
            value = value.replace("%", "%%")
            for name in ("message", "name", "levelname", "pathname", "filename", "lineno"):
                value = value.replace(str(attributes[name]), f"%({name})s")
        return value

    template = trace(sample)
    return template if isinstance(sample, dict) and "%(message)s" in str(template) else None


class JsonFormatter(logging.Formatter):
    """Fills in a template. A traceback is part of the message."""

    def __init__(self, template: Any) -> None:
        super().__init__()
        self._template = template

    def format(self, record: logging.LogRecord) -> str:
        attributes = {**_attributes(record), "message": super().format(record)}

        def fill(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: fill(each) for key, each in value.items()}
            if not isinstance(value, str):
                return value
            whole = re.fullmatch(r"%\((\w+)\)s", value)
            return attributes[whole[1]] if whole else value % attributes

        return json.dumps(fill(self._template), default=str)


def _attributes(record: logging.LogRecord) -> dict[str, Any]:
    names = "name levelname levelno pathname filename module lineno funcName process thread created"
    moment = datetime.fromtimestamp(record.created, timezone.utc)
    return {
        "message": record.getMessage(),
        "lower_levelname": record.levelname.lower(),
        "iso_time": moment.isoformat(timespec="milliseconds"),
        **{name: getattr(record, name) for name in names.split()},
    }
