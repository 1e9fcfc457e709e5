"""The iterator that a caller gets from a generator method or function."""

from collections.abc import Generator
from typing import Any, Protocol


class Source(Protocol):
    def step(self) -> tuple[bool, Any]:
        """(True, item), or (False, what the generator returned)."""

    def close(self) -> None: ...


def open_stream(source: Source) -> Generator[Any, None, Any]:
    """A real generator, which closes `source` when it ends, is closed or is dropped."""
    stream = _pull(source)
    # Enter the `try`, so that closing it before the first item also frees the worker.
    next(stream)
    return stream


def _pull(source: Source) -> Generator[Any, None, Any]:
    try:
        yield None
        while True:
            more, value = source.step()
            if not more:
                return value
            yield value
    finally:
        source.close()
