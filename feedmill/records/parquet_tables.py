"""Reading Parquet in chunks of rows, with each cell as the text that a CSV file would have."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedmill.core import progress
from feedmill.core.errors import InputError
from feedmill.core.reading.cutting import Subset, SubsetReader, cut_parquet, open_parquet
from feedmill.core.storage import FileInfo
from feedmill.records.columns import Column
from feedmill.records.recipe import Recipe
from feedmill.records.tables import Chunk, column_layout, find_columns

CHUNK_VALUES = 2**21


def _is_list(kind: Any) -> bool:
    return hasattr(kind, "value_type") and not pa.types.is_dictionary(kind)


def as_text(array: Any, keeps_numbers: bool = False) -> Any:
    """A Parquet column as it would be written in a CSV file. Lists stay lists, and numbers may stay float64."""
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if _is_list(array.type):
        offsets = np.append(0, np.cumsum(pc.list_value_length(array).fill_null(0))).astype(np.int32)
        return pa.ListArray.from_arrays(offsets, as_text(array.flatten(), keeps_numbers))
    if keeps_numbers and (pa.types.is_floating(array.type) or pa.types.is_integer(array.type)):
        return pa.array(array.to_numpy(zero_copy_only=False).astype(np.float64), from_pandas=True)
    if not pa.types.is_floating(array.type):
        return array.cast(pa.string())
    # pandas turns a column of integers into floats on any day on which it has a null.
    wide = array.cast(pa.float64())
    is_whole = pc.and_(pc.equal(pc.floor(wide), wide), pc.less(pc.abs(wide), 2.0**63))
    integers = pc.if_else(is_whole, wide, 0.0).cast(pa.int64(), safe=False).cast(pa.string())
    return pc.if_else(is_whole, integers, pc.if_else(pc.is_nan(wide), None, wide).cast(pa.string()))


def as_cells(array: Any, name: str, column: Column, source: str) -> Any:
    """A typed column as `convert` takes it."""
    is_flat_list = _is_list(array.type) and not pa.types.is_nested(array.type.value_type)
    if pa.types.is_nested(array.type) and not (is_flat_list and column.length):
        raise InputError(
            f'{source}: column "{name}" is {array.type}. Only a multi column or a vector may be a flat list.'
        )
    try:
        values = array.flatten() if _is_list(array.type) else array
        holds_ids = column.is_category or (column.role == "passthrough" and column.type != "float32")
        if holds_ids and pa.types.is_floating(values.type):
            largest = 2.0 ** (np.finfo(values.type.to_pandas_dtype()).nmant + 1)
            if (pc.max(pc.abs(values.cast(pa.float64()))).as_py() or 0) > largest:
                raise InputError(
                    f'{source}: column "{name}" is {array.type}, which rounds its ids. Store them as integers.'
                )
        return as_text(array, keeps_numbers=column.role == "dense" and is_flat_list == column.is_vector)
    except pa.ArrowException as error:
        raise InputError(
            f'{source}: column "{name}" is {array.type}, not text or numbers. Convert or ignore it.'
        ) from error


def cut_row_groups(file: FileInfo, recipe: Recipe, subset_bytes: int, may_lack_labels: bool) -> list[Subset]:
    with open_parquet(file.uri) as parquet:
        names, has_rows = parquet.schema_arrow.names, parquet.num_row_groups
    if not has_rows:
        return []
    columns = column_layout(file.uri, recipe, find_columns(file.uri, names, recipe, may_lack_labels))
    return cut_parquet(file, subset_bytes, {"format": "parquet", "unit": "row", **columns})


def parquet_chunks(reader: SubsetReader, recipe: Recipe) -> Iterator[Chunk]:
    subset = reader.subset
    with reader.parquet() as parquet:
        schema, rows_before = parquet.schema_arrow, 0
        fields = {name: schema.field(at) for name, at in subset.layout["positions"].items()}
        groups, stored = list(range(subset.start, subset.end)), [column.name for column in fields.values()]
        rows = max(1, CHUNK_VALUES // sum(recipe.columns[name].length or 1 for name in fields))
        for batch in parquet.iter_batches(rows, groups, stored, use_threads=False):
            progress.check()
            cells = {
                name: as_cells(batch[column.name], name, recipe.columns[name], subset.file.uri)
                for name, column in fields.items()
            }
            yield Chunk(cells, np.arange(1, batch.num_rows + 1) + rows_before, rows_before + batch.num_rows)
            rows_before += batch.num_rows
