"""Settings of the whole process, which only a command may choose: a library must leave them to its caller."""

import ctypes
import gc
import logging
import os
import signal
import sys
from typing import NoReturn

M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3


def set_up() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that what we started is stopped too
    logging.raiseExceptions = False  # Prefect would print each batch of log lines that it cannot send
    # We use neither, and both cost start-up time.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
    gc.set_threshold(50_000)  # imports and batches make many small objects, and few cycles
    # glibc would hand each large buffer back to the system, only to fault its pages in again for the next batch.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(M_TRIM_THRESHOLD, 128 * 2**20)
        mallopt(M_TOP_PAD, 64 * 2**20)


def leave(status: int) -> NoReturn:
    if (connection := sys.modules.get("feedmill.flows.connection")) and connection.outage.since:
        gc.collect()  # which frees the workers' semaphores
        os._exit(status)  # Prefect would try for minutes to send its last events
    gc.freeze()  # or the last collection would walk through everything that was imported
    sys.exit(status)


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
