"""Writing the datasets from finished subsets: joined in order, or packed."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from feedmill import progress, storage
from feedmill.corpus.indexed import Array, DatasetSummary, Index, IndexBuilder, spool
from feedmill.corpus.keys import IGNORED, PACKS_SUFFIX
from feedmill.corpus.packing import BLOCK_TOKENS, TOKEN, PackingReport, Packs
from feedmill.corpus.plan import TokenizePlan
from feedmill.planning import Done
from feedmill.swapping import Staging
from feedmill.workers import map_in_order


class Assembly:
    def __init__(self, plan: TokenizePlan, done: list[Done], staging: Staging) -> None:
        self._plan, self._done, self._staging = plan, done, staging
        self._handler, self._stage = plan.build.handler, plan.work.stage
        self._packs = self._plan_packs() if plan.config.pack else None

    @property
    def packing(self) -> PackingReport | None:
        return self._packs.report() if self._packs else None

    def write_datasets(self) -> list[DatasetSummary]:
        progress.begin("Merging", sum(file.size_bytes for item in self._done for file in item.receipt.files.values()))
        if self._packs:
            with self._staging.create(self._plan.config.target.name + PACKS_SUFFIX) as writer:
                self._packs.write_boundaries(writer)
        names = [*self._handler.datasets, *self._handler.masks]
        return list(map_in_order(self._write_dataset, names, self._plan.threads_for_merging))

    def _indexes(self, dataset: str) -> Iterator[Index]:
        for item in self._done:
            with spool() as copy:
                copy.writelines(self._stage.read(item.receipt, f"{dataset}.idx"))
                yield Index(copy, item.subset.name)

    def _tokens(self, dataset: str) -> Iterator[bytes]:
        for item in self._done:
            for block in self._stage.read(item.receipt, f"{dataset}.bin"):
                progress.advance(len(block))
                yield block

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

    def _write_dataset(self, dataset: str) -> DatasetSummary:
        name = f"{self._plan.config.target.name}_{dataset}"
        with self._index_of(dataset) as index:
            summary = index.summary(name)
            with self._staging.create(f"{name}.bin") as writer:
                if dataset in self._handler.masks:
                    self._write_mask(summary.tokens, writer)
                elif self._packs:
                    self._write_packed(self._packs, dataset, writer)
                else:
                    for block in self._tokens(dataset):
                        writer.write(block)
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
            unpacked.writelines(self._tokens(dataset))
            unpacked.flush()
            is_labels = dataset in self._handler.labels_of.values()
            packs.write_tokens(unpacked, IGNORED if is_labels else self._plan.tokenizer.pad_id, writer)
