"""The tasks of `tasklogs`."""

from feedmill.tasklogs import plan, publish
from feedmill.tasks.common import job_task, publishing_task, unit_task

plan_devices = job_task(plan.plan_devices, about="Find every device's folder.")
match_logs = unit_task("match_logs", "match", "Decode and pair a device's records.")
publish_tasklogs = publishing_task(publish.publish_tasklogs, "publish_tasklogs", "Sum up all devices, and publish.")
