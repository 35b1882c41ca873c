"""The flow `records`."""

from feedmill.core.work.drop_limits import collect_within_limits
from feedmill.core.work.subsets import DoneSubset
from feedmill.flows.defining import job_flow
from feedmill.flows.running import map_units, mapped, run
from feedmill.flows.showing import present
from feedmill.records.config import RecordsConfig
from feedmill.records.csv_tables import CutInsideCellError
from feedmill.records.plan import ScanPlan
from feedmill.records.report import RecordsReport
from feedmill.tasks import records as tasks
from feedmill.tasks.common import claim_output, log


def _scan(config: RecordsConfig, follows_quotes: bool) -> tuple[ScanPlan, list[DoneSubset]]:
    scan = run(tasks.plan_subsets, config, follows_quotes)
    with mapped(tasks.scan_subset, "Scanning", scan.work.units(scan.build), scan.execution) as results:
        return scan, collect_within_limits(scan.work, results, config)


@job_flow
def records(config: RecordsConfig) -> RecordsReport:
    """Turn tables into a feature map and TFRecords, keeping every id that an earlier map gave."""
    with claim_output(config.target, "records") as publisher:
        try:
            scan, done = _scan(config, follows_quotes=False)
        except CutInsideCellError as error:
            log.info("%s Cutting again, this time between its quotes.", error)
            scan, done = _scan(config, follows_quotes=True)
        plan = run(tasks.build_feature_map, scan, done)
        written = map_units(tasks.write_tfrecords, "Encoding", plan.units, plan.execution)
        return present(run(tasks.publish_records, plan, written, publisher), publisher)
