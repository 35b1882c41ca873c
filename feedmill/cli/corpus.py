"""`feedmill tokenize` and `feedmill merge`."""

from typing import TYPE_CHECKING

from feedmill import storage
from feedmill.cli.jobs import DryRun, print_dry_run, print_report, run_flow
from feedmill.cli.options import parse_job
from feedmill.cli.terminal import count
from feedmill.corpus.config import MergeConfig, TokenizeConfig
from feedmill.errors import ExitStatus
from feedmill.inputs import name_some

if TYPE_CHECKING:
    from feedmill.corpus.assemble import TokenizeReport
    from feedmill.corpus.merge import MergeReport


def _describe_datasets(report: "TokenizeReport | MergeReport") -> list[str]:
    return [
        f"{storage.join(report.folder, dataset.name)}.bin and .idx: {count(dataset.documents, 'document')}, "
        f"{count(dataset.sequences, 'sequence')}, {count(dataset.tokens, 'token')} ({dataset.dtype})"
        for dataset in report.datasets
    ]


def _describe_tokenized(report: "TokenizeReport") -> list[str]:
    counts = ", ".join(f"{name.replace('_', ' ')}: {number:,}" for name, number in report.counts.items())
    tokenizer = f"Tokenizer: {report.tokenizer.name}, run by {report.tokenizer.engine}."
    return [*_describe_datasets(report), f"{tokenizer} {counts.capitalize()}{'.' if counts else ''}".strip()]


def _describe_merged(report: "MergeReport") -> list[str]:
    sources = (name_some([storage.name(prefix) for prefix in members], 10) for members in report.groups.values())
    return [f"{line}\n  from {names}" for line, names in zip(_describe_datasets(report), sources, strict=True)]


def tokenize(words: list[str]) -> ExitStatus:
    config, arguments = parse_job("tokenize", TokenizeConfig, words)
    if config.merge_group_keys:
        return _merge(config.as_merge(), arguments.dry_run, arguments.json)
    if not arguments.dry_run:
        from feedmill.corpus.head_start import start_on_tokenizer

        start_on_tokenizer(config)
        return print_report(run_flow("corpus", "tokenize", config), arguments.json, _describe_tokenized)
    from feedmill.corpus.plan import find_inputs, find_tokenizer, plan_tokenizing

    plan = plan_tokenizing(config, find_inputs(config), find_tokenizer(config).spec)
    explained = ((subset.name, subset.size_bytes, why) for subset, why in plan.work.explain())
    return print_dry_run("tokenize", config, DryRun.of(explained, plan.warnings), arguments.json)


def merge(words: list[str]) -> ExitStatus:
    config, arguments = parse_job("merge", MergeConfig, words)
    return _merge(config, arguments.dry_run, arguments.json)


def _merge(config: MergeConfig, is_dry_run: bool, as_json: bool) -> ExitStatus:
    if not is_dry_run:
        return print_report(run_flow("corpus", "merge", config), as_json, _describe_merged)
    from feedmill.corpus.merge import plan_merge

    plan = plan_merge(config)
    return print_dry_run("merge", config, DryRun.of(plan.explain(), []), as_json)
