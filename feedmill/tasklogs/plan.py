"""Planning a tasklogs run."""

from dataclasses import dataclass

from feedmill.core import storage
from feedmill.core.work.bundles import BundlePlan
from feedmill.core.work.workers import Execution, choose_execution
from feedmill.profiling.baseline import read_baseline
from feedmill.tasklogs.build import DeviceMatcher
from feedmill.tasklogs.config import TasklogsConfig
from feedmill.tasklogs.folders import find_devices
from feedmill.tasklogs.report import TasklogsReport

STAGE_VERSION = 3
SECONDS_PER_MB = 0.005, 0.008
"""With the GIL, and without."""


@dataclass(frozen=True)
class TasklogsPlan:
    config: TasklogsConfig
    devices: BundlePlan
    baseline: TasklogsReport | None
    execution: Execution


def plan_devices(config: TasklogsConfig) -> TasklogsPlan:
    config.target.refuse_inside(config.input)
    stage = config.stage(f"tasklogs {STAGE_VERSION}", config.settings_in_key())
    bundles = find_devices(config.input)
    names = [bundle.name for bundle in bundles]
    # A link below the input can lead to a capture that lies elsewhere.
    for source in dict.fromkeys([config.input, *(storage.parent(storage.real(bundle.folder)) for bundle in bundles)]):
        config.target.refuse_inside(source, subfolders=names)
    devices = BundlePlan.of(stage, bundles, DeviceMatcher(config))
    return TasklogsPlan(
        config,
        devices,
        read_baseline(config, TasklogsReport),
        choose_execution(config, devices.workload(*SECONDS_PER_MB)),
    )
