"""Tokenizing one subset. Each dataset gets two work files: a `.bin` and an `.idx` in all but name."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from feedmill.core import storage
from feedmill.core.reading.cutting import SubsetReader
from feedmill.core.reading.reasons import Reject, RejectError
from feedmill.core.report.manifest import Counts
from feedmill.core.work.receipts import Tally, WorkFiles
from feedmill.core.work.rejects import RejectLog
from feedmill.core.work.workers import map_in_order
from feedmill.corpus.handlers.base import DROPPED_GROUPS_ROLE, EMPTY_ROWS, GROUPS_ROLE, Encoded, Handler
from feedmill.corpus.megatron.indexed import IndexBuilder
from feedmill.corpus.ragged import Documents
from feedmill.corpus.readers import read_blocks
from feedmill.corpus.readers.rows import BLOCK_BYTES, BlockReader, Record, Texts
from feedmill.corpus.source_handlers import Handlers
from feedmill.corpus.tokenizer.description import TokenizerSpec
from feedmill.corpus.tokenizer.encoder import Encoder, EngineMismatchError, Sampling
from feedmill.corpus.tokenizer.engines import load_engines

BATCH_BYTES, BATCH_ROWS = BLOCK_BYTES, 16_384


@dataclass
class Batch:
    samples: list[Any] = field(default_factory=list)
    sample_lines: Sequence[int] = ()
    rejects: dict[int, Reject] = field(default_factory=dict)
    is_first: bool = False
    """Of those that have a sample."""


class Batches:
    """A subset's rows as the handler's samples. The counts are known once all have been taken."""

    def __init__(self, reader: SubsetReader, handler: Handler) -> None:
        self._rows, self._handler = read_blocks(reader, handler.fields, handler.takes_texts), handler
        self.row_count = self.line_count = 0
        self.fields_unseen = set(handler.fields.expected)

    def _counted_rows(self) -> BlockReader:
        self.line_count = yield from self._rows
        return self.line_count

    def _add(self, batch: Batch, lines: list[int], line: int, record: Record | Reject) -> None:
        self.row_count += 1
        if isinstance(record, Reject):
            batch.rejects[line] = record
            return
        if self.fields_unseen:
            self.fields_unseen -= record.keys()
        try:
            batch.samples.append(self._handler.prepare(record))
            lines.append(line)
        except RejectError as error:
            batch.rejects[line] = error.reject

    def _batches(self) -> Iterator[Batch]:
        for are_texts, rows in groupby(self._counted_rows(), lambda row: isinstance(row[1], Texts)):
            batch, lines, size_bytes = Batch(Texts() if are_texts else []), list[int](), 0
            for line, record, row_bytes in rows:
                if isinstance(record, Texts):
                    self.row_count += len(record)
                    batch.samples += record
                    batch.sample_lines = range(line + len(record) - len(batch.samples), line + len(record))
                else:
                    self._add(batch, lines, line, record)
                    batch.sample_lines = lines
                if (size_bytes := size_bytes + row_bytes + BATCH_BYTES // BATCH_ROWS) >= BATCH_BYTES:
                    yield batch
                    batch, lines, size_bytes = Batch(Texts() if are_texts else []), [], 0
            if size_bytes:
                yield batch

    def __iter__(self) -> Iterator[Batch]:
        awaits_first = True
        for batch in self._batches():
            batch.is_first, awaits_first = awaits_first, awaits_first and not batch.samples
            yield batch


@dataclass(frozen=True)
class DatasetWriter:
    data: storage.Writer
    index: IndexBuilder

    def add(self, documents: Documents) -> Counts:
        self.data.write(documents.sequences.ids.astype(self.index.dtype, copy=False).data)
        self.index.add(documents.sequences.lengths, documents.sizes)
        sequences = documents.sequences
        return {"documents": len(documents.sizes), "sequences": len(sequences), "tokens": len(sequences.ids)}


@dataclass(frozen=True)
class SubsetTokenizer:
    """The `Build` of the tokenize stage. It holds only settings, so it can travel to any worker."""

    handlers: Handlers
    tokenizer: TokenizerSpec
    wants_fast: bool
    sampling: Sampling
    """Of each subset's first batch."""
    threads: int

    @property
    def handler(self) -> Handler:
        return self.handlers.usual

    def __call__(self, reader: SubsetReader, files: WorkFiles) -> Tally:
        with ExitStack() as stack:
            writers = {
                name: DatasetWriter(files[f"{name}.bin"], stack.enter_context(IndexBuilder(self.handler.dtype)))
                for name in self.handler.datasets
            }
            tally = self.tokenize_into(writers, reader, files)
            for name, writer in writers.items():
                writer.index.write_to(files[f"{name}.idx"])
        return tally

    def tokenize_into(self, writers: dict[str, DatasetWriter], reader: SubsetReader, files: WorkFiles) -> Tally:
        handler, engines = self.handlers.for_subset(reader.subset), load_engines(self.tokenizer, self.wants_fast)
        batches, rejects, counts = Batches(reader, handler), RejectLog(files), Counter[str]()

        def encode(batch: Batch) -> tuple[Batch, Encoded]:
            encoder = Encoder(
                self.tokenizer, engines, self.sampling if batch.is_first else Sampling(self.sampling.share)
            )
            try:
                encoded = handler.encode(batch.samples, encoder) if batch.samples else Encoded({})
            except EngineMismatchError as error:
                raise EngineMismatchError(f"in {reader.subset.file.uri}, {error}") from None
            encoded.counts.update(encoder.counts)
            return batch, encoded

        holds = {name: Counter[str]() for name in writers}
        for batch, encoded in map_in_order(encode, batches, self.threads):
            for name, documents in encoded.datasets.items():
                holds[name].update(writers[name].add(documents))
            for role, groups in ((GROUPS_ROLE, encoded.groups), (DROPPED_GROUPS_ROLE, encoded.dropped_groups)):
                if groups is not None:
                    files[role].write(groups.data)
            rejects.add(batch.rejects | {batch.sample_lines[at]: why for at, why in encoded.rejects.items()})
            counts.update(encoded.counts)
        return Tally(
            rows=rejects.rows(batches.row_count),
            lines=batches.line_count,
            empty_rows=counts.pop(EMPTY_ROWS, 0),
            counts=+counts,
            holds=dict(holds),
            fields_seen=sorted(handler.fields.expected.keys() - batches.fields_unseen),
            notes=[engines.note] if engines.note else [],
        )
