"""One night of a plan: each job runs once its needs and markers are there."""

import datetime
import logging
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Literal

from feedmill.core import storage
from feedmill.core.errors import (
    BusyError,
    ConfigError,
    ExitStatus,
    FeedmillError,
    NotReadyError,
    TransientStorageError,
    describe_fault,
)
from feedmill.core.job import JobConfig
from feedmill.core.report.manifest import FORMAT_VERSION, Report, Result, SubsetCounts
from feedmill.core.report.summaries import Summary, name_some
from feedmill.core.settings import Model, nearest
from feedmill.jobs import JOBS
from feedmill.plans.config import Plan
from feedmill.plans.history import PIN, Nights

RunJob = Callable[[str, JobConfig], Report]
"""From a command's name and its config."""

POLL_SECONDS = 5.0

log = logging.getLogger("feedmill")


class JobOutcome(Model):
    status: Literal["ok", "failed", "skipped"]
    folder: str | None = None
    is_latest: bool = False
    subsets: SubsetCounts | None = None
    pruned: list[str] = []
    warnings: list[str] = []
    error: str | None = None
    exit_status: ExitStatus = ExitStatus.DONE


class NightReport(Result):
    job: str = "nightly"
    format_version: int = FORMAT_VERSION
    status: Literal["ok", "failed"]
    plan: str
    date: datetime.date
    jobs: dict[str, JobOutcome]

    def warning_texts(self) -> list[str]:
        return [f"{name}: {warning}" for name, outcome in self.jobs.items() for warning in outcome.warnings]

    def exit_status(self) -> ExitStatus:
        return max(outcome.exit_status for outcome in self.jobs.values())

    def describe_failures(self) -> str:
        return " ".join(f"{name} {job.status}: {job.error}" for name, job in self.jobs.items() if job.error)

    def summarize(self) -> Summary:
        lines = [f"The night of {self.date}:"]
        for name, outcome in self.jobs.items():
            if outcome.subsets:
                facts = ["now latest" if outcome.is_latest else "latest is a later night"]
                facts.append(f"reused {outcome.subsets.reused:,} of {outcome.subsets.total:,} subsets")
                facts += [f"pruned {name_some(list(map(storage.name, outcome.pruned)))}"] if outcome.pruned else []
                lines.append(f"  {name}: {outcome.folder} ({'; '.join(facts)})")
            else:
                lines.append(f"  {name} {outcome.status}: {outcome.error}")
        return Summary(lines)


def chosen_jobs(plan: Plan, date: datetime.date, only: list[str] | None) -> list[str]:
    if not plan.jobs:
        raise ConfigError(f"{plan.uri} has no jobs.")
    if date > plan.date_at() + datetime.timedelta(1):
        raise ConfigError(f"{date} has not come yet, and latest could never move back from it. Correct the date.")
    for name in set(only or ()) - plan.jobs.keys():
        raise ConfigError(f"{plan.uri} has no job {name}.{nearest(name, list(plan.jobs))}")
    return [name for name in plan.jobs if not only or name in only]


class _Night:
    def __init__(self, plan: Plan, date: datetime.date, names: list[str], run_job: RunJob, in_use: ExitStack) -> None:
        self._plan, self._date, self._names, self._run_job, self._in_use = plan, date, names, run_job, in_use
        self._waiting_since, self._told = dict[str, float](), set[str]()
        self.outcomes: dict[str, JobOutcome] = {}

    def _wait(self, why: str) -> None:
        if why not in self._told:
            self._told.add(why)
            log.info("%s", why)

    def _lacks_markers(self, name: str) -> bool:
        markers, minutes = self._plan.markers(name, self._date), self._plan.jobs[name].timeout_minutes
        missing = markers
        with suppress(TransientStorageError):
            found = storage.stat_many(markers)
            missing = [uri for uri in markers if uri not in found]
        since = self._waiting_since.setdefault(name, time.monotonic())
        if missing and time.monotonic() - since >= minutes * 60:
            raise NotReadyError(
                f"{name_some(missing)} did not appear as a file within {minutes:g} minutes. Once it has, run: "
                f"feedmill nightly {self._plan.uri} --date {self._date}"
            )
        if missing:
            self._wait(f"{name} waits up to {minutes:g} minutes for {missing[0]}.")
        return bool(missing)

    def _folder_of_need(self, need: str) -> str:
        if outcome := self.outcomes.get(need):
            return str(outcome.folder)
        nights = Nights(self._plan.folder_of(need))
        if not (folder := nights.good_folder(self._date)):
            raise ConfigError(f"It needs {need}, which has no good run of {self._date}. Run that too.")
        with suppress(BusyError):  # then it is held already
            self._in_use.enter_context(nights.in_use(folder))
        return folder

    def _run(self, name: str, nights: Nights) -> JobOutcome:
        plan, planned, folder = self._plan, self._plan.jobs[name], nights.new_folder(self._date)
        config = plan.job_config(name, self._date, folder, {need: self._folder_of_need(need) for need in planned.needs})
        nights.check_history(planned.job, config)
        run = nights.begin(self._date, planned.job, config.target)
        report = self._run_job(planned.job, config)
        self._in_use.enter_context(nights.in_use(folder))
        ids = JOBS[planned.job].ids_given(config, report)
        is_latest, warnings, pruned = nights.succeed(run, ids), list(report.warning_texts()), []
        try:
            if self._date < (first_kept := nights.first_kept(planned.keep or plan.keep)):
                warnings.append(
                    f"keep will remove {folder} at the job's next run. To spare it, put a file {PIN} in it."
                )
            pruned = nights.prune(first_kept, run)
        except FeedmillError as error:
            warnings.append(f"Old nights are not all pruned: {error}")
        return JobOutcome(
            status="ok", folder=folder, is_latest=is_latest, subsets=report.subsets, pruned=pruned, warnings=warnings
        )

    def attempt(self, name: str) -> JobOutcome | None:
        """None while the job must wait."""
        needs = {need: self.outcomes.get(need) for need in self._plan.jobs[name].needs if need in self._names}
        if broken := [need for need, outcome in needs.items() if outcome and outcome.status != "ok"]:
            return JobOutcome(status="skipped", error=f"It needs {broken[0]}.")
        try:
            if not all(needs.values()) or self._lacks_markers(name):
                return None
            with ExitStack() as stack:
                try:
                    nights = stack.enter_context(Nights.locked(self._plan.folder_of(name)))
                except BusyError:
                    self._wait(f"{name} waits for another of its runs to end.")
                    return None
                return self._run(name, nights)
        except FeedmillError as error:
            return JobOutcome(status="failed", error=str(error), exit_status=error.exit_status)
        except Exception as error:
            log.exception("%s failed.", name)
            return JobOutcome(status="failed", error=describe_fault(error), exit_status=ExitStatus.OUR_FAULT)


def run_night(plan: Plan, date: datetime.date, only: list[str] | None, run_job: RunJob) -> NightReport:
    """One job at a time, since each uses all cores. A job that waits or fails holds up only those that need it."""
    names = chosen_jobs(plan, date, only)
    with ExitStack() as in_use:
        night = _Night(plan, date, names, run_job, in_use)
        while pending := [name for name in names if name not in night.outcomes]:
            for name in pending:
                if outcome := night.attempt(name):
                    night.outcomes[name] = outcome
            if not night.outcomes.keys() & pending:
                time.sleep(POLL_SECONDS)
    is_ok = all(outcome.status == "ok" for outcome in night.outcomes.values())
    return NightReport(status="ok" if is_ok else "failed", plan=plan.uri, date=date, jobs=night.outcomes)
