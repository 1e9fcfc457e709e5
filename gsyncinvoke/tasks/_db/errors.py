"""What a database's error means, whichever driver raised it."""

from typing import Any

import sqlalchemy as sa

from ..._core.errors import ConfigError

SQLITE_LOCKED = "database is locked"
# PostgreSQL's codes are strings, and MySQL's are numbers.
_LOCKED = ("40001", "40P01", "55P03", 1205, 1213)
_DENIED = ("42501", 1044, 1142, 1143, 1227)
# Connection, transaction state, log-in, no database, rollback, resources, locks, shutdown, I/O.
_TRANSIENT_CLASSES = ("08", "25", "28", "3D", "40", "53", "55", "57", "58")
# MySQL's drivers raise OperationalError for these too. They are about the statement or its values.
_PERMANENT_IN_MYSQL = (1054, 1118, 1142, 1143, 1153, 1301, 1364, 1366, 1644, 2020, 3819, 4025)


def _code(error: sa.exc.DBAPIError) -> Any:
    cause: Any = error.orig
    first = cause.args[0] if cause.args else None
    if isinstance(first, dict):  # pg8000
        return first.get("C")
    if isinstance(first, int) and not isinstance(cause, OSError):
        return first
    return getattr(cause, "pgcode", None) or getattr(cause, "sqlstate", None)


def is_lock_error(error: Exception) -> bool:
    """Whether the statement met a lock. If so, it has certainly had no effect."""
    if not isinstance(error, sa.exc.DBAPIError):
        return False
    return _code(error) in _LOCKED or str(error.orig) == SQLITE_LOCKED


def is_denied(error: sa.exc.DBAPIError) -> bool:
    return _code(error) in _DENIED or "readonly database" in str(error.orig)


def refuse_if_unencodable(error: Exception) -> None:
    is_untranslatable = isinstance(error, sa.exc.DBAPIError) and _code(error) == "22P05"
    if is_untranslatable or isinstance(error, UnicodeEncodeError):
        raise ConfigError(
            "A name, owner, key or lock has a character that the database's encoding lacks "
            f"({describe(error)}). Leave it out, or keep the tasks in a UTF8 database."
        ) from None


def is_transient(error: sa.exc.DBAPIError) -> bool:
    """Whether the same statement may succeed later."""
    code = _code(error)
    if isinstance(code, str):
        return code.startswith(_TRANSIENT_CLASSES)
    if code in _PERMANENT_IN_MYSQL or str(error.orig).startswith("no such "):
        return False
    passing = (sa.exc.OperationalError, sa.exc.InterfaceError, sa.exc.InternalError)
    return isinstance(error, passing) or error.connection_invalidated or is_lock_error(error)


def describe(error: BaseException) -> str:
    """The driver's own words, without the SQL."""
    return " ".join(str(getattr(error, "orig", error)).split())
