"""`feedmill tokenize`, `feedmill preview` and `feedmill merge`."""

from dataclasses import replace

from feedmill.cli import terminal
from feedmill.cli.jobs import DryRun, print_dry_run, print_report, run_flow
from feedmill.cli.options import parse_job, whole_number
from feedmill.cli.sequences import print_sequence
from feedmill.core import storage
from feedmill.core.errors import ExitStatus
from feedmill.core.report.summaries import count
from feedmill.corpus.config import MergeConfig, TokenizeConfig


def tokenize(words: list[str]) -> ExitStatus:
    config, arguments = parse_job("tokenize", TokenizeConfig, words)
    if config.merge_group_keys:
        return _merge(config.as_merge(), arguments.dry_run, arguments.json)
    if not arguments.dry_run:
        from feedmill.corpus.tokenizer_prefetch import start_on_tokenizer

        start_on_tokenizer(config)
        return print_report(run_flow("tokenize", config), arguments.json)
    from feedmill.corpus.estimate import estimate
    from feedmill.corpus.plan import find_inputs, find_tokenizer, plan_tokenizing

    inputs, tokenizer = find_inputs(config), find_tokenizer(config)
    plan = plan_tokenizing(config, inputs, tokenizer.spec)
    guess = estimate(plan, tokenizer.files)
    is_empty = not guess.tokens or 0 in guess.tokens_by_source.values()
    warnings = plan.warnings + ["A source's sample gives no token. See why with feedmill preview."] * is_empty
    dry_run = replace(DryRun.of(plan.explain(), warnings), estimate=guess)
    return print_dry_run("tokenize", config, dry_run, arguments.json)


def preview(words: list[str]) -> ExitStatus:
    rows_flag = {"type": whole_number, "default": 3, "metavar": "N", "help": "how many rows to show (default: 3)"}
    config, arguments = parse_job("preview", TokenizeConfig, words, {"--rows": rows_flag})
    from feedmill.corpus.preview import preview

    shown = preview(config, arguments.rows)
    if arguments.json:
        terminal.print_json(
            {"status": "ok", "rows": [row.model_dump() for row in shown.rows], "warnings": shown.warnings}
        )
        return ExitStatus.DONE
    for row in shown.rows:
        dropped = f": dropped as {row.dropped}" + (f" ({row.detail})" if row.detail else "") if row.dropped else ""
        terminal.say(f"--- {storage.name(row.source)}, line {row.line}{dropped}")
        for sequence in row.sequences:
            print_sequence(sequence.dataset.removeprefix("packed_").rpartition("_")[0], sequence)
    kept = sum(not row.dropped for row in shown.rows)
    packing = " Rows are shown before packing." if config.pack else ""
    terminal.say(f"--- {count(len(shown.rows), 'row')}: {kept:,} kept, {len(shown.rows) - kept:,} dropped.{packing}")
    for warning in shown.warnings:
        terminal.tell(f"Warning: {warning}")
    return ExitStatus.DONE


def merge(words: list[str]) -> ExitStatus:
    config, arguments = parse_job("merge", MergeConfig, words)
    return _merge(config, arguments.dry_run, arguments.json)


def _merge(config: MergeConfig, is_dry_run: bool, as_json: bool) -> ExitStatus:
    if not is_dry_run:
        return print_report(run_flow("merge", config), as_json)
    from feedmill.corpus.merging.publish import plan_merge

    plan = plan_merge(config)
    return print_dry_run("merge", config, DryRun.of(plan.explain(), plan.warnings), as_json)
