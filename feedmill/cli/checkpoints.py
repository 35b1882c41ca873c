"""`feedmill diff` and `feedmill checkpoint`."""

from feedmill.checkpoints.config import CheckpointConfig, DiffConfig
from feedmill.checkpoints.findings import EXIT_STATUSES
from feedmill.checkpoints.judging import Facts
from feedmill.checkpoints.report import SHOWN_FINDINGS, describe
from feedmill.cli import terminal
from feedmill.cli.options import parse_job
from feedmill.core.errors import ExitStatus
from feedmill.core.report.manifest import FORMAT_VERSION


def _print(report: Facts, as_json: bool) -> ExitStatus:
    if as_json:
        terminal.print_json(report)
    else:
        terminal.say(*describe(report))
        for note in report["notes"][:SHOWN_FINDINGS]:
            terminal.tell(f"Warning: {note['message']}")
    return EXIT_STATUSES[report["verdict"]]


def diff(words: list[str]) -> ExitStatus:
    config, arguments = parse_job("diff", DiffConfig, words, {}, positional_keys=("test", "golden"))
    from feedmill.checkpoints.examination import diff

    facts = diff(config)
    status = "failed" if EXIT_STATUSES[facts["verdict"]] else "ok"
    return _print({"job": "diff", "format_version": FORMAT_VERSION, "status": status} | facts, arguments.json)


def checkpoint(words: list[str]) -> ExitStatus:
    config, arguments = parse_job("checkpoint", CheckpointConfig, words)
    from feedmill.checkpoints.plan import explain
    from feedmill.checkpoints.report import VerdictError
    from feedmill.cli.jobs import DryRun, print_dry_run, run_flow

    if arguments.dry_run:
        return print_dry_run("checkpoint", config, DryRun.of(*explain(config)), arguments.json)
    try:
        report = run_flow("checkpoint", config)
    except VerdictError as error:
        report = error.report
    return _print(report.model_dump(mode="json"), arguments.json)
