"""What a run shows in Prefect's UI: its name, its progress and its summary."""

import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from dataclasses import replace
from typing import Any, TypeVar, cast
from uuid import UUID

import httpx
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.client.schemas.filters import ArtifactFilter, ArtifactFilterFlowRunId
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings

from feedmill.core import progress
from feedmill.core.publish.publisher import Publisher
from feedmill.core.report.manifest import Report
from feedmill.core.report.pages import render_markdown, storable
from feedmill.core.report.summaries import Summary
from feedmill.tasks.announcing import announce_output
from feedmill.tasks.common import log, write_page

JobReport = TypeVar("JobReport", bound=Report)

PROGRESS_EVERY_SECONDS = 3.0
MOST_REMOVAL_TRIES, REMOVAL_PAUSE_SECONDS = 60, 0.02


def _current() -> tuple[SyncPrefectClient, FlowRun]:
    context = FlowRunContext.get()
    assert context
    assert context.flow_run
    return cast(SyncPrefectClient, context.client), context.flow_run


def show(summary: Summary, warnings: list[str] | None = None) -> None:
    """As the running flow's artifact. The output is right all the same if that fails."""
    (client, run), markdown = _current(), render_markdown(summary, warnings or [])
    try:
        artifact = ArtifactCreate(type="markdown", data=markdown, description="Summary", flow_run_id=run.id)
        client.create_artifact(artifact)
    except httpx.HTTPError as error:
        if isinstance(error, httpx.HTTPStatusError) and error.response.is_client_error:  # an outage is told at the end
            log.warning("The Prefect server refused the summary: %s", error)


def clear_earlier_try() -> None:
    """The UI's Retry runs the same run again."""
    client, run = _current()
    if run.run_count > 1:
        own = ArtifactFilter(flow_run_id=ArtifactFilterFlowRunId(any_=[run.id]))
        for artifact in client.read_artifacts(artifact_filter=own):
            client.delete_artifact(artifact.id)


class _ProgressArtifact(progress.Display):
    def __init__(self) -> None:
        self._step, self._done_bytes, self._total_bytes = "Starting", 0, 0

    def begin(self, step: str, total_bytes: int) -> None:
        self._step, self._done_bytes, self._total_bytes = step, 0, total_bytes

    def advance(self, size_bytes: int) -> None:
        self._done_bytes += size_bytes

    def send_until(self, end: threading.Event) -> None:
        if not end.wait(PROGRESS_EVERY_SECONDS):
            # A busy SQLite often refuses the removal, and Prefect would hold up the run for two seconds.
            with temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0}):
                self._send(end)

    def _send(self, end: threading.Event) -> None:
        client, run = _current()
        artifact_id: UUID | None = None
        sent, has_ended = None, False
        while not has_ended:
            step, percent = self._step, round(100.0 * min(self._done_bytes / (self._total_bytes or float("inf")), 1), 1)
            with suppress(httpx.HTTPError, RuntimeError):  # the run may have ended and closed its client
                if not artifact_id:
                    new = ArtifactCreate(type="progress", data=percent, description=step, flow_run_id=run.id)
                    artifact_id = client.create_artifact(new).id
                elif sent != (step, percent):
                    client.update_artifact(artifact_id, ArtifactUpdate(data=percent, description=step))
                sent = step, percent
            has_ended = end.wait(PROGRESS_EVERY_SECONDS)
        for _ in range(MOST_REMOVAL_TRIES) if artifact_id else ():
            with suppress(httpx.HTTPError, RuntimeError):
                client.delete_artifact(cast(UUID, artifact_id))
                break
            time.sleep(REMOVAL_PAUSE_SECONDS)


@contextmanager
def progress_shown() -> Iterator[None]:
    """While the block lasts, from a few seconds on. A thread sends it, so that no worker waits for the server."""
    display, end = _ProgressArtifact(), threading.Event()
    sender = threading.Thread(target=copy_context().run, args=(display.send_until, end), daemon=True)
    sender.start()
    try:
        with progress.shown_on(display):
            yield
    finally:
        end.set()
        sender.join(5)


def _is_made_up(name: str) -> bool:
    """Whether it is one of the server's random names, which end in an animal."""
    from coolname.data import config

    lists: Any = config
    entries = [lists[kind].get("words") or lists[kind]["phrases"] for kind in lists["subj"]["lists"]]
    animals = {each if isinstance(each, str) else each[-1] for some in entries for each in some}
    return bool(re.fullmatch("[a-z]+(-[a-z]+)+", name)) and name.rpartition("-")[2] in animals


def name_run(name: str) -> None:
    """Unless it was given one, as in the UI's form."""
    client, run = _current()
    if not run.deployment_id or _is_made_up(run.name):
        client.set_flow_run_name(run.id, storable(name))


def present(report: JobReport, publisher: Publisher) -> JobReport:
    """Write the output's page, show the summary, and tell automations of an output that is new."""
    summary = report.summarize()
    summary = replace(summary, lines=[*summary.lines, report.describe_counts()])
    page = write_page(report, summary, publisher)
    if report.status == "ok":
        announce_output(report, publisher.output)
    show(replace(summary, lines=[*summary.lines, *[f"Plots: {page}"] * bool(page)]), report.warning_texts())
    return report
