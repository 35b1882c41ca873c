"""The tasks of `records`."""

from feedmill.core import progress
from feedmill.core.publish.publisher import Publisher
from feedmill.core.work.subsets import Done
from feedmill.records import publish
from feedmill.records.config import RecordsConfig
from feedmill.records.plan import ScanPlan, WritePlan, check_output, plan_scan, plan_writing
from feedmill.records.report import RecordsReport
from feedmill.records.shards import WriteUnit, Written
from feedmill.tasks.common import SubsetGroup, cached_if, job_task


class UnitGroup:
    """The files of one mapped task. Like `SubsetGroup`, it is no dataclass."""

    def __init__(self, plan: WritePlan, units: list[WriteUnit]) -> None:
        self.stage, self.form, self.units = plan.stage, plan.form, units
        self.threads, self.force = plan.execution.threads, plan.scan.config.force
        self.name = units[0].name


@job_task()
def plan_subsets(config: RecordsConfig, follows_quotes: bool) -> ScanPlan:
    """Load the recipe, find the tables and cut them into subsets."""
    plan = plan_scan(config, follows_quotes)
    check_output(plan)
    return plan


@job_task(run_name="scan {group.name}")
def scan_subset(group: SubsetGroup) -> list[Done]:
    """Parse the subsets that have no receipt yet."""
    return group.complete()


@job_task()
def build_feature_map(plan: ScanPlan, done: list[Done]) -> WritePlan:
    """Fit or extend the feature map, look up every subset's ids, and lay out the files."""
    progress.begin("Numbering values", 0)
    writing = plan_writing(plan, done)
    return cached_if(writing.mapping.is_unchanged and all(item.reused for item in done), writing)


@job_task(run_name="write {group.name}")
def write_tfrecords(group: UnitGroup) -> list[Written]:
    """Encode the files whose rows or ids have changed."""
    written = [unit.complete(group.stage, group.form, group.threads, group.force) for unit in group.units]
    return cached_if(all(item.reused for item in written), written)


@job_task()
def publish_records(plan: WritePlan, written: list[Written], publisher: Publisher) -> RecordsReport:
    """Publish the files with their feature map."""
    report, is_unchanged = publish.publish_records(plan, written, publisher)
    return cached_if(is_unchanged, report)
