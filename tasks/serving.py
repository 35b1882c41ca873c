"""The tasks of `serving`."""

from feedmill.core.publish.publisher import Publisher
from feedmill.core.work.bundles import DoneBundle
from feedmill.serving import plan, publish
from feedmill.serving.config import ServingConfig
from feedmill.serving.plan import ServingPlan
from feedmill.serving.report import ServingReport
from feedmill.tasks.common import BundleGroup, cached_if, job_task


@job_task()
def plan_profiles(config: ServingConfig) -> ServingPlan:
    """Find every process's profile."""
    return plan.plan_profiles(config)


@job_task(run_name="load {group.name}")
def load_profile(group: BundleGroup) -> list[DoneBundle]:
    """Read the events of the profiles that have no receipt yet."""
    return group.complete()


@job_task()
def merge_profiles(profiles: ServingPlan, done: list[DoneBundle], publisher: Publisher) -> ServingReport:
    """Put all events in one order, give each request one id, and publish."""
    report, is_unchanged = publish.merge_profiles(profiles, done, publisher)
    return cached_if(is_unchanged, report)
