"""The flow `checkpoint`."""

import time
from collections.abc import Sequence

from feedmill.checkpoints.config import CheckpointConfig
from feedmill.checkpoints.examination import Work, examine
from feedmill.checkpoints.health import TableCheck
from feedmill.checkpoints.judging import Facts, conclude
from feedmill.checkpoints.plan import Outcome, refuse_writing_into_inputs
from feedmill.checkpoints.report import CheckpointReport, VerdictError
from feedmill.checkpoints.survey import Survey
from feedmill.core import progress
from feedmill.core.work.workers import Workload, choose_execution
from feedmill.flows.defining import job_flow
from feedmill.flows.running import in_groups, map_task, run, run_here
from feedmill.flows.showing import present
from feedmill.tasks import checkpoints as tasks
from feedmill.tasks.common import claim_output


@job_flow
def checkpoint(config: CheckpointConfig) -> CheckpointReport:
    """Wait for a dump, then check its health or compare it with a golden one. A bad verdict fails the run."""
    config = config.resolved()
    refuse_writing_into_inputs(config)
    deadline = time.monotonic() + config.timeout_seconds
    with run_here(claim_output, config.target, "checkpoint") as publisher:
        while True:
            survey = run_here(tasks.wait_for_dump, config, deadline)
            facts, outcomes = _examine(config, survey)
            has_changed = any(problem["code"] == "changed" for problem in facts["problems"])
            if not has_changed or config.ready == "now" or time.monotonic() >= deadline:
                break
        report = present(run(tasks.publish_report, config, survey, facts, outcomes, publisher), publisher)
    if report.status != "ok":
        raise VerdictError(report)
    return report


def _examine(config: CheckpointConfig, survey: Survey) -> tuple[Facts, list[Outcome]]:
    outcomes: list[Outcome] = []
    if survey.found.may_pass_with_time and config.ready != "now":
        return conclude(config, survey, {}), outcomes  # not even the finished tables of such a dump are read

    def run_all(work: Sequence[Work]) -> list[Facts]:
        is_parsing = all(isinstance(each, TableCheck) for each in work)
        progress.begin("Checking" if is_parsing else "Comparing", 0)
        # The work is NumPy's and holds no GIL, so processes never pay unless they are asked for.
        execution = choose_execution(config, Workload(subsets=len(work), python_seconds=0, native_seconds=0))
        groups = [tasks.WorkGroup(config, group, execution.threads) for group in in_groups(list(work))]
        task = tasks.parse_sparse_model if is_parsing else tasks.compare_table
        done = [outcome for group in map_task(task, groups, execution) for outcome in group]
        outcomes.extend(done)
        return [outcome.facts for outcome in done]

    return examine(config, survey, run_all, lambda: run(tasks.list_again, config)), outcomes
