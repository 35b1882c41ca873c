"""The tasks of `checkpoint`."""

from feedmill.checkpoints import publish
from feedmill.checkpoints.config import CheckpointConfig
from feedmill.checkpoints.examination import Work
from feedmill.checkpoints.judging import Facts
from feedmill.checkpoints.plan import Outcome, complete_work, name_of, stage_of
from feedmill.checkpoints.readiness import wait_until_ready
from feedmill.checkpoints.report import CheckpointReport
from feedmill.checkpoints.survey import Survey, take_survey
from feedmill.core.publish.publisher import Publisher
from feedmill.tasks.common import cached_if, job_task


class WorkGroup:
    """The work of one mapped task. Like `SubsetGroup`, it is no dataclass."""

    def __init__(self, config: CheckpointConfig, work: list[Work], threads: int) -> None:
        self.stage, self.force, self.work, self.threads = stage_of(config), config.force, work, threads
        self.name = name_of(work[0])

    def complete(self) -> list[Outcome]:
        outcomes = [complete_work(each, self.stage, self.threads, self.force) for each in self.work]
        return cached_if(all(outcome.reused for outcome in outcomes), outcomes)


@job_task()
def wait_for_dump(config: CheckpointConfig, deadline: float) -> Survey:
    """Wait until the dump is finished, and check both sides' structure."""
    return wait_until_ready(config, deadline)


@job_task()
def list_again(config: CheckpointConfig) -> Survey:
    """See whether the files are still the ones that were read."""
    return take_survey(config, config.marker)


@job_task(run_name="parse {group.name}")
def parse_sparse_model(group: WorkGroup) -> list[Outcome]:
    """Check a table's keys and, without a golden side, its values."""
    return group.complete()


@job_task(run_name="compare {group.name}")
def compare_table(group: WorkGroup) -> list[Outcome]:
    """Compare a table, or a step's dense variables, batches or losses."""
    return group.complete()


@job_task()
def publish_report(
    config: CheckpointConfig, survey: Survey, facts: Facts, outcomes: list[Outcome], publisher: Publisher
) -> CheckpointReport:
    """Store the report, and the export if one is asked for."""
    report, is_unchanged = publish.publish_report(config, survey, facts, outcomes, publisher)
    return cached_if(is_unchanged, report)
