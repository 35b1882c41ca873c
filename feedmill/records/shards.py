"""Laying rows out as files, and writing them.

An input file's rows are cut into output files, and those into batches, by row counts alone. So neither depends on
subsets, and the batches of a file, each compressed on its own, always join to the same bytes.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, islice, pairwise
from typing import Any

import numpy as np

from feedmill.core import storage
from feedmill.core.arrays import Array, permutation
from feedmill.core.errors import AccountingError
from feedmill.core.work.receipts import Receipt, Stage, Tally, WorkFiles
from feedmill.core.work.units import Unit
from feedmill.core.work.workers import map_in_order
from feedmill.records.chunks import StoredChunk, unpack_arrays
from feedmill.records.encoders import Encoder, ParquetEncoder, RecordEncoder
from feedmill.records.features import Features
from feedmill.records.mapping import DATA_ROLE
from feedmill.records.recipe import Recipe

BATCH_VALUES = 2**20
TEXT_AS_VALUES = 16


@dataclass(frozen=True)
class Format:
    """How rows become records."""

    recipe: Recipe
    features: Features
    is_parquet: bool
    rows_per_record: int
    gzip: bool
    shuffle_seed: int | None

    @cached_property
    def row_values(self) -> int:
        return sum(
            TEXT_AS_VALUES if each.dtype == "string" else each.width for each in self.features.described.values()
        )

    def row_type(self, chunks: list[StoredChunk]) -> np.dtype[Any]:
        """Ids are as narrow as the table allows, which makes them faster to move."""
        fields, layout = [], self.features.layout
        for name, feature in self.features.described.items():
            first, dtype = feature.columns[0], feature.dtype
            if self.features.columns[first].has_slot:
                dtype = np.min_scalar_type(layout.extent(layout.table_of(first)).size).str
            elif dtype == "string":
                dtype = f"S{max(chunk.summary.longest[first] for chunk in chunks)}"
            fields.append((name, dtype, (feature.width,)))
        return np.dtype(fields)

    def rows_for(self, values: int) -> int:
        """Whole records' worth of rows with about this many values."""
        return max(1, values // self.row_values // self.rows_per_record) * self.rows_per_record

    def encoder(self, names: list[str]) -> Encoder:
        features = {name: self.features.described[name] for name in names}
        return ParquetEncoder(features) if self.is_parquet else RecordEncoder(features, self.rows_per_record, self.gzip)


def cut_into(total: int, size: int) -> list[int]:
    return [min(size, total - start) for start in range(0, total, size)]


def _read_rows(chunk: StoredChunk, ids_receipt: Receipt, stage: Stage, form: Format, row_type: np.dtype[Any]) -> Array:
    columns, rows = chunk.read_rows(form.recipe)[1], np.empty(chunk.summary.rows, row_type)
    ids = dict(zip(form.recipe.categories, unpack_arrays(stage.read_bytes(ids_receipt, DATA_ROLE)), strict=True))
    for feature in form.features.described:
        form.features.fill(rows[feature], feature, columns, ids)
    return rows


def _rebatch(blocks: Iterable[Array], sizes: Iterable[int]) -> Iterator[Array]:
    source, rest = iter(blocks), None
    for size in sizes:
        parts: list[Array] = []
        while size:
            rest = next(source) if rest is None or not len(rest) else rest
            parts.append(rest[:size])
            rest, size = rest[size:], size - len(parts[-1])
        yield parts[0] if len(parts) == 1 else np.concatenate(parts)


@dataclass
class WriteUnit(Unit):
    """Files that are written together: one, or with a shuffle all those of an input file."""

    stage: Stage
    form: Format
    chunks: list[tuple[StoredChunk, Receipt]]
    """Each with the receipt of its ids."""
    skipped_rows: int
    file_rows: list[int]
    features: list[str]
    threads: int = 1

    @property
    def name(self) -> str:
        return storage.name(self.chunks[0][0].source)

    @property
    def size_bytes(self) -> int:
        return sum(self.file_rows) * self.form.row_values * 4

    def key(self) -> str:
        content = [(chunk.receipt.files["rows"].content_hash, ids.key) for chunk, ids in self.chunks]
        return self.stage.key(content, self.skipped_rows, self.file_rows, self.features)

    def _batches(self, sizes: list[int]) -> Iterator[Array]:
        stage, form = self.stage, self.form
        row_type = form.row_type([chunk for chunk, _ in self.chunks])
        blocks = (
            _read_rows(chunk, ids, stage, form, row_type)[0 if number else self.skipped_rows :]
            for number, (chunk, ids) in enumerate(self.chunks)
        )
        batches = _rebatch(blocks, sizes)
        if form.shuffle_seed is None:
            yield from batches
            return
        with stage.scratch_file() as spilled:
            spilled.writelines(batch.tobytes() for batch in batches)
            spilled.flush()
            rows, order = np.memmap(spilled, row_type, "r"), permutation(sum(sizes), form.shuffle_seed)
            yield from (np.take(rows, order[start:end]) for start, end in pairwise([0, *accumulate(sizes)]))

    def build(self, files: WorkFiles) -> Tally:
        form, encoder = self.form, self.form.encoder(self.features)
        holds = {str(number): {"records": 0} for number in range(len(self.file_rows))}
        sizes = [cut_into(rows, form.rows_for(BATCH_VALUES)) for rows in self.file_rows]
        batches = self._batches([size for each in sizes for size in each])
        prepared = map_in_order(lambda rows: (encoder.prepare(rows), len(rows)), batches, self.threads)

        def of_file(role: str, count: int) -> Iterator[Any]:
            for batch, rows in islice(prepared, count):
                holds[role]["records"] += rows // form.rows_per_record
                yield batch

        for role, batch_sizes in zip(holds, sizes, strict=True):
            encoder.write(of_file(role, len(batch_sizes)), files[role].write)
            files.close(role)
        for _ in prepared:
            raise AccountingError(f"{self.name}: rows are left after its last file.")
        return Tally(holds=holds)


def plan_units(
    stage: Stage, form: Format, chunks: list[tuple[StoredChunk, Receipt]], file_rows: list[int], features: list[str]
) -> list[WriteUnit]:
    """For one input file."""
    ends = list(accumulate(chunk.summary.rows for chunk, _ in chunks))
    units, start = [], 0
    for group in [file_rows] if form.shuffle_seed is not None and file_rows else [[rows] for rows in file_rows]:
        first, last = bisect_right(ends, start), bisect_right(ends, start + sum(group) - 1)
        skipped_rows = start - (ends[first - 1] if first else 0)
        units.append(WriteUnit(stage, form, chunks[first : last + 1], skipped_rows, group, features))
        start += sum(group)
    return units
