"""`feedmill tasklogs` and `feedmill serving`."""

from feedmill.cli import process
from feedmill.cli.jobs import DryRun, print_dry_run, print_report, run_flow
from feedmill.cli.options import parse_job
from feedmill.core.errors import ExitStatus
from feedmill.serving.config import ServingConfig
from feedmill.tasklogs.config import TasklogsConfig


def tasklogs(words: list[str]) -> ExitStatus:
    config, arguments = parse_job("tasklogs", TasklogsConfig, words)
    process.keep_arrow_from_pandas()
    from feedmill.tasklogs.plan import plan_devices

    if arguments.dry_run:
        return print_dry_run("tasklogs", config, DryRun.of(plan_devices(config).devices.explain(), []), arguments.json)
    return print_report(run_flow("tasklogs", config), arguments.json)


def serving(words: list[str]) -> ExitStatus:
    config, arguments = parse_job("serving", ServingConfig, words)
    process.keep_arrow_from_pandas()
    from feedmill.serving.plan import plan_profiles

    if arguments.dry_run:
        return print_dry_run("serving", config, DryRun.of(plan_profiles(config).profiles.explain(), []), arguments.json)
    return print_report(run_flow("serving", config), arguments.json)
