"""How far a run is, and whether it should stop. Both travel in the context, which task threads inherit."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from feedmill.core.errors import NotReadyError


class Display:
    """Shows progress. This one shows nothing; the command line has one with a bar."""

    def begin(self, step: str, total_bytes: int) -> None: ...

    def advance(self, size_bytes: int) -> None: ...


_displays: ContextVar[tuple[Display, ...]] = ContextVar("displays", default=())
_stops: ContextVar[tuple[threading.Event, ...]] = ContextVar("stops", default=())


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
    """Work that is started in this block fails at its first `check` after `stop` is set."""
    token = _stops.set((*_stops.get(), stop))
    try:
        yield
    finally:
        _stops.reset(token)


def begin(step: str, total_bytes: int) -> None:
    for display in _displays.get():
        display.begin(step, total_bytes)


def check() -> None:
    """Every write and every `advance` calls this. Long work that does neither must call it itself."""
    if any(stop.is_set() for stop in _stops.get()):
        raise NotReadyError("Stopped, because the run has ended.")


def advance(size_bytes: int) -> None:
    check()
    for display in _displays.get():
        display.advance(size_bytes)


def counted(blocks: Iterable[bytes]) -> Iterator[bytes]:
    for block in blocks:
        advance(len(block))
        yield block
