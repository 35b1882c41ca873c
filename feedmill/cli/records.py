"""`feedmill records` and `feedmill recipe`."""

from feedmill.cli import process, terminal
from feedmill.cli.jobs import DryRun, print_dry_run, print_report, run_flow
from feedmill.cli.options import Parser, parse_job
from feedmill.core import storage
from feedmill.core.errors import ExitStatus
from feedmill.core.reading.choosing import Chooser
from feedmill.records.config import RecordsConfig


def records(words: list[str]) -> ExitStatus:
    config, arguments = parse_job("records", RecordsConfig, words)
    process.keep_arrow_from_pandas()
    if not arguments.dry_run:
        return print_report(run_flow("records", config), arguments.json)
    from feedmill.records.plan import check_output, plan_scan

    plan = plan_scan(config)
    check_output(plan)
    return print_dry_run("records", config, DryRun.of_plan(plan.work, plan.warnings), arguments.json)


def recipe(words: list[str]) -> ExitStatus:
    parser = Parser("recipe", "Print a first draft of a recipe for a table, to be edited.")
    parser.add_argument("table", help="a CSV, TSV or Parquet file; of a folder or pattern, the first file is read")
    arguments = parser.parse_args(words)
    from feedmill.records.draft import draft_recipe

    found = Chooser("table").choose([storage.absolute(arguments.table)])
    draft = draft_recipe(found.files[0].uri)
    if arguments.json:
        terminal.print_json({"status": "ok", "recipe": draft})
    else:
        terminal.say(draft)
    return ExitStatus.DONE
