"""The reports of `tokenize` and `merge` in words."""

from typing import TYPE_CHECKING

from feedmill import storage
from feedmill.inputs import name_some
from feedmill.summaries import Chart, Summary, count

if TYPE_CHECKING:
    from feedmill.corpus.merge import MergeReport
    from feedmill.corpus.publish import TokenizeReport


def _describe_datasets(report: "TokenizeReport | MergeReport") -> list[str]:
    return [
        f"{storage.join(report.folder, dataset.name)}.bin and .idx: {count(dataset.documents, 'document')}, "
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
    return Summary(lines, charts=_length_charts(report))


def summarize_merge(report: "MergeReport") -> Summary:
    sources = (name_some([storage.name(prefix) for prefix in members], 10) for members in report.groups.values())
    lines = [f"{line}\n  from {names}" for line, names in zip(_describe_datasets(report), sources, strict=True)]
    return Summary(lines, charts=_length_charts(report))
