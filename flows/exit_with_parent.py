"""Ending the runs of a `feedmill up` that is killed."""

import fcntl
import functools
import os
import signal
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

VARIABLE = "FEEDMILL_UP_LOCK"
STOP_SECONDS = 10


@contextmanager
def runs_leashed() -> Iterator[None]:
    """The processes that start within this block can see its end, however that comes about."""
    with tempfile.NamedTemporaryFile(prefix="feedmill-up-") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        os.environ[VARIABLE] = file.name
        yield


@functools.cache
def stop_when_up_ends() -> None:
    def watch() -> None:
        with suppress(FileNotFoundError):  # a cleaner of old temporary files has taken it
            with open(os.environ[VARIABLE]) as file:
                fcntl.flock(file, fcntl.LOCK_SH)
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(STOP_SECONDS)  # Prefect would go on calling a server that may have ended too
            os._exit(1)

    if VARIABLE in os.environ:
        threading.Thread(target=watch, daemon=True).start()
