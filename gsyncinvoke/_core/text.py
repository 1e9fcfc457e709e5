"""Wording that errors, logs and the command line share."""

import signal


def printable(text: str) -> str:
    """Users' text on one line, with nothing left in it that a terminal would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def type_name(kind: type) -> str:
    if kind.__module__ == "builtins":
        return kind.__qualname__
    return f"{kind.__module__}.{kind.__qualname__}"


def describe_error(error: BaseException) -> str:
    try:
        message = str(error)
    except Exception:
        message = "<str() failed>"
    return f"{type_name(type(error))}: {message}" if message else type_name(type(error))


def describe_exit(code: int | None) -> str:
    if code is None:
        return "disappeared"
    if code >= 0:
        return f"exited with code {code}"
    names = {int(known): known.name for known in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"


def missing_extra(extra: str, package: str) -> ModuleNotFoundError:
    return ModuleNotFoundError(
        f"gsyncinvoke.{extra} needs {package}. Install gsyncinvoke with the extra [{extra}]: "
        f'in its checkout, pip install ".[{extra}]".',
        name=package.lower(),
    )
