"""The job `tasklogs`."""

from feedmill.core.dry_run import DryRun
from feedmill.core.job import Job
from feedmill.core.work.units import explain
from feedmill.tasklogs.config import TasklogsConfig


class Tasklogs(Job[TasklogsConfig]):
    config, flow_path = TasklogsConfig, "feedmill.flows.tasklogs.tasklogs"
    report_path = "feedmill.tasklogs.report:TasklogsReport"
    builds_arrow_arrays = True

    def dry_run(self, config: TasklogsConfig) -> DryRun:
        from feedmill.tasklogs.plan import plan_devices

        return DryRun.of(config, explain(plan_devices(config).devices.units))
