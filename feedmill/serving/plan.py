"""Planning a serving run."""

from dataclasses import dataclass

from feedmill.core import storage
from feedmill.core.errors import ConfigError
from feedmill.core.publish.latest import awaits_first_night, follow_latest
from feedmill.core.publish.outputs import Output
from feedmill.core.work.bundles import BundlePlan
from feedmill.core.work.workers import Execution, choose_execution
from feedmill.serving.config import ServingConfig
from feedmill.serving.figures import Figures
from feedmill.serving.folders import find_profiles
from feedmill.serving.load import load_profile
from feedmill.serving.report import ServingReport

STAGE_VERSION = 2
SECONDS_PER_MB = 0.007, 0.003
"""With the GIL, and without."""


@dataclass(frozen=True)
class ServingPlan:
    config: ServingConfig
    profiles: BundlePlan
    baseline: Figures | None
    execution: Execution


def _read_baseline(folder: str, own: Output) -> Figures | None:
    if awaits_first_night(folder):
        return None
    folder = follow_latest(folder)
    if storage.real(folder) == storage.real(own.folder):
        raise ConfigError("baseline is the output folder, which this run replaces. Choose another output.")
    if not (manifest := Output.in_folder(folder, own.name).read_manifest()):
        raise ConfigError(
            f"baseline: {folder} is no output of feedmill serving. Run that on the earlier capture first."
        )
    return ServingReport.model_validate(manifest.model_dump()).figures


def plan_profiles(config: ServingConfig) -> ServingPlan:
    config.target.refuse_inside(config.input)
    baseline = _read_baseline(config.baseline, config.target) if config.baseline else None
    stage = config.stage(f"serving {STAGE_VERSION}")  # no setting changes how a profile is loaded
    profiles = BundlePlan.of(stage, find_profiles(config.input), load_profile)
    return ServingPlan(config, profiles, baseline, choose_execution(config, profiles.workload(*SECONDS_PER_MB)))
