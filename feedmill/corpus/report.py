"""The reports of `tokenize` and `merge`, and their summaries."""

from feedmill.core import storage
from feedmill.core.report.manifest import Report
from feedmill.core.report.summaries import Chart, Summary, Table, count, name_some
from feedmill.core.settings import Model
from feedmill.corpus.megatron.indexed import DatasetSummary
from feedmill.corpus.megatron.names import PARTS_SUFFIX, PER_SPLIT_SUFFIX, parse_dataset
from feedmill.corpus.megatron.packing import PackingReport
from feedmill.corpus.mixes.blend import SourceReport


class TokenizerReport(Model):
    name: str
    commit: str | None = None
    """Of a tokenizer from the hub."""
    files_key: str | None = None
    """Differs if a later commit changes the ids or the chat template."""
    fingerprint: str
    file_fingerprint: str | None = None
    """The fingerprint that it has in a release whose fast engines cannot take it."""
    eod: tuple[str, int] | None = None
    """The token that ends plain documents, and its id."""
    vocab_size: int
    added_tokens: dict[str, int]
    """The template's stop words that the vocabulary lacked."""
    engine: str
    why_not_fast: str | None
    fast_texts: int
    routed_texts: int
    """Texts that the fast engine passed on to the reference."""
    sampled_texts: int
    """Texts that both engines encoded, with the same result."""


class SampleTable(Model):
    path: str
    split: str
    rows: int
    """Samples, or packs of them."""
    samples: int
    tokens: int


class TokenizeReport(Report):
    libraries = ("tokenizers", "fastokens", "gigatoken", "transformers", "pyarrow")

    datasets: list[DatasetSummary]
    tables: list[SampleTable] = []
    """In place of `datasets`, in the other output formats."""
    tokenizer: TokenizerReport
    counts: dict[str, int]
    packing: PackingReport | None = None
    sources: list[SourceReport] = []
    """Of a mix."""
    retired_parts: list[str] = []
    """The hashes of the parts that only the previous blend named. They stay until the next publication."""

    def summarize(self) -> Summary:
        counts = ", ".join(f"{name.replace('_', ' ')}: {number:,}" for name, number in self.counts.items())
        used = self.tokenizer
        at = f" at {used.commit:.7}" if used.commit and "@" not in used.name else ""
        tokenizer = f"Tokenizer: {used.name}{at}, run by {used.engine}."
        tokenizer += " Documents end with {} ({}).".format(*used.eod) if used.eod else ""
        lines = _describe_datasets(self) + [
            f"{storage.join(self.folder, each.path)}: {count(each.samples, 'sample')}, {count(each.tokens, 'token')}"
            for each in self.tables
        ]
        lines.append(f"{tokenizer} {counts.capitalize()}." if counts else tokenizer)
        if packing := self.packing:
            packed = f"{count(packing.samples, 'sample')} in {count(packing.packs, 'pack')}"
            lines.append(f"{packed}, {packing.fill_ratio:.1%} full.")
        lines += _how_to_load(self)
        is_mixed = any(each.name or each.valid_tokens or not self.tables for each in self.sources)
        header = ["Source", "Share", "Train tokens", "Valid tokens", "Epochs"]
        tables = [Table("Sources", header, list(map(_source_row, self.sources)))] if is_mixed else []
        return Summary(lines, tables, _length_charts(self))


class Ingredient(Model):
    """A dataset that went into a merge."""

    prefix: str
    sizes: tuple[int, int]
    hashes: tuple[str, str]
    """The SHA-256 of its `.bin` and its `.idx`."""


class MergeReport(Report):
    """Its subsets are the input datasets, and its rows their documents."""

    row_word, subset_word, libraries = "document", "dataset", ()

    datasets: list[DatasetSummary]
    groups: dict[str, list[str]]
    """The inputs of each dataset, in order."""
    tokenizer: dict[str, str] | None
    """The name and fingerprint of the tokenizer, if a manifest beside an input gives them."""
    inherited: dict[str, list[Ingredient]] = {}
    """For each dataset, what had gone into those of its inputs that were merges themselves."""

    def summarize(self) -> Summary:
        sources = (name_some([storage.name(prefix) for prefix in members], 10) for members in self.groups.values())
        lines = [f"{line}\n  from {names}" for line, names in zip(_describe_datasets(self), sources, strict=True)]
        return Summary(lines, charts=_length_charts(self))


def _how_to_load(report: TokenizeReport) -> list[str]:
    prefix, kind = storage.join(report.folder, report.name), report.config.get("output_format", "megatron")
    files = {each.split: storage.join(report.folder, each.path) for each in report.tables}
    if kind == "datasets":
        return [f"Load with: datasets.load_from_disk({prefix!r})", f"In LLaMA-Factory: tokenized_path: {prefix}"]
    if kind == "bridge":
        keys = {"train": "packed_train_data_path", "valid": "packed_val_data_path"}
        return [f"In Megatron-Bridge: {', '.join(f'{keys[split]}={uri!r}' for split, uri in files.items())}"]
    if kind == "parquet":
        packed = ["In TRL: SFTConfig(padding_free=True, max_length=None)"] * bool(report.packing)
        return [f"Load with: datasets.load_dataset('parquet', data_files={files!r})", *packed]
    if any(file.path.endswith(PER_SPLIT_SUFFIX) for file in report.outputs):
        return [f"Train with: --per-split-data-args-path {prefix}{PER_SPLIT_SUFFIX}"]
    first = storage.join(report.folder, report.datasets[0].name)
    return [f"Train with: --data-path {parsed[0] if (parsed := parse_dataset(first)) else first}"]


def _source_row(source: SourceReport) -> list[str]:
    tokens = f"{source.train_tokens:,}", f"{source.valid_tokens:,}"
    return [source.name or "input", f"{source.share:.1%}", *tokens, f"{source.epochs:,.2f}"]


def _describe_datasets(report: TokenizeReport | MergeReport) -> list[str]:
    config, folder = report.config, report.folder
    if config.get("merge") is False:
        folder = config["parts_dir"] or config["output_prefix"] + PARTS_SUFFIX
    return [
        f"{storage.join(folder, dataset.name)}.bin and .idx: {count(dataset.documents, 'document')}, "
        f"{count(dataset.sequences, 'sequence')}, {count(dataset.tokens, 'token')} ({dataset.dtype})"
        for dataset in report.datasets
    ]


def _length_charts(report: TokenizeReport | MergeReport) -> list[Chart]:
    """Datasets that line up, such as ids and labels, share one."""
    distinct = {tuple(dataset.histogram.items()): dataset for dataset in reversed(report.datasets)}.values()
    return [Chart.of_counts(f"Sequences of {it.name}, by length in tokens", it.histogram) for it in reversed(distinct)]
