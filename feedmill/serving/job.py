"""The job `serving`."""

from feedmill.core.dry_run import DryRun
from feedmill.core.job import Job
from feedmill.core.work.units import explain
from feedmill.serving.config import ServingConfig


class Serving(Job[ServingConfig]):
    config, flow_path = ServingConfig, "feedmill.flows.serving.serving"
    report_path = "feedmill.serving.report:ServingReport"
    builds_arrow_arrays = True

    def dry_run(self, config: ServingConfig) -> DryRun:
        from feedmill.serving.plan import plan_profiles

        return DryRun.of(config, explain(plan_profiles(config).profiles.units))
