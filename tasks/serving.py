"""The tasks of `serving`."""

from feedmill.serving import plan, publish
from feedmill.tasks.common import job_task, publishing_task, unit_task

plan_profiles = job_task(plan.plan_profiles, about="Find every process's profile.")
load_profile = unit_task("load_profile", "load", "Read a profile's events.")
merge_profiles = publishing_task(publish.merge_profiles, "merge_profiles", "Join all events by request, and publish.")
