"""Planning a serving run."""

from dataclasses import dataclass

from feedmill.core import storage
from feedmill.core.errors import ConfigError
from feedmill.core.publish.latest import awaits_first_night, follow_latest
from feedmill.core.publish.outputs import Output
from feedmill.core.work.bundles import BundlePlan
from feedmill.core.work.receipts import Stage
from feedmill.core.work.workers import Execution, Workload, choose_execution
from feedmill.serving.config import ServingConfig
from feedmill.serving.figures import Figures
from feedmill.serving.folders import find_profiles
from feedmill.serving.report import ServingReport

STAGE_VERSION = 2
"""Raise it with any change that makes the same input and settings give other bytes."""
SECONDS_PER_MB = {"python": 0.007, "native": 0.003}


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
    # No setting changes how a profile is loaded.
    stage = Stage(
        folder=storage.join(config.target.work_folder, "subsets"), recipe={"stage": f"serving {STAGE_VERSION}"}
    )
    profiles = BundlePlan.of(stage, find_profiles(config.input), config.force)
    pending = profiles.pending()
    work = Workload.of(len(pending), sum(bundle.size_bytes for bundle in pending) / 1e6, **SECONDS_PER_MB)
    return ServingPlan(config, profiles, baseline, choose_execution(config, work))
