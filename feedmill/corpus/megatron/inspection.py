"""Looking into datasets, ours or anyone's."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import zip_longest

import numpy as np

from feedmill.core import storage
from feedmill.core.publish.outputs import Output
from feedmill.core.report.manifest import Report
from feedmill.core.settings import JobConfig
from feedmill.corpus.megatron.display import Decode, Shown, as_numbers, show
from feedmill.corpus.megatron.indexed import DamagedDatasetError, DatasetSummary, Index, length_histogram, open_index
from feedmill.corpus.megatron.keys import SUFFIXES
from feedmill.corpus.tokenizer.description import with_new_tokens
from feedmill.corpus.tokenizer.files import absolute_if_path

PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
SAMPLE_TOKENS = 200
# Enough to get past a long prompt to what is trained.
LABELLED_SAMPLE_TOKENS = 4096


class Inspection(DatasetSummary):
    empty_documents: int
    lengths: dict[str, float]
    """Of sequences, in tokens."""
    samples: list[Shown]


def load_decoder(name: str, added_tokens: Iterable[str] = ()) -> Decode:
    from feedmill.corpus.tokenizer.engines import load_engines, with_tokens
    from feedmill.corpus.tokenizer.resolve import resolve

    tokenizer = with_tokens(resolve(absolute_if_path(name), work_folder=None), list(added_tokens), [])
    return load_engines(tokenizer.spec, wants_fast=False, contents=tokenizer.files).reference.decode


def stored_decoder(output: Output, manifest: Report) -> Decode | None:
    """Of the work folder's copy, which is the very tokenizer that the run used, and needs no hub."""
    from tokenizers import Tokenizer

    from feedmill.corpus.tokenizer.resolve import stored_pipelines

    used, config = manifest.model_dump(include={"tokenizer"})["tokenizer"], manifest.config
    own = Output.at_prefix(output.prefix, JobConfig(work_dir=config.get("work_dir"), work_name=config.get("work_name")))
    if storage.is_local(output.folder) and not storage.is_local(own.work_folder):
        return None  # a look at local files must not wait for a server
    added = used.get("added_tokens", {})
    for fingerprint, pipeline in stored_pipelines(own.work_folder):
        if used["fingerprint"] == with_new_tokens(fingerprint, added):
            (tokenizer := Tokenizer.from_buffer(pipeline)).add_special_tokens(list(added))
            return partial(tokenizer.decode, skip_special_tokens=False)
    return None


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


def _first_sequences(prefix: str, count: int) -> list[list[int]]:
    with open_index(prefix) as index, storage.open_file(f"{prefix}.bin") as data:
        return [index.read_sequence(data, position).tolist() for position in range(min(count, index.sequence_count))]


def _show_samples(prefix: str, count: int, decode: Decode | None, labels_prefix: str | None) -> Iterator[Shown]:
    all_labels = _first_sequences(labels_prefix, count) if labels_prefix else []
    for ids, labels in zip_longest(_first_sequences(prefix, count), all_labels):
        is_text = decode and all(isinstance(token, int) and token >= 0 for token in ids)
        most = LABELLED_SAMPLE_TOKENS if labels else SAMPLE_TOKENS
        yield show(storage.name(prefix), ids, labels, decode if decode and is_text else as_numbers, most)


def inspect_dataset(prefix: str, samples: int, decode: Decode | None, labels_prefix: str | None = None) -> Inspection:
    with open_index(prefix) as index:
        tokens = index.check(f"{prefix}.bin")
        counts = _count_lengths(index)
        return Inspection(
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


def blend_problems(output: Output, manifest: Report) -> Iterator[str]:
    """A blend's paths are absolute. After a copy or a move they name other files than those beside it, or none."""
    if not getattr(manifest, "sources", None) or storage.real(manifest.folder) == storage.real(output.folder):
        return
    for file in (file for file in manifest.outputs if file.path.endswith(SUFFIXES)):
        if problem := file.problem(manifest.folder):
            yield f"The blend in {output.folder} sends a trainer to its old folder. {problem} Run its job again."
