"""What all job commands share: run the flow or describe what it would do, then print the result."""

import gc
import logging
import sys
from collections.abc import Iterable
from contextlib import redirect_stdout
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import yaml

from feedmill.cli import terminal
from feedmill.core.errors import ExitStatus
from feedmill.core.report.manifest import Report
from feedmill.core.report.summaries import count
from feedmill.core.settings import JobConfig, Model
from feedmill.core.work.subsets import Plan
from feedmill.flows.server import prepare_environment
from feedmill.jobs import JOBS

if TYPE_CHECKING:
    from feedmill.corpus.estimate import Estimate

SHOWN_SUBSETS = 20


class PlannedSubset(Model):
    name: str
    size_bytes: int
    action: str
    why: str | None


@dataclass(frozen=True)
class DryRun:
    subsets: list[PlannedSubset]
    warnings: list[str]
    estimate: "Estimate | None" = None

    @classmethod
    def of(cls, explained: Iterable[tuple[str, int, str | None]], warnings: list[str]) -> "DryRun":
        subsets = [
            PlannedSubset(name=name, size_bytes=size_bytes, action="rebuild" if why else "reuse", why=why)
            for name, size_bytes, why in explained
        ]
        return cls(subsets, warnings)

    @classmethod
    def of_plan(cls, plan: Plan, warnings: list[str]) -> "DryRun":
        return cls.of(((subset.name, subset.size_bytes, why) for subset, why in plan.explain()), warnings)


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        terminal.tell(record.getMessage())


_STANDARD_ERROR = _StandardError()


def run_flow(job: str, config: JobConfig) -> Any:
    return call_flow(JOBS[job].flow_path, config)


def call_flow(path: str, *arguments: object) -> Any:
    prepare_environment()
    with redirect_stdout(sys.stderr), terminal.progress_bar():
        # Prefect's import makes a great many objects that live as long as we do: collecting them is wasted time.
        gc.disable()
        flow = resolve_name(path)
        gc.freeze()
        gc.enable()
        log = logging.getLogger("feedmill")
        log.addHandler(_STANDARD_ERROR)
        log.propagate = False
        return flow(*arguments)


def print_report(report: Report, as_json: bool) -> ExitStatus:
    if as_json:
        terminal.print_json(report.model_dump(mode="json"))
    else:
        terminal.show(JOBS[report.job].summarize(report))
        terminal.say(report.describe_counts())
    for warning in report.warnings:
        terminal.tell(f"Warning: {warning}")
    return ExitStatus.DONE


def print_dry_run(job: str, config: JobConfig, dry_run: DryRun, as_json: bool) -> ExitStatus:
    settings, unused = config.model_dump(mode="json"), config.keys_without_effect()
    to_build = [subset for subset in dry_run.subsets if subset.why]
    total, reused = len(dry_run.subsets), len(dry_run.subsets) - len(to_build)
    if as_json:
        terminal.print_json(
            {
                "job": job,
                "status": "dry_run",
                "config": settings,
                "keys_without_effect": unused,
                "subsets": {"total": total, "reused": reused},
                "plan": [subset.model_dump() for subset in dry_run.subsets],
                "warnings": dry_run.warnings,
                **({"estimate": dry_run.estimate.model_dump()} if dry_run.estimate else {}),
            }
        )
        return ExitStatus.DONE
    terminal.say(yaml.safe_dump(settings, allow_unicode=True, sort_keys=False))
    if unused:
        terminal.say(f"Keys without effect: {', '.join(unused)}")
    terminal.say(
        f"A run would reuse {reused:,} of {count(total, 'subset')}, and rebuild {len(to_build):,}.",
        *(f"  {subset.name} ({terminal.size(subset.size_bytes)}): {subset.why}" for subset in to_build[:SHOWN_SUBSETS]),
    )
    if len(to_build) > SHOWN_SUBSETS:
        terminal.say(f"  and {len(to_build) - SHOWN_SUBSETS:,} more; --json lists all")
    if guess := dry_run.estimate:
        terminal.say(
            f"From a sample: about {guess.tokens:,} tokens in {terminal.size(guess.output_bytes)}"
            + (f", and {terminal.size(guess.work_bytes)} more in the work folder." if guess.work_bytes else "."),
            *(f"  {name}: about {tokens:,} tokens" for name, tokens in guess.tokens_by_source.items()),
        )
    for warning in dry_run.warnings:
        terminal.tell(f"Warning: {warning}")
    return ExitStatus.DONE
