"""Laying rows out as files, and writing them.

An input file's rows are cut into output files, and those into batches, by row counts alone. So neither depends on
subsets, and the batches of a file, each compressed on its own, always join to the same bytes.
"""

import gzip
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from feedmill.core import storage
from feedmill.core.arrays import Array, permutation
from feedmill.core.work.receipts import Receipt, Stage, Tally, WorkFiles
from feedmill.core.work.units import Unit
from feedmill.core.work.workers import map_in_order
from feedmill.records.chunks import StoredChunk, unpack_arrays
from feedmill.records.feature_map import Layout
from feedmill.records.mapping import DATA_ROLE
from feedmill.records.recipe import Recipe
from feedmill.records.wire import encode_records

BATCH_VALUES = 2**20
GZIP_LEVEL = 1


def feature_widths(recipe: Recipe) -> dict[str, int]:
    """The values that each feature has for one row."""
    lengths = {name: column.length or 1 for name, column in recipe.columns.items()}
    return {feature: sum(lengths[name] for name in names) for feature, names in recipe.features.items()}


@dataclass(frozen=True)
class Format:
    """How rows become records."""

    recipe: Recipe
    layout: Layout
    rows_per_record: int
    gzip: bool
    shuffle_seed: int | None

    @property
    def row_type(self) -> np.dtype[Any]:
        """Ids are as narrow as the table allows, which makes them faster to move."""
        recipe, of_ids = self.recipe, np.min_scalar_type(self.layout.table_size)
        has_ids = {feature: recipe.columns[names[0]].has_slot for feature, names in recipe.features.items()}
        widths = feature_widths(recipe).items()
        return np.dtype([(name, of_ids if has_ids[name] else recipe.dtype_of(name), (n,)) for name, n in widths])

    @cached_property
    def row_bytes(self) -> int:
        return self.row_type.itemsize

    def rows_for(self, values: int) -> int:
        """Whole records' worth of rows with about this many values."""
        records = values // sum(feature_widths(self.recipe).values()) // self.rows_per_record
        return max(1, records) * self.rows_per_record


def cut_into(total: int, size: int) -> list[int]:
    return [min(size, total - start) for start in range(0, total, size)]


def _read_rows(chunk: StoredChunk, ids_receipt: Receipt, skipped: int, stage: Stage, form: Format) -> Array:
    recipe, slots, columns = form.recipe, form.layout.slots, chunk.read_rows(form.recipe)[1]
    ids = dict(zip(recipe.categories, unpack_arrays(stage.read_bytes(ids_receipt, DATA_ROLE)), strict=True))
    rows = np.empty(chunk.summary.rows - skipped, form.row_type)
    for feature, names in form.layout.features.items():
        values = []
        for name in names:
            column = columns[name][skipped:]
            if name in ids:  # the code of padding is -1, and so finds the id that is appended
                column = np.append(ids[name], slots[name].padding_id or 0).astype(rows[feature].dtype).take(column)
            elif name in slots:
                column = slots[name].bucket_ids(column)
            values.append(np.atleast_2d(column.T))
        rows[feature] = np.concatenate(values).T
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
        return sum(self.file_rows) * self.form.row_bytes

    def key(self) -> str:
        content = [(chunk.receipt.files["rows"].content_hash, ids.key) for chunk, ids in self.chunks]
        return self.stage.key(content, self.skipped_rows, self.file_rows, self.features)

    def _batches(self, sizes: list[int]) -> Iterator[Array]:
        stage, form = self.stage, self.form
        blocks = (
            _read_rows(chunk, ids, 0 if number else self.skipped_rows, stage, form)
            for number, (chunk, ids) in enumerate(self.chunks)
        )
        batches = _rebatch(blocks, sizes)
        if form.shuffle_seed is None:
            yield from batches
            return
        with stage.scratch_file() as spilled:
            spilled.writelines(batch.tobytes() for batch in batches)
            spilled.flush()
            rows, order = np.memmap(spilled, form.row_type, "r"), permutation(sum(sizes), form.shuffle_seed)
            yield from (np.take(rows, order[start:end]) for start, end in pairwise([0, *accumulate(sizes)]))

    def build(self, files: WorkFiles) -> Tally:
        form = self.form

        def encode(rows: Array) -> tuple[bytes | memoryview, int]:
            count = len(rows) // form.rows_per_record
            data = encode_records({feature: rows[feature].reshape(count, -1) for feature in self.features}).data
            return gzip.compress(data, GZIP_LEVEL, mtime=0) if form.gzip else data, count

        holds = {str(number): {"records": 0} for number in range(len(self.file_rows))}
        sizes = [cut_into(rows, form.rows_for(BATCH_VALUES)) for rows in self.file_rows]
        numbers = [number for number, of_file in enumerate(sizes) for _ in of_file]
        encoded = map_in_order(encode, self._batches([size for each in sizes for size in each]), self.threads)
        for (data, records), number, following in zip(encoded, numbers, [*numbers[1:], None], strict=True):
            files[str(number)].write(data)
            holds[str(number)]["records"] += records
            if following != number:
                files.close(str(number))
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
