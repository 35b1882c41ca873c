"""The flows that run unattended: `nightly`, `dump` and `sweep`."""

import asyncio
import datetime
from dataclasses import replace
from zoneinfo import ZoneInfo

from prefect.runtime import flow_run

from feedmill.checkpoints import watching
from feedmill.checkpoints.report import CheckpointReport, VerdictError
from feedmill.core import storage
from feedmill.core.errors import ExitStatus, FeedmillError
from feedmill.core.publish.outputs import PAGE
from feedmill.core.report.manifest import FailedRunError
from feedmill.core.report.summaries import Summary
from feedmill.core.settings import JsonObject, Text
from feedmill.flows.checkpoints import checkpoint
from feedmill.flows.defining import shown_flow
from feedmill.flows.showing import name_run, show
from feedmill.jobs import JOBS
from feedmill.plans.config import Plan
from feedmill.plans.run_night import NightReport, run_night


def _is_due(cron: str, clock: datetime.datetime) -> bool:
    from prefect.server.schemas.schedules import CronSchedule

    start = clock.replace(tzinfo=datetime.UTC)
    return bool(asyncio.run(CronSchedule(cron=cron, timezone="UTC").get_dates(1, start, start)))


def scheduled_date(plan: Plan, time: datetime.datetime) -> datetime.date:
    """A time that the clocks skip is scheduled an hour later, which may be on the next day."""
    zone, seconds = ZoneInfo(plan.timezone), time.timestamp()
    clock = datetime.datetime.fromtimestamp(seconds, zone)
    unshifted = datetime.datetime.fromtimestamp(seconds - 3600, zone).replace(tzinfo=None) + datetime.timedelta(hours=1)
    cron = plan.cron if unshifted.date() < clock.date() else None
    is_shifted = cron and _is_due(cron, unshifted) and not _is_due(cron, clock)
    return (unshifted if is_shifted else clock).date()


@shown_flow
def nightly(plan: Text, date: datetime.date | None = None, only: list[Text] | None = None) -> NightReport:
    """Run a plan's jobs for one night, each into a new folder.

    Args:
        plan: The plan's YAML file.
        date: The night to make, for a backfill. By default the date for which this run was scheduled.
        only: The jobs to run. By default all.
    """
    loaded = Plan.load(plan)
    date = date or scheduled_date(loaded, flow_run.scheduled_start_time)
    name_run(f"nightly {date}")
    report = run_night(loaded, date, only, lambda job, config: JOBS[job].flow()(config))
    show(report.summarize(), report.warning_texts())
    if report.status != "ok":
        raise FailedRunError(report.describe_failures(), report)
    return report


@shown_flow
def dump(
    path: Text, step: int | None = None, plan: Text | None = None, settings: JsonObject = None
) -> CheckpointReport:
    """Wait for a dump that a trainer has announced, and check it unless it has a result already.

    Args:
        path: A checkpoint folder, or the folder that holds some.
        step: The step that was saved.
        plan: The plan whose watch gives the golden side, the options and the output.
        settings: Keys of the job checkpoint that win over those of the watch, as JSON.
    """
    config = watching.config_for(path, step, Plan.load(plan) if plan else None, settings or {})
    name_run(f"dump {storage.name(config.test)}" + ("" if config.step is None else f" step {config.step}"))
    report, is_earlier = watching.check_announced(config, checkpoint)
    summary, source = report.summarize(), "An earlier run has checked these files" if is_earlier else "Plots"
    show(replace(summary, lines=[*summary.lines, f"{source}: {report.folder}/{PAGE}"]), report.warning_texts())
    if report.status != "ok":
        raise VerdictError.of(report)
    return report


class BadDumpsError(FeedmillError):
    exit_status = ExitStatus.CHECK_FAILED


@shown_flow
def sweep(plan: Text, watch: Text) -> list[str]:
    """Check every finished dump of a watch that has no result yet.

    Args:
        plan: The plan's YAML file.
        watch: The watch's name in it.
    """
    name_run(f"sweep {watch}")
    lines, bad = [], []
    for swept in watching.sweep(Plan.load(plan).watch_config(watch, {}), checkpoint):
        said = f"{swept.report.verdict}, see {swept.report.folder}/{PAGE}" if swept.report else swept.error
        lines.append(f"{swept.name}: {said or f'waiting. {swept.waits_because}'}")
        bad += lines[-1:] if swept.error or (swept.report and swept.report.status != "ok") else []
    show(Summary(lines or ["Every dump has a result."]))
    if bad:
        raise BadDumpsError("\n".join(bad))
    return lines
