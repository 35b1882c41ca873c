"""The flows that run unattended: `nightly`, `dump` and `sweep`."""

import datetime
from dataclasses import replace
from typing import Any

from prefect import flow
from prefect.runtime import flow_run

from feedmill import storage
from feedmill.catalog import JOBS
from feedmill.checkpoints.report import CheckpointReport, VerdictError, summarize
from feedmill.errors import ExitStatus, FeedmillError
from feedmill.flows.checkpoints import checkpoint
from feedmill.flows.showing import failure_shown, rename_run, show
from feedmill.outputs import PAGE
from feedmill.plans import dumps
from feedmill.plans.config import Plan
from feedmill.plans.night import NightFailedError, NightReport, run_night
from feedmill.summaries import Summary


@flow(name="nightly", persist_result=False)
def nightly(plan: str, date: datetime.date | None = None, only: list[str] | None = None) -> NightReport:
    """Run a plan's jobs for one night, each into a new folder.

    Args:
        plan: The plan's YAML file.
        date: The night to make, for a backfill. By default the date for which this run was scheduled.
        only: The jobs to run. By default all.
    """
    with failure_shown():
        loaded = Plan.load(plan)
        date = date or loaded.date_at(flow_run.scheduled_start_time)
        rename_run(f"nightly {date}")
        report = run_night(loaded, date, only, lambda job, config: JOBS[job].flow()(config))
    show(report.summarize(), report.warnings)
    if report.status != "ok":
        raise NightFailedError(report)
    return report


@flow(name="dump", persist_result=False)
def dump(
    path: str, step: int | None = None, plan: str | None = None, settings: dict[str, Any] | None = None
) -> CheckpointReport:
    """Wait for a dump that a trainer has announced, and run `checkpoint` on it unless it has a result already.

    Args:
        path: A checkpoint folder, or the folder that holds some.
        step: The step that was saved.
        plan: The plan whose watch gives the golden side, the options and the output.
        settings: Keys of `checkpoint` that win over the watch's.
    """
    with failure_shown():
        config = dumps.config_for(path, step, Plan.load(plan) if plan else None, settings or {})
        rename_run(f"dump {storage.name(config.test)}" + ("" if config.step is None else f" step {config.step}"))
        report, is_earlier = dumps.check_announced(config, checkpoint)
    summary, source = summarize(report), "An earlier run has checked these files" if is_earlier else "Plots"
    show(replace(summary, lines=[*summary.lines, f"{source}: {report.folder}/{PAGE}"]), report.warning_texts())
    if report.status != "ok":
        raise VerdictError(report)
    return report


class BadDumpsError(FeedmillError):
    exit_status = ExitStatus.CHECK_FAILED


@flow(name="sweep", flow_run_name="sweep {watch}", persist_result=False)
def sweep(plan: str, watch: str) -> list[str]:
    """Run `checkpoint` on every finished dump of a watch that has no result yet.

    Args:
        plan: The plan's YAML file.
        watch: The watch's name in it.
    """
    lines, bad = [], []
    with failure_shown():
        for swept in dumps.sweep(Plan.load(plan).watch_config(watch, {}), checkpoint):
            said = f"{swept.report.verdict}, see {swept.report.folder}/{PAGE}" if swept.report else swept.error
            lines.append(f"{swept.name}: {said or f'waiting. {swept.waits_because}'}")
            bad += lines[-1:] if swept.error or (swept.report and swept.report.status != "ok") else []
    show(Summary(lines or ["Every dump has a result."]))
    if bad:
        raise BadDumpsError("\n".join(bad))
    return lines
