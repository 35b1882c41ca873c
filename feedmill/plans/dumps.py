"""Checking each dump once, whether a trainer announces it or a sweep finds it.

A dump's identity is the hash of both sides' listings and the options. Its result lies in `step-N/IDENTITY/`, so a
rewritten step or a new golden side finds none. Only a manifest with a final verdict on those very files is a result.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from feedmill import locks, storage
from feedmill.checkpoints.config import CheckpointConfig, DiffConfig
from feedmill.checkpoints.dumps import Dump, Step
from feedmill.checkpoints.publish import CheckpointReport, VerdictError, refuse_writing_into_inputs
from feedmill.checkpoints.readiness import look_once, wait_until_ready
from feedmill.checkpoints.survey import Survey, take_survey
from feedmill.config import JobConfig, Text
from feedmill.errors import BusyError, ConfigError, FeedmillError
from feedmill.hashing import key_of
from feedmill.outputs import HIDDEN_FOLDER
from feedmill.plans.config import Plan

RunCheck = Callable[[CheckpointConfig], CheckpointReport]

DEFAULT_OUTPUT = "feedmill-checks"
IDENTITY_LETTERS = 16

_OPTIONS = set(DiffConfig.model_fields) - set(JobConfig.model_fields) - {"test"} | {"export"}


class NotifyConfig(CheckpointConfig):
    """Have a served feedmill check a dump. Keys that are given here win over those of the plan's watch."""

    output: Text = DEFAULT_OUTPUT
    """The folder that gets a folder for each result. By default the watch's, or else one where `feedmill up` runs."""


def config_for(path: str, step: Step, plan: Plan | None, settings: dict[str, Any]) -> CheckpointConfig:
    """With the keys of the watch that holds `path`, if the plan has watches."""
    path = storage.absolute(path, is_any_scheme=True)
    own = {"test": path, "step": Dump(path).own_step if step is None else step}
    watched = {name: plan.watch_config(name, {}).test for name in plan.watch} if plan else {}
    holding = [name for name, test in watched.items() if f"{storage.real(path)}/".startswith(f"{storage.real(test)}/")]
    if plan and holding:
        name = max(holding, key=lambda each: len(watched[each]))
        # Under the watch's own spelling, so that its sweep finds this result.
        own["test"] = watched[name] + storage.real(path).removeprefix(storage.real(watched[name]))
        if Dump(watched[name]).checkpoint_folder(Dump(path).own_step) == own["test"]:
            own["test"] = watched[name]
        return plan.watch_config(name, settings | own)
    if plan and watched and "output" not in settings:
        raise ConfigError(
            f"No watch of {plan.uri} holds {path}, so its golden side is unknown. Add one, or set output and golden."
        )
    return CheckpointConfig.parse({"output": DEFAULT_OUTPUT} | settings | own).resolved()


@dataclass(frozen=True)
class Sighting:
    """A dump as it was at one moment."""

    config: CheckpointConfig
    survey: Survey

    @classmethod
    def now(cls, config: CheckpointConfig) -> "Sighting":
        return cls(config, take_survey(config, config.marker))

    @property
    def _listing(self) -> list[tuple[str, str]]:
        return sorted((file.uri, file.version) for file in self.survey.files("test", "golden", "previous"))

    @property
    def identity(self) -> str:
        problems = [problem["message"] for problem in self.survey.found.problems]
        return key_of(self._listing, problems, self.config.model_dump(mode="json", include=_OPTIONS))

    def check_config(self, **changes: object) -> CheckpointConfig:
        output = storage.join(_step_folder(self.config), self.identity[:IDENTITY_LETTERS])
        return self.config.model_copy(update={"output": output, **changes})

    def report(self) -> CheckpointReport | None:
        """Of an earlier run on these very files. It may be `incomplete`."""
        manifest = None if self.config.force else self.check_config().target.read_manifest()
        is_of_these = manifest and sorted((file.path, file.fingerprint) for file in manifest.inputs) == self._listing
        return CheckpointReport.model_validate(manifest.model_dump()) if manifest and is_of_these else None

    def result(self) -> CheckpointReport | None:
        return report if (report := self.report()) and report.verdict != "incomplete" else None


def _step_folder(config: CheckpointConfig) -> str:
    return storage.join(config.output, "all-steps" if config.step is None else f"step-{config.step}")


def _locked(config: CheckpointConfig, waits: bool) -> AbstractContextManager[object]:
    refuse_writing_into_inputs(config)
    return locks.held(storage.join(_step_folder(config), HIDDEN_FOLDER, "lock"), _step_folder(config), waits)


def _check(sighting: Sighting, is_ready: bool, run_check: RunCheck) -> CheckpointReport:
    """The waiting is over either way: a dump that is not ready gets the verdict `incomplete`."""
    try:
        return run_check(sighting.check_config(**{"ready": "now"} if is_ready else {"timeout_seconds": 0}))
    except VerdictError as error:
        return error.report


def check_announced(config: CheckpointConfig, run_check: RunCheck) -> tuple[CheckpointReport, bool]:
    """Waits for the dump. Gives its report, and whether an earlier run has made that."""
    with _locked(config, waits=True):
        if result := Sighting.now(config).result():
            return result, True
        sighting = Sighting(config, wait_until_ready(config, time.monotonic() + config.timeout_seconds))
        if result := sighting.result():
            return result, True
        return _check(sighting, not sighting.survey.found.may_pass_with_time, run_check), False


@dataclass(frozen=True)
class Swept:
    step: Step
    report: CheckpointReport | None = None
    waits_because: str | None = None
    error: FeedmillError | None = None


def _sweep_step(config: CheckpointConfig, run_check: RunCheck) -> Swept | None:
    if Sighting.now(config).result():
        return None
    with _locked(config, waits=False):
        if (sighting := Sighting.now(config)).result():
            return None
        why, age_seconds = look_once(config, sighting.survey)
        if sighting.survey.found.may_pass_with_time:
            why = why or sighting.survey.found.problems[0]["message"]
        # A dump that has stopped short fails one sweep, and not every one after it.
        if why and (age_seconds < config.timeout_seconds or sighting.report()):
            return Swept(config.step, waits_because=why)
        return Swept(config.step, _check(sighting, not why, run_check))


def sweep(config: CheckpointConfig, run_check: RunCheck) -> Iterator[Swept]:
    """The steps that have no result yet, the newest first."""
    dump = Dump(config.test)
    if not dump.list_folder(config.test).folders:
        yield Swept(None, waits_because=f"{config.test} holds no dump.")
        return
    steps = dump.steps(with_others=config.parts != ["sparse"]) if config.step is None else {config.step}
    numbered: list[Step] = [*sorted((step for step in steps if step is not None), reverse=True)]
    for step in numbered or [None]:
        try:
            if swept := _sweep_step(config.model_copy(update={"step": step}), run_check):
                yield swept
        except BusyError:
            yield Swept(step, waits_because="Another run is checking it.")
        except FeedmillError as error:
            yield Swept(step, error=error)
