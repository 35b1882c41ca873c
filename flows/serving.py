"""The flow `serving`."""

from feedmill.flows.defining import job_flow
from feedmill.flows.running import map_bundles, run, run_here
from feedmill.flows.showing import present
from feedmill.serving.config import ServingConfig
from feedmill.serving.load import load_profile
from feedmill.serving.report import ServingReport
from feedmill.tasks import serving as tasks
from feedmill.tasks.common import claim_output


@job_flow
def serving(config: ServingConfig) -> ServingReport:
    """Merge a server's profiles into one trace and each request's latencies, reusing every unchanged profile."""
    config = config.resolved()
    config.target.refuse_inside(config.input)
    with run_here(claim_output, config.target, "serving") as publisher:
        plan = run(tasks.plan_profiles, config)
        done = map_bundles(tasks.load_profile, "Loading", plan.profiles, load_profile, plan.execution)
        return present(run(tasks.merge_profiles, plan, done, publisher), publisher)
