"""Writing the datasets from finished subsets: joined in order, or packed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np

from feedmill.core import progress, storage
from feedmill.core.arrays import Array
from feedmill.core.publish.staging import Staging
from feedmill.core.work.subsets import DoneSubset
from feedmill.core.work.workers import map_in_order, overlapping, threads_for
from feedmill.corpus.megatron.indexed import DatasetSummary, Index, IndexBuilder, counts_in_files, counts_of, spool
from feedmill.corpus.megatron.names import IGNORED, PACKS_SUFFIX
from feedmill.corpus.megatron.packing import BLOCK_TOKENS, TOKEN, PackingReport, Packs
from feedmill.corpus.plan import TokenizePlan


class Assembly:
    """Of one source's subsets. Its datasets' names start with `stem`."""

    def __init__(self, plan: TokenizePlan, done: list[DoneSubset], staging: Staging, stem: str) -> None:
        self._plan, self._done, self._staging, self._stem = plan, done, staging, stem
        self._handler, self._stage = plan.build.handler, plan.work.stage
        self._receipts = [item.receipt for item in done]
        self._packs = self._plan_packs() if plan.config.pack else None

    @property
    def packing(self) -> PackingReport | None:
        return self._packs.report() if self._packs else None

    def write_datasets(self) -> list[DatasetSummary]:
        progress.begin("Merging", sum(file.size_bytes for item in self._done for file in item.receipt.files.values()))
        if self._packs:
            with self._staging.create(self._stem + PACKS_SUFFIX) as writer:
                self._packs.write_boundaries(writer)
        names = [*self._handler.datasets, *self._handler.masks]
        datasets = list(map_in_order(self.write_dataset, names, threads_for(self._plan.config)))
        for name, dataset in zip(names, datasets, strict=True):
            counts = counts_in_files(dataset, self._staging.files)
            counts = self._packs.counts() if self._packs else counts
            self._staging.counts[f"{dataset.name}.idx"] = counts_of(name, counts)
        return datasets

    def _indexes(self, dataset: str) -> Iterator[Index]:
        def fetch(item: DoneSubset) -> IO[bytes]:
            (copy := spool()).writelines(self._stage.read(item.receipt, f"{dataset}.idx"))
            return copy

        for item, copy in zip(self._done, overlapping(fetch, self._done, self._stage.folder), strict=True):
            with copy:
                yield Index(copy, item.unit.subset.name)

    def _plan_packs(self) -> Packs:
        config, lengths, row_ends, samples = self._plan.config, list[Array](), list[Array](), 0
        for index in self._indexes(self._handler.datasets[0]):
            lengths += index.lengths()
            row_ends += (block + samples for block in index.boundaries())
            samples += index.sequence_count
        assert config.seq_length
        return Packs.plan(np.concatenate(lengths), np.concatenate(row_ends), config.seq_length, config.n_subs)

    @contextmanager
    def _index_of(self, dataset: str) -> Iterator[IndexBuilder]:
        with IndexBuilder(self._handler.dtype) as builder:
            if packs := self._packs:
                builder.add(np.full(len(packs.ends), packs.seq_length), np.ones(len(packs.ends), np.int64))
            else:
                for index in self._indexes(self._handler.masks.get(dataset, dataset)):
                    builder.add_index(index)
            yield builder

    def write_dataset(self, dataset: str) -> DatasetSummary:
        name = f"{self._stem}_{dataset}"
        with self._index_of(dataset) as index:
            summary = index.summary(name)
            if dataset in self._handler.masks:
                with self._staging.create(f"{name}.bin") as writer:
                    self._write_mask(summary.tokens, writer)
            elif self._packs:
                with self._staging.create(f"{name}.bin") as writer:
                    self._write_packed(self._packs, dataset, writer)
            else:
                self._staging.join_work(f"{name}.bin", self._stage, self._receipts, f"{dataset}.bin")
            with self._staging.create(f"{name}.idx") as writer:
                index.write_to(writer)
        return summary

    def _write_mask(self, tokens: int, writer: storage.Writer) -> None:
        if self._packs and self._plan.config.neat_pack:
            self._packs.write_numbered_mask(writer)
            return
        ones = np.ones(min(tokens, BLOCK_TOKENS), TOKEN)
        for done in range(0, tokens, BLOCK_TOKENS):
            writer.write(ones[: tokens - done].data)

    def _write_packed(self, packs: Packs, dataset: str, writer: storage.Writer) -> None:
        # A pack's samples lie all over the input, so they are first brought into one local file.
        with self._stage.scratch_file() as unpacked:
            unpacked.writelines(progress.counted(self._stage.read_all(self._receipts, f"{dataset}.bin")))
            unpacked.flush()
            is_labels = dataset in self._handler.labels_of.values()
            packs.write_tokens(unpacked, IGNORED if is_labels else self._plan.tokenizer.pad_id, writer)
