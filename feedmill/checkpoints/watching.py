"""Checking each dump once, whether a trainer announces it or a sweep finds it.

A dump's identity is the hash of both sides' listings and the options. Its result lies in `step-N/IDENTITY/`, so a
rewritten step or a new golden side finds none. Only a manifest with a final verdict on those very files is a result.
"""

import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from feedmill.checkpoints.config import CheckpointConfig, DiffConfig
from feedmill.checkpoints.dumps import CHECKPOINT_NAME, MODELS, Dump, Step
from feedmill.checkpoints.plan import refuse_writing_into_inputs
from feedmill.checkpoints.readiness import look_once, wait_until_ready
from feedmill.checkpoints.report import CheckpointReport, VerdictError
from feedmill.checkpoints.survey import Survey, take_survey
from feedmill.core import storage
from feedmill.core.errors import BusyError, ConfigError, FeedmillError
from feedmill.core.hashing import key_of
from feedmill.core.publish.outputs import HIDDEN_FOLDER, Output
from feedmill.core.settings import RunSettings
from feedmill.core.storage import locks

RunCheck = Callable[[CheckpointConfig], CheckpointReport]

DEFAULT_OUTPUT = "feedmill-checks"
IDENTITY_LETTERS = 16

_OPTIONS = set(DiffConfig.model_fields) - set(RunSettings.model_fields) - {"test", "step"} | {"export"}
_LATER_OPTIONS = ("allow_infinity", "tables", "feature_map")
"""They count only if they are set, so that stored results keep their identity."""


class Watches(Protocol):
    """A plan."""

    @property
    def uri(self) -> str: ...

    @property
    def watch(self) -> Mapping[str, object]: ...

    def watch_config(self, name: str, changes: dict[str, Any]) -> Any: ...


def _inside(path: str, folder: str) -> str | None:
    """The path as it is spelt from that folder, if it lies there."""
    for spell in (str, storage.real):
        if f"{spell(path)}/".startswith(f"{spell(folder)}/"):
            return folder + spell(path).removeprefix(spell(folder))
    return None


def _of_folder(config: CheckpointConfig, folder: str) -> CheckpointConfig:
    """A checkpoint folder without a step is compared with its namesake, and not with some golden step."""
    dump, golden = Dump(folder), config.golden
    if dump.own_step is not None and config.step not in (None, dump.own_step):
        raise ConfigError(f"{folder} is not step {config.step}. Correct one of them.")
    is_unnumbered = dump.own_step is None and config.step is None and CHECKPOINT_NAME.fullmatch(storage.name(folder))
    if (
        golden
        and is_unnumbered
        and dump.is_checkpoint_folder
        and (holder := Dump(golden)).checkpoints()
        and not holder.is_checkpoint_folder
    ):
        golden = storage.join(storage.parent(holder.checkpoints()[0][1]), storage.name(folder))
    return config.model_copy(update={"test": folder, "golden": golden})


def config_for(path: str, step: Step, plan: Watches | None, settings: dict[str, Any]) -> CheckpointConfig:
    """With the keys of the watch that holds `path`, if the plan has watches."""
    path, settings = storage.absolute(path, is_any_scheme=True), settings | {"step": step}
    watched = {name: plan.watch_config(name, {}).test for name in plan.watch} if plan else {}
    for name in sorted(watched, key=lambda each: -len(watched[each])):
        # Under the watch's own spelling, so that its sweep finds this result.
        if plan and (folder := _inside(path, watched[name])):
            return _of_folder(plan.watch_config(name, settings), folder)
    if plan and watched and "output" not in settings:
        raise ConfigError(
            f"No watch of {plan.uri} holds {path}, so its golden side is unknown. Add one, or set output and golden."
        )
    return _of_folder(CheckpointConfig.parse({"output": DEFAULT_OUTPUT, **settings, "test": path}), path)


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
        unset = {key for key in _LATER_OPTIONS if not getattr(self.config, key)}
        return key_of(self._listing, problems, self.config.model_dump(mode="json", include=_OPTIONS - unset))

    def check_config(self, **changes: object) -> CheckpointConfig:
        output = storage.join(_step_folder(self.config), self.identity[:IDENTITY_LETTERS])
        return self.config.model_copy(update={"output": output, **changes})

    def report(self) -> CheckpointReport | None:
        """Of an earlier run on these very files. It may be `incomplete`."""
        manifest = None if self.config.force else self.check_config().target.read_manifest()
        is_of_these = manifest and sorted((file.path, file.fingerprint) for file in manifest.inputs) == self._listing
        return CheckpointReport(**dict(manifest)) if manifest and is_of_these else None

    def result(self) -> CheckpointReport | None:
        return report if (report := self.report()) and report.verdict != "incomplete" else None


