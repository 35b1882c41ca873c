"""The flow `tasklogs`."""

from feedmill.flows.defining import job_flow
from feedmill.flows.running import map_units, run
from feedmill.flows.showing import present
from feedmill.profiling.baseline import fail_if_slower
from feedmill.tasklogs.config import TasklogsConfig
from feedmill.tasklogs.report import TasklogsReport
from feedmill.tasks import tasklogs as tasks
from feedmill.tasks.common import claim_output


@job_flow
def tasklogs(config: TasklogsConfig) -> TasklogsReport:
    """Turn an NPU's task logs into tasks, a summary and a timeline, reusing every device that is unchanged."""
    config.target.refuse_inside(config.input)
    with claim_output(config.target, "tasklogs") as publisher:
        plan = run(tasks.plan_devices, config)
        done = map_units(tasks.match_logs, "Matching", plan.devices.units, plan.execution)
        report = present(run(tasks.publish_tasklogs, plan, done, publisher), publisher)
    return fail_if_slower(report)
