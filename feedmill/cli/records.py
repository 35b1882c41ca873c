"""`feedmill records` and `feedmill recipe`."""

from typing import TYPE_CHECKING

from feedmill import storage
from feedmill.cli import terminal
from feedmill.cli.jobs import DryRun, print_dry_run, print_report, run_flow
from feedmill.cli.options import Parser, parse_job
from feedmill.cli.terminal import count
from feedmill.errors import ExitStatus
from feedmill.inputs import find_files, name_some
from feedmill.records.config import SPLITS, RecordsConfig

if TYPE_CHECKING:
    from feedmill.records.publish import RecordsReport


def _describe(report: "RecordsReport") -> list[str]:
    lines, feature_map = [], report.feature_map
    for split in SPLITS:
        if files := [file for file in report.files if file.path.startswith(f"{split}/")]:
            rows, records = sum(file.rows for file in files), sum(file.records for file in files)
            where = storage.join(report.folder, split)
            lines.append(f"{where}: {count(rows, 'row')} in {count(records, 'record')}, {count(len(files), 'file')}")
    lines.append(
        f"{storage.join(report.folder, feature_map.path)} ({feature_map.mode}): "
        f"{count(feature_map.new_ids, 'new id')}; the embedding table needs {count(feature_map.table_size, 'row')}."
    )
    if unowned := [f"{name} {cells:,}" for name, cells in feature_map.cells_without_own_id.items()]:
        lines.append(f"Cells with an unknown or hashed id: {name_some(unowned)}.")
    return lines + [f"{name.replace('_', ' ').capitalize()}: {number:,}." for name, number in report.counts.items()]


def records(words: list[str]) -> ExitStatus:
    config, arguments = parse_job("records", RecordsConfig, words)
    if not arguments.dry_run:
        return print_report(run_flow("records", "records", config), arguments.json, _describe)
    from feedmill.records.plan import check_output, plan_scan

    plan = plan_scan(config)
    check_output(plan)
    return print_dry_run("records", config, DryRun.of_plan(plan.work, plan.warnings), arguments.json)


def recipe(words: list[str]) -> ExitStatus:
    parser = Parser("recipe", "Print a first draft of a recipe for a table, to be edited.")
    parser.add_argument("table", help="a CSV, TSV or Parquet file; of a folder or pattern, the first file is read")
    arguments = parser.parse_args(words)
    from feedmill.records.draft import draft_recipe

    found = find_files(storage.absolute(arguments.table), None, lambda uri: storage.name(uri).startswith("_"))
    draft = draft_recipe(found.files[0].uri)
    if arguments.json:
        terminal.print_json({"status": "ok", "recipe": draft})
    else:
        terminal.say(draft)
    return ExitStatus.DONE
