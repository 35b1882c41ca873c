"""The tasks of `checkpoint`."""

from feedmill.checkpoints import publish, readiness, survey
from feedmill.tasks.common import job_task, publishing_task, unit_task

wait_for_dump = job_task(readiness.wait_until_ready, "wait_for_dump", "Wait for the dump, and check its structure.")
list_again = job_task(survey.take_survey, "list_again", "See whether the files are still the ones that were read.")
parse_sparse_model = unit_task("parse_sparse_model", "", "Check a table's keys and, without a golden side, its values.")
compare_table = unit_task("compare_table", "", "Compare a table, or a step's dense variables, batches or losses.")
publish_report = publishing_task(publish.publish_report, "publish_report", "Store the report, and any export.")
