"""Prefect tasks: thin wrappers that add names, retries and the Cached state to library calls.

Importing this settles what must hold in a process before it runs any.
"""

import ast
import functools
import sys
import threading
from typing import Any

from feedmill.core.process import environment_default

# Prefect reports its first import, its first flow and its first flow run.
without_telemetry = functools.partial(environment_default, "DO_NOT_TRACK", "1")
with without_telemetry():
    import prefect  # noqa: F401


def _parse_in_one_thread_at_a_time() -> None:
    """Python 3.11 counts the depth of all threads' syntax trees in one variable, until 3.11.8.

    A garbage collection lets another thread in, and the parse ends in a SystemError. pydantic parses our models' source
    while Prefect's threads parse signatures.
    """
    parse, lock = ast.parse, threading.RLock()

    @functools.wraps(parse)
    def alone(*arguments: Any, **keywords: Any) -> Any:
        with lock:
            return parse(*arguments, **keywords)

    ast.parse = alone


if sys.version_info < (3, 11, 8):
    _parse_in_one_thread_at_a_time()
