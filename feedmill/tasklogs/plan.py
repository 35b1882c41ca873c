"""Planning a tasklogs run."""

from dataclasses import dataclass

from feedmill.core import storage
from feedmill.core.work.bundles import BundlePlan
from feedmill.core.work.receipts import Stage
from feedmill.core.work.workers import Execution, Workload, choose_execution
from feedmill.tasklogs.build import DeviceMatcher
from feedmill.tasklogs.config import TasklogsConfig
from feedmill.tasklogs.folders import find_devices

STAGE_VERSION = 2
"""Raise it with any change that makes the same input and settings give other bytes."""
SECONDS_PER_MB = {"python": 0.005, "native": 0.008}


@dataclass(frozen=True)
class TasklogsPlan:
    config: TasklogsConfig
    devices: BundlePlan
    build: DeviceMatcher
    execution: Execution


def plan_devices(config: TasklogsConfig) -> TasklogsPlan:
    config.target.refuse_inside(config.input)
    stage = Stage(
        folder=storage.join(config.target.work_folder, "subsets"),
        recipe={"stage": f"tasklogs {STAGE_VERSION}", **config.settings_in_key()},
    )
    bundles = find_devices(config.input)
    names = [bundle.name for bundle in bundles]
    # A link below the input can lead to a capture that lies elsewhere.
    for source in dict.fromkeys([config.input, *(storage.parent(storage.real(bundle.folder)) for bundle in bundles)]):
        config.target.refuse_inside(source, subfolders=names)
    devices = BundlePlan.of(stage, bundles, config.force)
    pending = devices.pending()
    work = Workload.of(len(pending), sum(bundle.size_bytes for bundle in pending) / 1e6, **SECONDS_PER_MB)
    return TasklogsPlan(config, devices, DeviceMatcher(config), choose_execution(config, work))
