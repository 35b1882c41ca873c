"""Looking into datasets, ours or anyone's."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from feedmill import storage
from feedmill.config import Model
from feedmill.corpus.indexed import DamagedDatasetError, DatasetSummary, Index, open_index
from feedmill.corpus.tokenizer.files import absolute_if_path

PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
SAMPLE_TOKENS = 200

Decode = Callable[[list[int]], str]


class Sample(Model):
    sequence: int
    length: int
    ids: list[int | float]
    """The first ones."""
    text: str | None


class Inspection(DatasetSummary):
    empty_documents: int
    lengths: dict[str, float]
    """Of sequences, in tokens."""
    histogram: dict[str, int]
    samples: list[Sample]


def load_decoder(name: str, trust_remote_code: bool = False) -> Decode:
    from feedmill.corpus.tokenizer.engines import build_engines
    from feedmill.corpus.tokenizer.resolve import resolve

    resolved = resolve(absolute_if_path(name), work_folder=None, trust_remote_code=trust_remote_code)
    return build_engines(resolved.spec, resolved.files, wants_fast=False).reference.decode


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
    """By powers of two."""
    by_bits: Counter[int] = Counter()
    for length, times in counts.items():
        by_bits[length.bit_length()] += times
    return {
        f"{2**bits // 2}-{2**bits - 1}" if bits > 1 else str(bits): by_bits[bits]
        for bits in range(min(by_bits, default=0), max(by_bits, default=-1) + 1)
    }


def _count_empty_documents(index: Index) -> int:
    empty = last = 0
    for block in index.boundaries():
        empty += int((np.diff(block, prepend=last) == 0).sum())
        last = int(block[-1])
    return empty


def _sample(position: int, ids: Any, decode: Decode | None) -> Sample:
    shown = ids[:SAMPLE_TOKENS].tolist()
    is_text = ids.dtype.kind in "iu" and decode is not None
    text = decode([token for token in shown if token >= 0]) if is_text and decode else None
    return Sample(sequence=position, length=len(ids), ids=shown, text=text)


def inspect_dataset(prefix: str, samples: int, decode: Decode | None) -> Inspection:
    with open_index(prefix) as index:
        tokens = index.check(f"{prefix}.bin")
        counts = _count_lengths(index)
        with storage.open_file(f"{prefix}.bin") as data:
            positions = range(min(samples, index.sequence_count))
            shown = [_sample(position, index.read_sequence(data, position), decode) for position in positions]
        return Inspection(
            name=prefix,
            dtype=index.dtype.name,
            documents=index.document_count,
            sequences=index.sequence_count,
            tokens=tokens,
            empty_documents=_count_empty_documents(index),
            lengths=_percentiles(counts),
            histogram=_histogram(counts),
            samples=shown,
        )


def dataset_problem(prefix: str) -> str | None:
    try:
        with open_index(prefix) as index:
            index.check(f"{prefix}.bin")
    except DamagedDatasetError as error:
        return str(error)
    return None
