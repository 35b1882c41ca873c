"""What the tasks of all jobs share: retries, the Cached state, and logs without needless tracebacks."""

import functools
import logging
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar, cast

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State, TaskRun
from prefect.context import FlowRunContext, TaskRunContext
from prefect.futures import PrefectFuture
from prefect.logging.handlers import APILogHandler
from prefect.states import Completed

from feedmill.core import storage
from feedmill.core.errors import FeedmillError, TransientStorageError
from feedmill.core.publish.outputs import Output
from feedmill.core.publish.publisher import Publisher
from feedmill.core.report.manifest import Report
from feedmill.core.report.pages import render_page
from feedmill.core.report.summaries import Summary
from feedmill.core.work.units import AnyUnit, Done, complete

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

RETRY_DELAYS_SECONDS: list[float] = [1, 5, 20]

log = logging.getLogger("feedmill")


class _RunLog(APILogHandler):
    """What we say within a run, such as why it waits, goes into that run's log."""

    def emit(self, record: logging.LogRecord) -> None:
        if FlowRunContext.get() or TaskRunContext.get():
            super().emit(record)


def _is_no_refusal(record: logging.LogRecord) -> bool:
    """Prefect logs our errors as it does crashes. The state in which the run ends says all that there is to say."""
    return not (record.exc_info and isinstance(record.exc_info[1], FeedmillError))


log.addHandler(_RunLog())
log.setLevel(logging.INFO)
for _logger in ("prefect.task_runs", "prefect.flow_runs", "prefect.engine"):
    logging.getLogger(_logger).addFilter(_is_no_refusal)


def _is_transient(task: Task[..., Any], task_run: TaskRun, state: State[Any]) -> bool:
    if is_transient := isinstance(state.data, TransientStorageError):
        log.info("Retrying %s after: %s", task_run.name, state.data)
    return is_transient


class Sealed:
    """A task's argument. Prefect and Dask would search every element of a bare one for futures."""

    def __init__(self, value: Any) -> None:
        self.value = value


class _Task(Task[Parameters, Result]):
    def __call__(self, *arguments: Any, return_state: bool = False, **keywords: Any) -> Any:  # type: ignore[override]
        """Prefect would give the caller of a Cached task its state in place of its result."""
        sealed = (each if isinstance(each, PrefectFuture | Group) else Sealed(each) for each in arguments)
        state = cast(Any, super()).__call__(*sealed, return_state=True, **keywords)
        return state if return_state else state.result()

    def with_options(self, **options: Any) -> Any:
        copy = super().with_options(**options)
        copy.__class__ = type(self)
        return copy


def job_task(
    function: Callable[Parameters, Result], name: str | None = None, about: str | None = None, run_name: str = ""
) -> Task[Parameters, Result]:
    """A task that is retried after transient storage errors only. Receipts are its only cache."""

    @functools.wraps(function)
    def unsealing(*arguments: Any, **keywords: Any) -> Result:
        return function(*(each.value if isinstance(each, Sealed) else each for each in arguments), **keywords)

    unsealing.__name__ = unsealing.__qualname__ = name = name or function.__name__  # Prefect's task key starts with it
    return _Task(
        unsealing,
        description=about,
        task_run_name=run_name or name,
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=len(RETRY_DELAYS_SECONDS),
        retry_delay_seconds=RETRY_DELAYS_SECONDS,
        retry_condition_fn=_is_transient,
    )


def cached_if(is_reused: bool, result: Result) -> Result:
    """A task's return value, in the state Cached if nothing had to be done. Its caller gets `result` either way."""
    return cast(Result, Completed(name="Cached", data=result)) if is_reused else result


class Group(Generic[AnyUnit]):
    """The units of one mapped task. It is no dataclass, or Prefect and Dask would search all of it for futures."""

    def __init__(self, units: list[AnyUnit]) -> None:
        self.units, self.name = units, units[0].name + (f" and {len(units) - 1} more" if len(units) > 1 else "")


def _complete_group(group: Group[Any]) -> list[Done[Any]]:
    done = list(map(complete, group.units))
    return cached_if(all(item.reused for item in done), done)


def unit_task(name: str, verb: str, about: str) -> Task[[Group[Any]], list[Done[Any]]]:
    """A task that builds those of a group's units that have no receipt yet. Its runs' names start with `verb`."""
    return job_task(_complete_group, name, about, f"{verb} {{group.name}}".strip())


def publishing_task(function: Callable[Parameters, Result], name: str, about: str) -> Task[Parameters, Result]:
    """For a function whose last argument is the publisher. It is Cached if the right files were in place."""

    @functools.wraps(function)
    def publishing(*arguments: Any, **keywords: Any) -> Result:
        report, publisher = function(*arguments, **keywords), keywords.get("publisher") or arguments[-1]
        return cached_if(publisher.was_unchanged, report)

    return job_task(publishing, name, about)


@job_task
def write_page(report: Report, summary: Summary, publisher: Publisher) -> str | None:
    """Store the report as a page beside the output, and say where."""
    publisher.check_locks()
    if uri := next(publisher.output.page_places(), None):
        storage.write_bytes(uri, render_page(report, summary).encode(errors="replace"), publisher.output.control_folder)
    return uri


@job_task
def claim_output(output: Output, job: str) -> Publisher:
    """Take the output's lock, and finish what a killed run left half published."""
    return Publisher(output, job)
