"""How far a run is, and whether it should stop. Both travel in the context, which task threads inherit."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from feedmill.errors import NotReadyError


class Display:
    """Shows progress. This one shows nothing; the command line has one with a bar."""

    def begin(self, step: str, total_bytes: int) -> None: ...

    def advance(self, size_bytes: int) -> None: ...


_displays: ContextVar[tuple[Display, ...]] = ContextVar("displays", default=())
_stop: ContextVar[threading.Event | None] = ContextVar("stop", default=None)


@contextmanager
def shown_on(display: Display) -> Iterator[None]:
    """Beside those that show it already."""
    token = _displays.set((*_displays.get(), display))
    try:
        yield
    finally:
        _displays.reset(token)


@contextmanager
def stopped_by(stop: threading.Event) -> Iterator[None]:
    """Work that is started in this block fails at its first `advance` after `stop` is set."""
    token = _stop.set(stop)
    try:
        yield
    finally:
        _stop.reset(token)


def begin(step: str, total_bytes: int) -> None:
    for display in _displays.get():
        display.begin(step, total_bytes)


def advance(size_bytes: int) -> None:
    if (stop := _stop.get()) and stop.is_set():
        raise NotReadyError("Stopped, because the run has ended.")
    for display in _displays.get():
        display.advance(size_bytes)
