"""What the tasks of all jobs share: retries, the Cached state, and logs without needless tracebacks."""

import functools
import logging
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

from prefect import Task, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State, TaskRun
from prefect.context import FlowRunContext, TaskRunContext
from prefect.logging.handlers import APILogHandler
from prefect.states import Completed

from feedmill.core import storage
from feedmill.core.errors import FeedmillError, TransientStorageError
from feedmill.core.publish.outputs import Output
from feedmill.core.publish.publisher import Publisher
from feedmill.core.reading.cutting import Subset
from feedmill.core.report.manifest import Report
from feedmill.core.report.pages import render_page
from feedmill.core.report.summaries import Summary
from feedmill.core.work.bundles import BuildBundle, BundleWork, DoneBundle
from feedmill.core.work.receipts import Stage
from feedmill.core.work.subsets import Build, Done, complete_subset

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


def job_task(
    name: str | None = None, run_name: str | None = None
) -> Callable[[Callable[Parameters, Result]], Task[Parameters, Result]]:
    """A task that is retried after transient storage errors only. Receipts are its only cache."""

    def decorate(function: Callable[Parameters, Result]) -> Task[Parameters, Result]:
        @functools.wraps(function)
        def unsealing(*arguments: Any, **keywords: Any) -> Result:
            return function(*(each.value if isinstance(each, Sealed) else each for each in arguments), **keywords)

        return task(
            name=name,
            task_run_name=run_name or name or function.__name__,
            cache_policy=NO_CACHE,
            persist_result=False,
            retries=len(RETRY_DELAYS_SECONDS),
            retry_delay_seconds=RETRY_DELAYS_SECONDS,
            retry_condition_fn=_is_transient,
        )(unsealing)

    return decorate


def cached_if(is_reused: bool, result: Result) -> Result:
    """A task's return value, in the state Cached if nothing had to be done. Its caller gets `result` either way."""
    return cast(Result, Completed(name="Cached", data=result)) if is_reused else result


def _group_name(first: str, size: int) -> str:
    return first + (f" and {size - 1} more" if size > 1 else "")


class SubsetGroup:
    """The subsets of one mapped task. It is no dataclass, or Prefect and Dask would search all of it for futures."""

    def __init__(self, stage: Stage, subsets: list[Subset], build: Build, may_reuse: bool) -> None:
        self.stage, self.subsets, self.build, self.may_reuse = stage, subsets, build, may_reuse
        self.name = _group_name(subsets[0].name, len(subsets))

    def complete(self) -> list[Done]:
        done = [complete_subset(self.stage, subset, self.build, self.may_reuse) for subset in self.subsets]
        return cached_if(all(item.reused for item in done), done)


class BundleGroup:
    """Like `SubsetGroup`, for subsets of whole files."""

    def __init__(self, work: list[BundleWork], build: BuildBundle) -> None:
        self.work, self.build, self.name = work, build, _group_name(work[0].bundle.name, len(work))

    def complete(self) -> list[DoneBundle]:
        done = [each.complete(self.build) for each in self.work]
        return cached_if(all(item.reused for item in done), done)


@job_task()
def write_page(report: Report, summary: Summary, publisher: Publisher) -> str | None:
    """Store the report as a page beside the output, and say where."""
    publisher.check_locks()
    if uri := next(publisher.output.page_places(), None):
        storage.write_bytes(uri, render_page(report, summary).encode(errors="replace"), publisher.output.control_folder)
    return uri


@job_task()
def claim_output(output: Output, job: str) -> Publisher:
    """Take the output's lock, and finish what a killed run left half published."""
    return Publisher(output, job)
