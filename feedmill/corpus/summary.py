"""The reports of `tokenize` and `merge` in words."""

from typing import TYPE_CHECKING

from feedmill import storage
from feedmill.inputs import name_some
from feedmill.outputs import PARTS_SUFFIX
from feedmill.summaries import Chart, Summary, Table, count

if TYPE_CHECKING:
    from feedmill.corpus.merge import MergeReport
    from feedmill.corpus.publish import TokenizeReport


def _describe_datasets(report: "TokenizeReport | MergeReport") -> list[str]:
    is_in_parts = report.config.get("merge") is False
    folder = (
        report.config["parts_dir"] or report.config["output_prefix"] + PARTS_SUFFIX if is_in_parts else report.folder
    )
    return [
        f"{storage.join(folder, dataset.name)}.bin and .idx: {count(dataset.documents, 'document')}, "
        f"{count(dataset.sequences, 'sequence')}, {count(dataset.tokens, 'token')} ({dataset.dtype})"
        for dataset in report.datasets
    ]


def _length_charts(report: "TokenizeReport | MergeReport") -> list[Chart]:
    """Datasets that line up, such as ids and labels, share one."""
    distinct = {tuple(dataset.histogram.items()): dataset for dataset in reversed(report.datasets)}.values()
    return [
        Chart.of_counts(f"Sequences of {each.name}, by length in tokens", each.histogram) for each in reversed(distinct)
    ]


def summarize(report: "TokenizeReport") -> Summary:
    counts = ", ".join(f"{name.replace('_', ' ')}: {number:,}" for name, number in report.counts.items())
    tokenizer = f"Tokenizer: {report.tokenizer.name}, run by {report.tokenizer.engine}."
    lines = [*_describe_datasets(report), f"{tokenizer} {counts.capitalize()}." if counts else tokenizer]
    if packing := report.packing:
        lines.append(
            f"{count(packing.samples, 'sample')} in {count(packing.packs, 'pack')}, {packing.fill_ratio:.1%} full."
        )
    if report.sources:
        blend = storage.join(report.folder, f"{report.name}.blend.json")
        lines.append(f"Train with: --per-split-data-args-path {blend}")
    sources = [
        [
            each.name or "input",
            f"{each.share:.1%}",
            f"{each.train_tokens:,}",
            f"{each.valid_tokens:,}",
            f"{each.epochs:,.2f}",
        ]
        for each in report.sources
    ]
    tables = (
        [Table("Sources", ["Source", "Share", "Train tokens", "Valid tokens", "Epochs"], sources)] if sources else []
    )
    return Summary(lines, tables, _length_charts(report))


def summarize_merge(report: "MergeReport") -> Summary:
    sources = (name_some([storage.name(prefix) for prefix in members], 10) for members in report.groups.values())
    lines = [f"{line}\n  from {names}" for line, names in zip(_describe_datasets(report), sources, strict=True)]
    return Summary(lines, charts=_length_charts(report))
