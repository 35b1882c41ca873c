"""The commands of the jobs, and of their tools."""

import gc
import logging
import sys
from contextlib import redirect_stdout
from pkgutil import resolve_name

import feedmill
from feedmill.cli import terminal
from feedmill.cli.options import parse_config
from feedmill.core import process
from feedmill.core.errors import ExitStatus
from feedmill.core.report.manifest import FailedRunError, Report, Result
from feedmill.jobs import JOBS, TOOLS

DRY_RUN = {"--dry-run": {"action": "store_true", "help": "show what a run would do, and write nothing"}}


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        terminal.tell(record.getMessage())


_STANDARD_ERROR = _StandardError()


def run_flow(path: str, *arguments: object, as_json: bool) -> ExitStatus:
    process.prepare_for_prefect()
    with redirect_stdout(sys.stderr), terminal.progress_bar():
        # Prefect's import makes a great many objects that live as long as we do: collecting them is wasted time.
        gc.disable()
        flow = resolve_name(path)
        gc.freeze()
        gc.enable()
        log = logging.getLogger("feedmill")
        log.addHandler(_STANDARD_ERROR)
        log.propagate = False
        try:
            result: Result = flow(*arguments)
        except FailedRunError as error:
            result = error.report
    return terminal.print_result(result, as_json, *[result.describe_counts()] if isinstance(result, Report) else [])


def run_job(name: str, words: list[str]) -> ExitStatus:
    job = JOBS[name]
    config, given = parse_config(name, job.config, words, DRY_RUN)
    if given.dry_run:
        return terminal.print_result(feedmill.dry_run(name, config), given.json)
    job.prepare_process(config)
    return run_flow(job.flow_path, config, as_json=given.json)


def run_tool(name: str, words: list[str]) -> ExitStatus:
    tool = TOOLS[name]
    config, given = parse_config(name, tool.config, words, {}, tool.positional_keys)
    return terminal.print_result(tool.run(config), given.json)
