"""A task's parameters, as people type them."""

import json
import os
import re
from collections import Counter
from decimal import Decimal
from typing import Any

import click

from ..._core.text import printable

# Parameters take 1 MiB at most. A file may take more, with its indentation or in UTF-16.
_LARGEST_FILE = 16 * 2**20
# As text these would be true, whatever they say.
_NEARLY_JSON = {"true": "true", "false": "false", "none": "null", "null": "null"}


def read_params(text: str) -> Any:
    """The value of --params: JSON, `@file`, or `-` for standard input."""
    if text == "-" or text.startswith("@"):
        path = os.path.expanduser(text.removeprefix("@"))
        source = "standard input" if path == "-" else printable(path)
        return _parse(_read(path, source), f"{source} is not JSON")
    if os.path.isfile(text) and not text.isdecimal():
        raise click.BadParameter(f"this is not JSON. To read the file, write @{printable(text)}.")
    return _parse(os.fsencode(text), "this is not JSON")


def read_param(text: str) -> tuple[str, Any]:
    """The value of --param: NAME=VALUE. VALUE is JSON if it can be read as JSON, and else text."""
    name, equals, value = text.partition("=")
    if not (name.strip() and equals):
        raise click.BadParameter(f"{text!r} is not NAME=VALUE. Write it as days=30.")
    if name != name.rstrip():
        value = value.lstrip()
    name, word = name.strip(), value.strip()
    if word.startswith(("{", "[", '"')):
        remedy = "If it is text, write it as a JSON string, in double quotes."
        return name, _parse(os.fsencode(value), f"the value of {name!r} is not JSON", remedy)
    if (literal := _NEARLY_JSON.get(word.lower(), word)) != word:
        raise click.BadParameter(
            f"{text!r} is ambiguous. Write {printable(name)}={literal} for JSON's {literal}, or "
            f"""{printable(name)}='"{word}"' for the text."""
        )
    if not _survives_as_float(word):
        raise click.BadParameter(
            f"{text!r} is ambiguous: as a number it would be {float(word)}. Write that for the "
            f"""number, or {printable(name)}='"{word}"' for the text."""
        )
    try:
        return name, value if word in ("NaN", "Infinity", "-Infinity") else json.loads(value)
    except ValueError:
        return name, value


def _survives_as_float(word: str) -> bool:
    """False for a number that would lose digits, and for one such as 12e34, which may be a hash."""
    if not re.fullmatch(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?", word):
        return True
    if re.fullmatch(r"[0-9]+[eE][0-9]+|.*[eE][+-]?[0-9]{4,}", word):
        return False
    return word.lstrip("-").isdecimal() or Decimal(word) == Decimal(repr(float(word)))


def combine(params: Any, pairs: list[tuple[str, Any]]) -> Any:
    """--params with each --param added."""
    if not pairs:
        return params
    if not isinstance(params, dict | None):
        raise click.UsageError("--param adds to an object, and --params is not one. Give only one.")
    return _without_repeats([*(params or {}).items(), *pairs])


def _read(path: str, source: str) -> bytes:
    try:
        with click.open_file(path, "rb") as file:
            data: bytes = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise click.BadParameter(f"cannot read {source}: {error.strerror}.") from None
    if len(data) > _LARGEST_FILE:
        raise click.BadParameter(
            f"{source} is over the limit of 1 MiB. Store the data elsewhere, and pass its id."
        )
    if not data.strip():
        raise click.BadParameter(f"{source} is empty. For no parameters, leave --params out.")
    return data


def _parse(data: bytes, problem: str, remedy: str = """Write it as '{"days": 30}'.""") -> Any:
    """Given bytes, `json` reads UTF-8, UTF-16 and UTF-32, with or without a byte order mark."""
    try:
        return json.loads(data, object_pairs_hook=_without_repeats)
    except UnicodeDecodeError as error:
        raise click.BadParameter(
            f"{problem}: byte {error.start} is not {error.encoding.upper()}. Save it as UTF-8."
        ) from None
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"{problem} ({error}). {remedy}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise click.UsageError(f"The parameter {name!r} is given more than once. Give it once.")
    return mapping
