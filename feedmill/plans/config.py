"""A plan's file."""

import datetime
import graphlib
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, Field, PrivateAttr, ValidationInfo, model_validator

from feedmill.core import storage
from feedmill.core.errors import ConfigError
from feedmill.core.job import JobConfig
from feedmill.core.publish.outputs import HIDDEN_FOLDER
from feedmill.core.settings import FileName, Settings, Text, Texts, nearest
from feedmill.core.yaml_text import load_yaml
from feedmill.jobs import JOBS, WATCHED_JOB
from feedmill.plans.placeholders import fill


def _check_time_zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (LookupError, ValueError, OSError):
        raise ValueError(f"{name} is no time zone. Write one such as UTC or Asia/Shanghai") from None
    return name


def _refuse_chosen_keys(values: dict[str, Any], given: ValidationInfo) -> dict[str, Any]:
    values = {key.replace("-", "_"): value for key, value in values.items()}
    for key in {"work_name", *JOBS[given.data.get("job", WATCHED_JOB)].chosen_by_plans}.intersection(values):
        raise ValueError(f"the plan chooses {key}. Remove it")
    return values


Keys = Annotated[dict[str, Any], AfterValidator(_refuse_chosen_keys)]


class PlannedJob(Settings):
    job: Literal[tuple(JOBS)]  # type: ignore[valid-type]
    """The command that this job runs."""
    config: Keys
    """That command's keys, without its output."""
    needs: Texts = []
    """The jobs that must succeed first. `{needs.NAME}` is the folder that one has written this night."""
    wait_for: Texts = []
    """Files that must exist first, such as `logs/{date}/_SUCCESS`."""
    timeout_minutes: float = Field(60, ge=0, le=10**6)
    """How long to wait for those files, once its needs are met, before the job fails."""
    keep: int | None = Field(None, ge=1)
    """This job's own `keep`."""


class Watch(Settings):
    config: Keys
    """The keys of `checkpoint`, without its output. `test` is the folder or bucket that is swept."""
    cron: Text = "*/5 * * * *"
    """When it is swept."""


class Plan(Settings):
    output: Text
    """The folder that gets a folder for each job and each watch."""
    cron: Text | None = None
    """When the jobs run, such as `0 2 * * *`. Without it, they run only when asked to."""
    timezone: Annotated[Text, AfterValidator(_check_time_zone)] = "UTC"
    """Of the schedules, and of a night's date."""
    keep: int | None = Field(None, ge=1)
    """How many successful nights of each job stay. By default all."""
    jobs: dict[FileName, PlannedJob] = {}
    """By name."""
    watch: dict[FileName, Watch] = {}
    """By name, the places where embedding dumps appear."""

    _uri: str = PrivateAttr()

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if not (self.jobs or self.watch):
            raise ValueError("A plan needs jobs or watch.")
        if both := self.jobs.keys() & self.watch:
            raise ValueError(f"{min(both)} is both a job and a watch. Rename one.")
        for name, need in ((name, need) for name, job in self.jobs.items() for need in job.needs):
            if need not in self.jobs:
                raise ValueError(f"{name} needs {need}, which is no job.{nearest(need, list(self.jobs))}")
        try:
            graphlib.TopologicalSorter({name: job.needs for name, job in self.jobs.items()}).prepare()
        except graphlib.CycleError as error:
            raise ValueError(f"These jobs need each other: {', '.join(error.args[1][1:])}.") from None
        return self

    @classmethod
    def load(cls, path: str) -> Self:
        """It refuses now what any night would refuse in the jobs' keys."""
        data = storage.read_bytes(uri := storage.absolute(path))
        if not isinstance(values := load_yaml(data, uri), dict):
            raise ConfigError(f"{uri} is not a plan: it must hold lines of the form `key: value`.")
        with _errors_in(uri):
            plan = cls.parse(values)
        plan._uri = uri
        typed_jobs = (load_yaml(data, uri, guess_types=True).get("jobs") or {}).values()
        for (name, job), typed in zip(plan.jobs.items(), typed_jobs, strict=False):
            for key in filter(JOBS[job.job].config.is_free_form, values["jobs"][name]["config"]):
                job.config[key.replace("-", "_")] = typed["config"][key]
            needs = {need: plan.folder_of(need) for need in job.needs}
            plan.job_config(name, plan.date_at(), plan.folder_of(name), needs)
            plan.markers(name, plan.date_at())
        for name in plan.watch:
            plan.watch_config(name, {})
        return plan

    @property
    def uri(self) -> str:
        return self._uri

    @contextmanager
    def _reading(self, entry: str) -> Iterator[None]:
        with _errors_in(f"{self.uri}, {entry}"), storage.starting_from(storage.parent(self.uri)):
            yield

    def date_at(self, time: datetime.datetime | None = None) -> datetime.date:
        return (time or datetime.datetime.now(datetime.UTC)).astimezone(ZoneInfo(self.timezone)).date()

    def folder_of(self, name: str) -> str:
        with self._reading("output"):
            if "{" in self.output:
                raise ConfigError("each night gets a dated folder in it anyway. Remove the placeholder.")
            return storage.join(storage.absolute(self.output), name)

    def job_config(self, name: str, date: datetime.date, folder: str, needs: Mapping[str, str]) -> JobConfig:
        planned, own = self.jobs[name], self.folder_of(name)
        job, values = JOBS[planned.job], {"work_dir": storage.join(own, HIDDEN_FOLDER), "work_name": f"{name}-work"}
        with self._reading(f"job {name}"):
            values |= {
                key: value if job.config.is_free_form(key) else fill(value, date, needs)
                for key, value in planned.config.items()
            }
            config: JobConfig = job.config.parse(values | job.night_keys(values, name, folder, own))
            return config

    def markers(self, name: str, date: datetime.date) -> list[str]:
        with self._reading(f"job {name}"):
            if any(re.search(r"\*|\{needs", marker) for marker in self.jobs[name].wait_for):
                raise ConfigError("wait_for takes neither a pattern nor {needs.NAME}. Name each file.")
            return list(map(storage.absolute, fill(self.jobs[name].wait_for, date, {})))

    def watch_config(self, name: str, changes: dict[str, Any]) -> Any:
        if name not in self.watch:
            raise ConfigError(f"{self.uri} has no watch {name}.{nearest(name, list(self.watch))}")
        with self._reading(f"watch {name}"):
            model, keys = JOBS[WATCHED_JOB].config, self.watch[name].config
            if "{date" in str(keys) or "{step}" in str(keys.get(model.input_key)):
                raise ConfigError("a watch has no date, and finds the steps itself. Name the folder that holds them.")
            folder = self.folder_of(name)
            return model.parse(keys | JOBS[WATCHED_JOB].night_keys(keys, name, folder, folder) | changes)


@contextmanager
def _errors_in(place: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{place}: {error}") from None
