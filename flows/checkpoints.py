"""The flow `checkpoint`."""

import time
from collections.abc import Sequence
from functools import partial

from feedmill.checkpoints.config import CheckpointConfig
from feedmill.checkpoints.examination import Work, examine
from feedmill.checkpoints.health import TableCheck
from feedmill.checkpoints.judging import Facts, conclude
from feedmill.checkpoints.plan import CheckUnit, earlier_steps, refuse_writing_into_inputs, stage_of
from feedmill.checkpoints.report import CheckpointReport, VerdictError
from feedmill.checkpoints.survey import Survey
from feedmill.core.work.units import Done
from feedmill.core.work.workers import Workload, choose_execution
from feedmill.flows.defining import job_flow
from feedmill.flows.running import map_units, run
from feedmill.flows.showing import present
from feedmill.tasks import checkpoints as tasks
from feedmill.tasks.common import claim_output


@job_flow
def checkpoint(config: CheckpointConfig) -> CheckpointReport:
    """Wait for a dump, then check its health or compare it with a golden one. A bad verdict fails the run."""
    refuse_writing_into_inputs(config)
    deadline = time.monotonic() + config.timeout_seconds
    with claim_output(config.target, "checkpoint") as publisher:
        while True:
            survey = tasks.wait_for_dump(config, deadline)
            facts, outcomes = _examine(config, survey)
            has_changed = any(problem["code"] == "changed" for problem in facts["problems"])
            if not has_changed or config.ready == "now" or time.monotonic() >= deadline:
                break
        report = present(run(tasks.publish_report, config, survey, facts, outcomes, publisher), publisher)
    if report.status != "ok":
        raise VerdictError.of(report)
    return report


def _examine(config: CheckpointConfig, survey: Survey) -> tuple[Facts, list[Done[CheckUnit]]]:
    outcomes: list[Done[CheckUnit]] = []
    if survey.found.may_pass_with_time and (config.ready != "now" or config.listing):
        return conclude(config, survey, {}, []), outcomes  # not even the finished tables of such a dump are read

    def run_all(work: Sequence[Work]) -> list[Facts]:
        is_parsing = all(isinstance(each, TableCheck) for each in work)
        # The work is NumPy's and holds no GIL, so processes never pay unless they are asked for.
        execution = choose_execution(config, Workload(subsets=len(work), python_seconds=0, native_seconds=0))
        task, step = (tasks.parse_sparse_model, "Checking") if is_parsing else (tasks.compare_table, "Comparing")
        done = map_units(task, step, [CheckUnit(stage_of(config), each, execution.threads) for each in work], execution)
        outcomes.extend(done)
        return [item.unit.facts for item in done]

    look_again = partial(run, tasks.list_again, config, config.marker)
    return examine(config, survey, run_all, look_again, earlier_steps(config, survey)), outcomes
