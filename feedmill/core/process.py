"""Settings of the whole process. Only a command may choose them for good: a library leaves them to its caller."""

import ctypes
import gc
import logging
import os
import signal
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3


NO_TELEMETRY = {"DO_NOT_TRACK": "1", "PREFECT_SERVER_ANALYTICS_ENABLED": "false"}


def prepare_for_prefect() -> None:
    """Call this before Prefect is imported. Workers and the temporary server inherit it."""
    os.environ.update(NO_TELEMETRY)
    # The command prints its own messages; Prefect's log still goes to the server.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    os.environ.setdefault("PREFECT_LOGGING_INTERNAL_LEVEL", "CRITICAL")


def set_up() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that what we started is stopped too
    logging.raiseExceptions = False  # Prefect would print each batch of log lines that it cannot send
    # We use neither, and both cost start-up time.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
    gc.set_threshold(200_000)  # imports and batches make many small objects, and few cycles
    # glibc would hand each large buffer back to the system, only to fault its pages in again for the next batch.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(M_TRIM_THRESHOLD, 128 * 2**20)
        mallopt(M_TOP_PAD, 64 * 2**20)


def release_memory() -> None:
    """glibc keeps what was freed, so one step's peak would add to the next one's."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


class _NoPandas:
    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def keep_arrow_from_pandas() -> None:
    """Arrow imports pandas, a third of a second, to see whether a value is one of its. Told no, it asks no more."""
    import pyarrow

    sys.meta_path.insert(0, finder := _NoPandas())
    try:
        pyarrow.array([])
    finally:
        sys.meta_path.remove(finder)


_borrowing = threading.Lock()
_borrowers = Counter[str]()


@contextmanager
def environment_default(name: str, value: str) -> Iterator[None]:
    """For a library that has no other switch. The variable is gone again once the last such block has ended."""
    with _borrowing:
        if is_ours := name not in os.environ or _borrowers[name] > 0:
            _borrowers[name] += 1
            os.environ.setdefault(name, value)
    try:
        yield
    finally:
        with _borrowing:
            _borrowers[name] -= is_ours
            if is_ours and not _borrowers[name]:
                os.environ.pop(name, None)
