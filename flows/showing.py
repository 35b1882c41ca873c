"""What a run shows in Prefect's UI: its name, its progress and its summary."""

import functools
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import ParamSpec, TypeVar, cast
from uuid import UUID

import httpx
from prefect import Flow, flow
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.context import FlowRunContext
from prefect.runtime import flow_run

from feedmill import progress, storage
from feedmill.catalog import JOBS
from feedmill.config import JobConfig
from feedmill.errors import FeedmillError
from feedmill.flows.running import cluster_for, run_here
from feedmill.manifest import Report
from feedmill.pages import render_markdown
from feedmill.publishing import Publisher
from feedmill.summaries import Summary
from feedmill.tasks.common import log, write_page

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
JobReport = TypeVar("JobReport", bound=Report)

PROGRESS_EVERY_SECONDS = 3


def _context() -> FlowRunContext:
    context = FlowRunContext.get()
    assert context
    return context


def _run_id(context: FlowRunContext) -> UUID:
    assert context.flow_run
    return context.flow_run.id


def show(summary: Summary, warnings: list[str] | None = None) -> None:
    """As the running flow's artifact."""
    context, markdown = _context(), render_markdown(summary, warnings or [])
    artifact = ArtifactCreate(type="markdown", data=markdown, description="Summary", flow_run_id=_run_id(context))
    try:
        context.client.create_artifact(artifact)
    except httpx.HTTPError as error:  # the output is right all the same
        log.warning("The summary did not reach the Prefect server: %s", error)


class _ProgressArtifact(progress.Display):
    """A run that ends within a few seconds gets none."""

    def __init__(self) -> None:
        self._context, self._sending = _context(), threading.Lock()
        self._due = time.monotonic() + PROGRESS_EVERY_SECONDS
        self._step, self._done_bytes, self._total_bytes = "Starting", 0, 0
        self.artifact_id: UUID | None = None

    def begin(self, step: str, total_bytes: int) -> None:
        self._step, self._done_bytes, self._total_bytes = step, 0, total_bytes
        self.advance(0)

    def advance(self, size_bytes: int) -> None:
        self._done_bytes += size_bytes
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + PROGRESS_EVERY_SECONDS
            self.send(self._step, min(self._done_bytes / self._total_bytes, 1) if self._total_bytes else 0)

    def send(self, step: str, share: float) -> None:
        client, percent = cast(SyncPrefectClient, self._context.client), round(100.0 * share, 1)
        with self._sending, suppress(httpx.HTTPError):
            if self.artifact_id:
                client.update_artifact(self.artifact_id, ArtifactUpdate(data=percent, description=step))
            else:
                new = ArtifactCreate(
                    type="progress", data=percent, description=step, flow_run_id=_run_id(self._context)
                )
                self.artifact_id = client.create_artifact(new).id


def rename_run(name: str) -> None:
    context = _context()
    context.client.set_flow_run_name(_run_id(context), name)


@contextmanager
def failure_shown() -> Iterator[None]:
    try:
        yield
    except FeedmillError as error:
        if not error.has_report:
            show(Summary([f"Failed: {error}"]))
        raise


def _run_name(job: str) -> str:
    with suppress(FeedmillError):  # the flow will refuse it, in its own words
        target = flow_run.parameters["config"].resolved().target
        place = target.folder if target.name == job else target.prefix
        return f"{job} {storage.name(storage.parent(place))}/{storage.name(place)}"
    return job


def job_flow(function: Callable[Parameters, Result]) -> Flow[Parameters, Result]:
    """A flow with one parameter, `config`. Its runs are named after their output."""

    @functools.wraps(function)
    def shown(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        (config,) = cast(tuple[JobConfig], (*arguments, *keywords.values()))
        with failure_shown(), cluster_for(config), progress.shown_on(display := _ProgressArtifact()):
            result = function(*arguments, **keywords)
        if display.artifact_id:
            display.send("Done", 1)
        return result

    job = function.__name__
    return flow(name=job, flow_run_name=lambda: _run_name(job), persist_result=False)(shown)


def present(report: JobReport, publisher: Publisher) -> JobReport:
    """Write the output's page, and show the summary."""
    summary = JOBS[report.job].summarize(report)
    summary = replace(summary, lines=[*summary.lines, report.describe_counts()])
    page = run_here(write_page, report, summary, publisher)
    show(replace(summary, lines=[*summary.lines, *[f"Plots: {page}"] * bool(page)]), report.warning_texts())
    return report
