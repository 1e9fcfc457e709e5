"""Telling the application's own source files from those of Python and of libraries."""

import os
import sys
from collections.abc import Iterable, Sequence

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_INSTALLED = (os.path.dirname(os.__file__) + os.sep, f"{sys.prefix}/lib/", f"{sys.prefix}/lib64/")


def is_installed(path: str) -> bool:
    return path.startswith(_INSTALLED) or "/site-packages/" in path or "/dist-packages/" in path


def find_roots(modules: Iterable[str]) -> list[str]:
    """The directory or the file of the top-level package of each module that has been imported."""
    roots: list[str] = []
    for name in {each.partition(".")[0] for each in modules}:
        values = getattr(sys.modules.get(name), "__dict__", {})
        folders = [folder + os.sep for folder in values.get("__path__", ())]
        roots += folders or filter(None, [values.get("__file__")])
    return roots


def is_own(path: str, roots: Sequence[str]) -> bool:
    """What is under `roots` is the application's even if it is installed."""
    if path.startswith((PACKAGE, "<frozen ")):
        return False
    return path.startswith(tuple(roots)) or not is_installed(path)
