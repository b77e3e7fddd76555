"""Stopping a thread's work once its client has gone. Long loops call `stop_if_cancelled`."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)


class Cancelled(BaseException):
    """Not an `Exception`, so that no handler takes it for a fault of the input."""


@contextmanager
def cancelled_by(event: threading.Event) -> Iterator[None]:
    token = _cancelled.set(event)
    try:
        yield
    finally:
        _cancelled.reset(token)


def stop_if_cancelled() -> None:
    if (event := _cancelled.get()) and event.is_set():
        raise Cancelled
