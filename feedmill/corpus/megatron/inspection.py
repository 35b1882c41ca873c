"""Looking into datasets, ours or anyone's."""

from collections import Counter
from collections.abc import Iterator
from itertools import zip_longest

import numpy as np

from feedmill.core import storage
from feedmill.core.report.summaries import count
from feedmill.corpus.megatron.display import Decode, Shown, as_numbers, show
from feedmill.corpus.megatron.indexed import DamagedDatasetError, DatasetSummary, Index, length_histogram, open_index

PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
SAMPLE_TOKENS, BAR_WIDTH = 200, 40
# Enough to get past a long prompt to what is trained.
LABELLED_SAMPLE_TOKENS = 4096


class DatasetInspection(DatasetSummary):
    empty_documents: int
    lengths: dict[str, float]
    """Of sequences, in tokens."""
    samples: list[Shown]

    def lines(self, is_brief: bool) -> Iterator[str]:
        yield self.name
        yield (
            f"  {count(self.documents, 'document')} ({self.empty_documents:,} empty), "
            f"{count(self.sequences, 'sequence')}, {count(self.tokens, 'token')}, {self.dtype}"
        )
        if not is_brief:
            yield "  sequence lengths: " + ", ".join(f"{name} {value:,.12g}" for name, value in self.lengths.items())
            for span, number in self.histogram.items():
                yield f"  {span:>17} {number:>12,} {'#' * -(-BAR_WIDTH * number // max(self.histogram.values()))}"
            for position, sample in enumerate(self.samples):
                yield from sample.lines(f"sequence {position}")


def _count_lengths(index: Index) -> Counter[int]:
    counts: Counter[int] = Counter()
    for block in index.lengths():
        values, times = np.unique(block, return_counts=True)
        counts.update(dict(zip(values.tolist(), times.tolist(), strict=True)))
    return counts


def _percentiles(counts: Counter[int]) -> dict[str, float]:
    if not counts:
        return {}
    values = sorted(counts)
    running = np.cumsum([counts[value] for value in values])
    ranks = {name: max(1, -(-percent * counts.total() // 100)) for name, percent in PERCENTILES.items()}
    mean = sum(value * times for value, times in counts.items()) / counts.total()
    return {name: values[np.searchsorted(running, rank)] for name, rank in ranks.items()} | {"mean": round(mean, 1)}


def _histogram(counts: Counter[int]) -> dict[str, int]:
    by_bits: Counter[int] = Counter()
    for length, times in counts.items():
        by_bits[length.bit_length()] += times
    return length_histogram(by_bits)


def _count_empty_documents(index: Index) -> int:
    empty = last = 0
    for block in index.boundaries():
        empty += int((np.diff(block, prepend=last) == 0).sum())
        last = int(block[-1])
    return empty


def _first_sequences(prefix: str, samples: int) -> list[list[int]]:
    with open_index(prefix) as index, storage.open_file(f"{prefix}.bin") as data:
        return [index.read_sequence(data, position).tolist() for position in range(min(samples, index.sequence_count))]


def _show_samples(prefix: str, samples: int, decode: Decode | None, labels_prefix: str | None) -> Iterator[Shown]:
    all_labels = _first_sequences(labels_prefix, samples) if labels_prefix else []
    for ids, labels in zip_longest(_first_sequences(prefix, samples), all_labels):
        is_text = decode and all(isinstance(token, int) and token >= 0 for token in ids)
        most = LABELLED_SAMPLE_TOKENS if labels else SAMPLE_TOKENS
        yield show(storage.name(prefix), ids, labels, decode if decode and is_text else as_numbers, most)


def inspect_dataset(
    prefix: str, samples: int, decode: Decode | None, labels_prefix: str | None = None
) -> DatasetInspection:
    with open_index(prefix) as index:
        tokens = index.check(f"{prefix}.bin")
        counts = _count_lengths(index)
        return DatasetInspection(
            name=prefix,
            dtype=index.dtype.name,
            documents=index.document_count,
            sequences=index.sequence_count,
            tokens=tokens,
            empty_documents=_count_empty_documents(index),
            lengths=_percentiles(counts),
            histogram=_histogram(counts),
            samples=list(_show_samples(prefix, samples, decode, labels_prefix)),
        )


def dataset_problem(prefix: str) -> str | None:
    try:
        with open_index(prefix) as index:
            index.check(f"{prefix}.bin")
    except DamagedDatasetError as error:
        return str(error)
    return None
