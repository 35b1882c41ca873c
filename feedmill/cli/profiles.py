"""`feedmill tasklogs` and `feedmill serving`."""

from feedmill.cli import process
from feedmill.cli.jobs import DryRun, print_dry_run, print_report, run_flow
from feedmill.cli.options import parse_job
from feedmill.errors import ExitStatus
from feedmill.tasklogs.config import TasklogsConfig


def tasklogs(words: list[str]) -> ExitStatus:
    config, arguments = parse_job("tasklogs", TasklogsConfig, words)
    process.keep_arrow_from_pandas()
    from feedmill.tasklogs.plan import plan_devices

    if arguments.dry_run:
        return print_dry_run("tasklogs", config, DryRun.of(plan_devices(config).devices.explain(), []), arguments.json)
    return print_report(run_flow("tasklogs", config), arguments.json)