def _step_of(config: CheckpointConfig) -> Step:
    return Dump(config.test).own_step if config.step is None else config.step


def _step_folder(config: CheckpointConfig) -> str:
    return storage.join(config.output, "no-step" if (step := _step_of(config)) is None else f"step-{step}")


def _report_before(config: CheckpointConfig) -> str | None:
    """The folder of the newest report with figures, of the nearest earlier step. That dump itself may be gone."""
    folders, own = storage.list_folder(config.output).folders, _step_of(config) or 0
    steps = {int(name[1]): uri for uri in folders if (name := re.fullmatch(r"step-([0-9]+)", storage.name(uri)))}
    for step in sorted((step for step in steps if step < own), reverse=True):
        outputs = [Output.in_folder(uri, "checkpoint") for uri in storage.list_folder(steps[step]).folders]
        written = {output: file.changed_ns for output in outputs if (file := storage.stat(output.manifest_uri))}
        for output in sorted(written, key=written.__getitem__, reverse=True):
            if getattr(output.read_manifest(), "history", None):
                return output.folder
    return None


def _locked(config: CheckpointConfig, waits: bool) -> AbstractContextManager[object]:
    refuse_writing_into_inputs(config)
    return locks.held(storage.join(_step_folder(config), HIDDEN_FOLDER, "lock"), _step_folder(config), waits)


def _check(sighting: Sighting, is_ready: bool, run_check: RunCheck) -> CheckpointReport:
    """The waiting is over either way: a dump that is not ready gets the verdict `incomplete`."""
    keys: dict[str, object] = (
        {"ready": "now", "listing": sighting.survey.listing} if is_ready else {"timeout_seconds": 0}
    )
    try:
        return run_check(sighting.check_config(earlier_report=_report_before(sighting.config), **keys))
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
    name: str
    report: CheckpointReport | None = None
    waits_because: str | None = None
    error: FeedmillError | None = None


def _sweep_one(name: str, config: CheckpointConfig, run_check: RunCheck) -> Swept | None:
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
            return Swept(name, waits_because=why)
        return Swept(name, _check(sighting, not why, run_check))


def _dumps_in(config: CheckpointConfig, dump: Dump) -> dict[str, CheckpointConfig]:
    # One file holds the losses of all steps, so with them the steps cannot be told apart.
    if config.step is not None or dump.is_checkpoint_folder or "loss" in config.parts:
        return {storage.name(config.test): config}
    steps = sorted(step for step in dump.steps(config.parts != ["sparse"]) if step is not None)
    found = {f"Step {step}": config.model_copy(update={"step": step}) for step in steps}
    return found | {storage.name(uri): _of_folder(config, uri) for step, uri in dump.checkpoints() if step is None}


def sweep(config: CheckpointConfig, run_check: RunCheck) -> Iterator[Swept]:
    """The dumps that have no result yet, the oldest first, so that each can be compared with the one before."""
    dump = Dump(config.test)
    if not (folders := dump.list_folder(config.test).folders) and not dump.recognise(config.test):
        yield Swept(config.test, waits_because="It holds no dump.")
        return
    own_steps = {uri for _, uri in dump.checkpoints()}
    others = [
        uri
        for uri in folders
        if uri not in own_steps and storage.name(uri) != MODELS and not CHECKPOINT_NAME.fullmatch(storage.name(uri))
    ]
    for uri in (uri for uri in others if Dump(uri).checkpoints()):
        yield Swept(uri, waits_because="It holds another run's dumps, which need a watch of their own.")
    for name, own in _dumps_in(config, dump).items():
        try:
            if swept := _sweep_one(name, own, run_check):
                yield swept
        except BusyError:
            yield Swept(name, waits_because="Another run is checking it.")
        except FeedmillError as error:
            yield Swept(name, error=error)
