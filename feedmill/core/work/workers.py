"""How many workers a run gets, and of which kind."""

import functools
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from contextvars import copy_context
from pathlib import Path
from typing import Literal, TypeVar

from feedmill.core import progress, storage
from feedmill.core.settings import Model, RunSettings

Item = TypeVar("Item")
Result = TypeVar("Result")

POOL_START_SECONDS = 5.0
# One thread that reads and parses keeps about this many busy.
MOST_ITEMS_AHEAD = 6
REQUESTS_AT_ONCE, SMALL_BYTES = 16, 4 * 2**20


class Workload(Model):
    """A rough estimate of the work that no receipt covers."""

    subsets: int
    python_seconds: float
    """The part that holds the GIL."""
    native_seconds: float

    @classmethod
    def of(cls, subsets: int, amount: float, python: float, native: float) -> "Workload":
        """From the seconds that each unit of `amount` takes."""
        return cls(subsets=subsets, python_seconds=amount * python, native_seconds=amount * native)


class Execution(Model):
    runner: Literal["threads", "processes", "dask"]
    workers: int

    @property
    def threads(self) -> int:
        """How many threads one process may keep busy."""
        return self.workers if self.runner == "threads" else 1

    @property
    def processes(self) -> int:
        return self.workers // self.threads


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # no container, or one whose quota is "max"
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def threads_for(config: RunSettings) -> int:
    return config.workers or usable_cores()


def choose_execution(config: RunSettings, work: Workload) -> Execution:
    workers = threads_for(config)
    threads = Execution(runner="threads", workers=workers)
    if config.uses_dask:
        return Execution(runner="dask", workers=workers)
    if config.runner == "threads" or not work.subsets:
        return threads
    processes = Execution(runner="processes", workers=min(workers, work.subsets))
    total_seconds = work.python_seconds + work.native_seconds
    cores = min(workers, usable_cores())
    with_threads = max(work.python_seconds, total_seconds / cores)
    with_processes = POOL_START_SECONDS + total_seconds / min(cores, processes.workers)
    return processes if config.runner == "processes" or with_processes < with_threads else threads


@functools.cache
def _shared_pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, "feedmill")


def map_in_order(function: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Iterator[Result]:
    """Map over threads that all subsets of a process share, so that a lone subset still uses every core."""
    if threads == 1:
        yield from map(function, items)
        return
    ahead: deque[Future[Result]] = deque()
    stop = threading.Event()

    def first_result() -> Result:
        result = ahead[0].result()  # if Ctrl-C comes now, this one must be waited for too
        ahead.popleft()
        return result

    try:
        for item in items:
            with progress.stopped_by(stop):
                ahead.append(_shared_pool(threads).submit(copy_context().run, function, item))
            if len(ahead) > min(threads, MOST_ITEMS_AHEAD):
                yield first_result()
        while ahead:
            yield first_result()
    finally:
        stop.set()
        # The caller is about to clean up what these would still be writing.
        wait([future for future in ahead if not future.cancel()])


def overlapping(function: Callable[[Item], Result], items: Iterable[Item], folder: str) -> Iterator[Result]:
    """Map in order over small files in `folder`. Where that is remote, many requests wait at once."""
    if storage.is_local(folder):
        yield from map(function, items)
        return
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        ahead: deque[Future[Result]] = deque()
        for item in items:
            ahead.append(pool.submit(copy_context().run, function, item))
            if len(ahead) == REQUESTS_AT_ONCE:
                yield ahead.popleft().result()
        yield from (future.result() for future in ahead)


def mostly_waits(folder: str, sizes_bytes: Iterable[int]) -> bool:
    """Whether work on files of these sizes spends its time on requests, and needs no core for that."""
    return not storage.is_local(folder) and all(size < SMALL_BYTES for size in sizes_bytes)
