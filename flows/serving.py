"""The flow `serving`."""

from feedmill.flows.defining import job_flow
from feedmill.flows.running import map_units, run
from feedmill.flows.showing import present
from feedmill.profiling.baseline import fail_if_slower
from feedmill.serving.config import ServingConfig
from feedmill.serving.report import ServingReport
from feedmill.tasks import serving as tasks
from feedmill.tasks.common import claim_output


@job_flow
def serving(config: ServingConfig) -> ServingReport:
    """Merge a server's profiles into one trace and each request's latencies, reusing every unchanged profile."""
    config.target.refuse_inside(config.input)
    with claim_output(config.target, "serving") as publisher:
        plan = run(tasks.plan_profiles, config)
        done = map_units(tasks.load_profile, "Loading", plan.profiles.units, plan.execution)
        report = present(run(tasks.merge_profiles, plan, done, publisher), publisher)
    return fail_if_slower(report)
