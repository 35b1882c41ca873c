"""The tasks of `tasklogs`."""

from feedmill.core.publish.publisher import Publisher
from feedmill.core.work.bundles import DoneBundle
from feedmill.tasklogs import plan, publish
from feedmill.tasklogs.config import TasklogsConfig
from feedmill.tasklogs.plan import TasklogsPlan
from feedmill.tasklogs.report import TasklogsReport
from feedmill.tasks.common import BundleGroup, cached_if, job_task


@job_task()
def plan_devices(config: TasklogsConfig) -> TasklogsPlan:
    """Find every device's folder."""
    return plan.plan_devices(config)


@job_task(run_name="match {group.name}")
def match_logs(group: BundleGroup) -> list[DoneBundle]:
    """Decode and pair the records of the devices that have no receipt yet."""
    return group.complete()


@job_task()
def publish_tasklogs(devices: TasklogsPlan, done: list[DoneBundle], publisher: Publisher) -> TasklogsReport:
    """Sum up all devices, and publish."""
    report, is_unchanged = publish.publish_tasklogs(devices, done, publisher)
    return cached_if(is_unchanged, report)
