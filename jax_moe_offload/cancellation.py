"""Lets a server stop or pause the slow preparation of a request, such as its tokenizing, between its steps."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

_supervisor: contextvars.ContextVar[Callable[[], None]] = contextvars.ContextVar("supervisor", default=lambda: None)


class Cancelled(BaseException):
    """Nobody waits for this work any more. It is no `Exception`, so that no handler of bad input takes it."""


def cancellation_point() -> None:
    """Call it in each round of a loop whose length a request decides. It does nothing outside `supervised`."""
    _supervisor.get()()


@contextlib.contextmanager
def supervised(supervisor: Callable[[], None]) -> Iterator[None]:
    """This thread calls `supervisor` at each cancellation point. It may block, or raise `Cancelled`."""
    token = _supervisor.set(supervisor)
    try:
        yield
    finally:
        _supervisor.reset(token)
