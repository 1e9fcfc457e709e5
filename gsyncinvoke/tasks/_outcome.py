"""Results of greenlets and pool threads. gevent would print an exception as well as keep it."""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
Outcome = tuple[T] | Exception


def capture(work: Callable[..., T], *args: Any) -> Outcome[T]:
    try:
        return (work(*args),)
    except Exception as error:
        return error


def unwrap(outcome: Outcome[T]) -> T:
    if isinstance(outcome, Exception):
        raise outcome
    return outcome[0]
