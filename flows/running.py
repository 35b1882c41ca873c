"""Running tasks: one in the flow's own thread, or many on a runner that is chosen at run time."""

import inspect
import math
import multiprocessing
import os
import signal
import threading
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from multiprocessing.connection import Connection
from typing import Any, ParamSpec, TypeVar, cast

import httpx
from prefect import Task, context
from prefect.client.orchestration import get_client
from prefect.exceptions import ObjectNotFound
from prefect.futures import PrefectFuture
from prefect.settings import (
    PREFECT_API_URL,
    PREFECT_CLIENT_MAX_RETRIES,
    PREFECT_CLIENT_SERVER_VERSION_CHECK_ENABLED,
    get_current_settings,
    temporary_settings,
)
from prefect.states import Crashed
from prefect.task_runners import ProcessPoolTaskRunner, TaskRunner, ThreadPoolTaskRunner

from feedmill.core import progress
from feedmill.core.errors import NotReadyError, first_line, import_extra
from feedmill.core.job import JobConfig
from feedmill.core.work.units import AnyUnit, Done
from feedmill.core.work.workers import REQUESTS_AT_ONCE, SMALL_BYTES, Execution, mostly_waits, threads_for
from feedmill.tasks.common import Group, Sealed, log

Parameters = ParamSpec("Parameters")
Item = TypeVar("Item")
Result = TypeVar("Result")
MappedTask = Task[[Group[AnyUnit]], list[Done[AnyUnit]]]

# Each task costs the Prefect server work, so many subsets share one.
FEW_TASKS, MOST_TASKS = 32, 256
MOST_POOLS_WITHOUT_PROGRESS = 3
FIRST_WORKER_SECONDS = 120
KILLED_WORKERS = "Workers keep being killed, probably for lack of memory. Lower workers."
IMPATIENT: dict[Any, object] = {PREFECT_CLIENT_MAX_RETRIES: 0, PREFECT_CLIENT_SERVER_VERSION_CHECK_ENABLED: False}

_cluster: ContextVar[TaskRunner[Any] | None] = ContextVar("cluster", default=None)


