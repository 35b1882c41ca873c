"""The tasks of `records`."""

from feedmill.core import progress
from feedmill.core.work.subsets import DoneSubset
from feedmill.records import publish
from feedmill.records.plan import ScanPlan, WritePlan, plan_scan, plan_writing
from feedmill.tasks.common import cached_if, job_task, publishing_task, unit_task

plan_subsets = job_task(plan_scan, "plan_subsets", "Load the recipe, find the tables and cut them into subsets.")
scan_subset = unit_task("scan_subset", "scan", "Parse subsets of the tables.")
write_tfrecords = unit_task("write_tfrecords", "write", "Encode the files whose rows or ids have changed.")
publish_records = publishing_task(publish.publish_records, "publish_records", "Publish the files and their map.")


@job_task
def build_feature_map(plan: ScanPlan, done: list[DoneSubset]) -> WritePlan:
    """Fit or extend the feature map, look up every subset's ids, and lay out the files."""
    progress.begin("Numbering values", 0)
    writing = plan_writing(plan, done)
    return cached_if(writing.mapping.is_unchanged and all(item.reused for item in done), writing)
