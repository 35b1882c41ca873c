"""Scanning one subset: the only time that its text is parsed."""

import json
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedmill.core.arrays import Array
from feedmill.core.reading.cutting import SubsetReader
from feedmill.core.reading.reasons import EMPTY_ROW, MALFORMED, Reject
from feedmill.core.work.receipts import Tally, WorkFiles
from feedmill.core.work.rejects import RejectLog
from feedmill.core.work.workers import map_in_order
from feedmill.records.cells import convert
from feedmill.records.chunks import SUMMARY_ROLE, ChunkSummary, pack_arrays, pack_tables
from feedmill.records.csv_tables import csv_chunks
from feedmill.records.figures import figures_of
from feedmill.records.parquet_tables import parquet_chunks
from feedmill.records.recipe import Recipe
from feedmill.records.tables import Chunk
from feedmill.records.texts import MISSING, PADDING, Converted

REPEATED_HEADER = Reject(MALFORMED, "this row repeats the header")


def _header_rows(columns: dict[str, Converted]) -> list[int]:
    """Joined files repeat their header, which only a label or a number would otherwise give away."""
    if len(columns) < 2 or any(each.keys is None or each.values.ndim > 1 for each in columns.values()):
        return []
    is_name = [np.asarray(pc.equal(each.keys, name))[each.values] for name, each in columns.items()]
    return list(np.flatnonzero(np.logical_and.reduce(is_name)).tolist())


def _narrowed(numbers: Array) -> Array:
    is_natural = numbers.dtype.kind == "i" and 0 <= numbers.min(initial=0) <= numbers.max(initial=0) < 2**32
    return numbers.astype(np.min_scalar_type(numbers.max(initial=0))) if is_natural else numbers


def _renumber(codes: Array, keys: Any, are_distinct: bool, is_whole: bool) -> tuple[Array, Any]:
    """Codes into a table of each key once, with its count, in the order in which the rows have them.

    Arrow numbers texts in that order already, which holds for as long as every cell `is_whole`: none is left out.
    """
    if not are_distinct and len((merged := keys.dictionary_encode()).dictionary) < len(keys):
        keys, codes = merged.dictionary, np.append(merged.indices.to_numpy(), np.int32(PADDING))[codes]
    values = codes
    if not is_whole:
        codes, is_value = codes.copy(), codes != PADDING
        in_order = pa.array(codes[is_value]).dictionary_encode()
        keys, values = keys.take(in_order.dictionary), in_order.indices.to_numpy()
        codes[is_value] = values
    table = pa.record_batch({"key": keys.cast(pa.large_string()), "count": np.bincount(values, minlength=len(keys))})
    return codes.astype(np.min_scalar_type(-len(keys) - 1)), table


@dataclass(frozen=True)
class _Scanned:
    rejects: dict[int, Reject]
    last_line: int
    summary: ChunkSummary
    rows: bytes
    keys: bytes
    counts: Counter[str]
    with_several: set[str]
    """The multi columns in which a cell has several values."""


@dataclass(frozen=True)
class SubsetScanner:
    """The `Build` of the scan stage."""

    recipe: Recipe
    threads: int

    def _convert(self, chunk: Chunk, layout: dict[str, Any]) -> dict[str, Converted]:
        recipe, columns, rows = self.recipe, {}, len(chunk.lines)
        for name, column in recipe.used.items():
            if name in chunk.cells:
                decimal = recipe.decimal if layout["format"] == "csv" else "."
                columns[name] = convert(chunk.cells[name], column, recipe.missing_in(column), decimal)
            elif name in layout["partition"] or column.optional:
                cells = pa.repeat(layout["partition"].get(name, MISSING), rows)
                columns[name] = convert(cells, column, recipe.missing_in(column), ".")
            else:  # a label that the table lacks, and that no record gets
                columns[name] = Converted(np.zeros(rows, column.type), partial(np.ones, rows, bool))
        return columns

    def _scan(self, layout: dict[str, Any], chunk: Chunk) -> _Scanned:
        used, columns = self.recipe.used, self._convert(chunk, layout)
        stored = {name: columns[name] for name in chunk.cells}
        rejects = {
            row: Reject(MALFORMED, f'column "{name}" {problem}')
            for name, converted in reversed(columns.items())
            for row, problem in converted.problems.items()
        }
        rejects |= dict.fromkeys(_header_rows(stored), REPEATED_HEADER)
        if rejects:
            # As spreadsheets leave them below a table. Where such a row would be a good one, it is kept.
            is_empty = np.logical_and.reduce([converted.find_empty() for converted in stored.values()])
            for row, why in rejects.items():
                chunk.rejects[int(chunk.lines[row])] = EMPTY_ROW if is_empty[row] else why
        is_kept = np.ones(len(chunk.lines), bool)
        is_kept[list(rejects)] = False

        arrays, key_tables, ranges, counts = [_narrowed(chunk.lines[is_kept])], [], {}, Counter[str]()
        with_several = set()
        for name, converted in columns.items():
            values = converted.values[is_kept] if rejects else converted.values
            if used[name].is_category:
                values, table = _renumber(
                    values, converted.keys, converted.are_keys_distinct, is_whole=not rejects and values.ndim == 1
                )
                key_tables.append(table)
            elif used[name].buckets and len(present := values[~converted.find_empty()[is_kept]]):
                ranges[name] = (present.min(), present.max())
            counts.update({what: int(flags[is_kept].sum()) for what, flags in converted.counted.items()})
            if used[name].role == "multi" and (values[:, 1:] != PADDING).any():
                with_several.add(name)
            arrays.append(_narrowed(values) if used[name].role in ("label", "passthrough") else values)
        figures = {name: figures_of(each, is_kept, used[name]) for name, each in columns.items()}
        large = {name: converted.large for name, converted in columns.items() if converted.large}
        longest = {name: each.values.itemsize for name, each in columns.items() if used[name].type == "text"}
        summary = ChunkSummary(rows=len(arrays[0]), ranges=ranges, large=large, longest=longest, figures=figures)
        chunk.cells.clear()  # the reader holds on to its last chunk
        return _Scanned(
            chunk.rejects, chunk.last_line, summary, pack_arrays(arrays), pack_tables(key_tables), counts, with_several
        )

    def __call__(self, reader: SubsetReader, files: WorkFiles) -> Tally:
        rejects, summaries, counts, lines, read = RejectLog(files), list[Any](), Counter[str](), 0, 0
        with_several: set[str] = set()
        chunks = (csv_chunks if reader.subset.layout["format"] == "csv" else parquet_chunks)(reader, self.recipe)
        for scanned in map_in_order(partial(self._scan, reader.subset.layout), chunks, self.threads):
            rejects.add(scanned.rejects)
            counts.update(scanned.counts)
            with_several |= scanned.with_several
            lines, read = scanned.last_line, read + scanned.summary.rows + len(scanned.rejects)
            if scanned.summary.rows:
                files.put(f"rows.{len(summaries)}", scanned.rows)
                files.put(f"keys.{len(summaries)}", scanned.keys)
                summaries.append(scanned.summary.model_dump(exclude_defaults=True))
        files.put(SUMMARY_ROLE, json.dumps(summaries).encode())
        return Tally(rows=rejects.rows(read), lines=lines, counts=+counts, fields_seen=sorted(with_several))
