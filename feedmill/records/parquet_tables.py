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
from feedmill.records.recipe import Recipe
from feedmill.records.tables import Chunk, column_layout, find_columns

PARQUET_CHUNK_ROWS = 2**16


def as_text(array: Any) -> Any:
    """A Parquet column as it would be written in a CSV file. Lists stay lists."""
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if hasattr(array.type, "value_type"):
        offsets = np.append(0, np.cumsum(pc.list_value_length(array).fill_null(0))).astype(np.int32)
        return pa.ListArray.from_arrays(offsets, as_text(array.flatten()))
    if not pa.types.is_floating(array.type):
        return array.cast(pa.string())
    # pandas turns a column of integers into floats on any day on which it has a null.
    wide = array.cast(pa.float64())
    is_whole = pc.and_(pc.equal(pc.floor(wide), wide), pc.less(pc.abs(wide), 2.0**63))
    integers = pc.if_else(is_whole, wide, 0.0).cast(pa.int64(), safe=False).cast(pa.string())
    return pc.if_else(is_whole, integers, pc.if_else(pc.is_nan(wide), None, wide).cast(pa.string()))


def _column_as_text(array: Any, name: str, is_category: bool, uri: str) -> Any:
    try:
        if is_category and pa.types.is_floating(array.type):
            largest = 2.0 ** (np.finfo(array.type.to_pandas_dtype()).nmant + 1)
            if (pc.max(pc.abs(array.cast(pa.float64()))).as_py() or 0) > largest:
                raise InputError(
                    f'{uri}: column "{name}" is {array.type}, which rounds its ids. Store them as integers.'
                )
        return as_text(array)
    except pa.ArrowException as error:
        raise InputError(
            f'{uri}: column "{name}" is {array.type}, not text or numbers. Convert or ignore it.'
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
        for name, column in fields.items():
            is_list = hasattr(column.type, "value_type") and not pa.types.is_dictionary(column.type)
            if pa.types.is_nested(column.type) and not (is_list and recipe.columns[name].role == "multi"):
                raise InputError(
                    f'{subset.file.uri}: column "{name}" is {column.type}. Only a multi column may be a list.'
                )
        groups, stored = list(range(subset.start, subset.end)), [column.name for column in fields.values()]
        for batch in parquet.iter_batches(PARQUET_CHUNK_ROWS, groups, stored, use_threads=False):
            progress.check()
            cells = {
                name: _column_as_text(batch[column.name], name, name in recipe.categories, subset.file.uri)
                for name, column in fields.items()
            }
            yield Chunk(cells, np.arange(1, batch.num_rows + 1) + rows_before, rows_before + batch.num_rows)
            rows_before += batch.num_rows
