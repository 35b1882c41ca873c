"""Planning a serving run."""

from dataclasses import dataclass

from feedmill.core.work.bundles import BundlePlan
from feedmill.core.work.workers import Execution, choose_execution
from feedmill.profiling.baseline import read_baseline
from feedmill.serving.config import ServingConfig
from feedmill.serving.folders import find_profiles
from feedmill.serving.load import load_profile
from feedmill.serving.report import ServingReport

STAGE_VERSION = 3
SECONDS_PER_MB = 0.007, 0.003
"""With the GIL, and without."""


@dataclass(frozen=True)
class ServingPlan:
    config: ServingConfig
    profiles: BundlePlan
    baseline: ServingReport | None
    execution: Execution


def plan_profiles(config: ServingConfig) -> ServingPlan:
    config.target.refuse_inside(config.input)
    baseline = read_baseline(config, ServingReport)
    stage = config.stage(f"serving {STAGE_VERSION}")  # no setting changes how a profile is loaded
    profiles = BundlePlan.of(stage, find_profiles(config.input), load_profile)
    return ServingPlan(config, profiles, baseline, choose_execution(config, profiles.workload(*SECONDS_PER_MB)))