def run(task: Task[Parameters, Result], *arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
    """On a Dask worker if the job uses Dask, so that no data passes through the flow's process."""
    if not (cluster := _cluster.get()):
        return task(*arguments, **keywords)
    parameters = inspect.signature(task.fn).bind(*map(Sealed, arguments), **keywords).arguments
    with _worker_losses_explained(), _settings_for(cluster):
        return cast(Result, cluster.submit(task, dict(parameters)).result())


def _live_only_while(leash: Connection) -> None:
    """In a worker process: exit as soon as the flow lets go of the leash, or dies."""

    def watch() -> None:
        leash.poll(None)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _prepare_worker(leash: Connection) -> None:
    _live_only_while(leash)
    # After each task, a worker waits for its thread of events, which goes by the process's own settings.
    with temporary_settings(IMPATIENT):
        context.GLOBAL_SETTINGS_CONTEXT = context.get_settings_context()


@contextmanager
def _process_runner(workers: int) -> Iterator[TaskRunner[Any]]:
    theirs, ours = multiprocessing.Pipe(duplex=False)
    with theirs, ours, ProcessPoolTaskRunner(workers, initializer=_prepare_worker, initargs=(theirs,)) as runner:
        try:
            yield runner
        except BaseException:
            ours.close()
            raise


@contextmanager
def cluster_for(config: JobConfig) -> Iterator[None]:
    """One connection to Dask for a whole job, if it asks for Dask."""
    if not config.uses_dask or _cluster.get():
        yield
        return
    address, dask = config.dask_address, import_extra("prefect_dask", "dask", "runner=dask")
    workers = threads_for(config)
    cluster = {"n_workers": workers, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with ExitStack() as stack:
        try:
            runner = dask.DaskTaskRunner(address=address, cluster_kwargs=None if address else cluster)
            runner = stack.enter_context(runner)
            client = runner.client  # this connects
        except (OSError, ValueError) as error:
            raise NotReadyError(f"Dask is unreachable ({first_line(error)}). Check dask_address.") from error
        if not client.nthreads():
            log.info("Waiting for a Dask worker at %s.", address)
        try:
            client.wait_for_workers(1, FIRST_WORKER_SECONDS)
        except TimeoutError:
            raise NotReadyError(f"Dask at {address} has no worker. Start some, and run again.") from None
        stack.callback(_cluster.reset, _cluster.set(runner))
        yield


@contextmanager
def _worker_losses_explained() -> Iterator[None]:
    """Dask moves a dead worker's task to another, and gives up after a few deaths."""
    from distributed import KilledWorker

    try:
        yield
    except KilledWorker as error:
        raise NotReadyError(KILLED_WORKERS) from error


@contextmanager
def _shared(cluster: TaskRunner[Any] | None) -> Iterator[TaskRunner[Any]]:
    assert cluster
    with _worker_losses_explained():
        yield cluster


def _make_runner(execution: Execution) -> AbstractContextManager[TaskRunner[Any]]:
    if execution.runner == "threads":
        return ThreadPoolTaskRunner(max_workers=execution.workers)
    return _process_runner(execution.workers) if execution.runner == "processes" else _shared(_cluster.get())


def _mark_crashed(futures: list[PrefectFuture[Any]]) -> None:
    """A dead worker's tasks would stay Running for ever."""
    for future in futures:
        with suppress(ObjectNotFound, httpx.HTTPError):  # it may never have started
            crashed: Any = Crashed(message="Its worker was killed.")
            get_client(sync_client=True).set_task_run_state(future.task_run_id, crashed, force=True)


def _settings_for(runner: TaskRunner[Any]) -> AbstractContextManager[object]:
    """Workers that were not told our server would each start a temporary one. None may wait for it to answer."""
    if isinstance(runner, ThreadPoolTaskRunner):
        return nullcontext()  # new settings take Prefect a twentieth of a second
    url = get_current_settings().api.url or str(get_client(sync_client=True).api_url)
    return temporary_settings({PREFECT_API_URL: url, **IMPATIENT})


def _submit_all(runner: TaskRunner[Any], task: Task[[Item], Result], items: dict[int, Item]) -> dict[int, Any]:
    (parameter,) = inspect.signature(task.fn).parameters
    # Workers inherit the mask, so that Ctrl-C reaches the flow alone, which then stops them in good order.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        with _settings_for(runner):
            return {number: runner.submit(task, {parameter: item}) for number, item in items.items()}
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def map_task(task: Task[[Item], Result], items: Sequence[Item], execution: Execution) -> Generator[Result, None, None]:
    """Results in order. When a worker process is killed, a new pool takes over what is unfinished."""
    futures: dict[int, Any] = {}
    lost: list[PrefectFuture[Any]] = []
    position = failed_pools = 0
    stop = threading.Event()
    try:
        while position < len(items):
            with _make_runner(execution) as runner:
                unfinished = {n: items[n] for n in range(position, len(items)) if n not in futures}
                try:
                    with progress.stopped_by(stop):
                        futures |= _submit_all(runner, task, unfinished)
                    while position < len(items):
                        yield futures[position].result()
                        position, failed_pools = position + 1, 0
                except BrokenProcessPool:
                    failed_pools += 1
                    lost += [futures.pop(number) for number in list(futures) if _was_lost(futures[number])]
                except BaseException:
                    stop.set()
                    raise
            if failed_pools == MOST_POOLS_WITHOUT_PROGRESS:
                raise NotReadyError(KILLED_WORKERS)
            if failed_pools:
                log.info("A worker was killed, probably for lack of memory. Starting new ones.")
    finally:
        # Only now, because the server learns that a task has started some seconds after the fact.
        _mark_crashed(lost)


def _was_lost(future: PrefectFuture[Any]) -> bool:
    try:
        future.result(raise_on_failure=False)
    except BrokenProcessPool:
        return True
    return False


def in_groups(units: list[AnyUnit]) -> list[list[AnyUnit]]:
    """Prefect takes longer over a task than feedmill does over a small file."""
    tasks = min(MOST_TASKS, max(FEW_TASKS, sum(unit.size_bytes for unit in units) // SMALL_BYTES))
    size = max(1, math.ceil(len(units) / tasks))
    return [units[start : start + size] for start in range(0, len(units), size)]


@contextmanager
def mapped(
    task: MappedTask[AnyUnit], step: str, units: list[AnyUnit], execution: Execution
) -> Iterator[Iterator[Done[AnyUnit]]]:
    """The finished units, one by one and in order. Leaving the block stops the rest."""

    def one_by_one(results: Iterator[list[Done[AnyUnit]]]) -> Iterator[Done[AnyUnit]]:
        for item in (item for done in results for item in done):
            if execution.runner != "threads":  # threads report their own progress
                progress.advance(item.unit.size_bytes)
            yield item

    progress.begin(step, sum(unit.size_bytes for unit in units))
    places = [units[0].stage.folder, units[0].source] if units else []
    is_waiting = any(mostly_waits(place, (unit.size_bytes for unit in units)) for place in places)
    if is_waiting and execution.runner == "threads" and 1 < execution.workers < REQUESTS_AT_ONCE:
        execution = execution.model_copy(update={"workers": REQUESTS_AT_ONCE})
    with closing(map_task(task, list(map(Group, in_groups(units))), execution)) as results:
        yield one_by_one(results)


def map_units(task: MappedTask[AnyUnit], step: str, units: list[AnyUnit], execution: Execution) -> list[Done[AnyUnit]]:
    with mapped(task, step, units, execution) as results:
        return list(results)
