"""Whole columns as CSV and JSON text, without a loop over rows.

A column is a NumPy or Arrow array. Text in it is users' text, and is escaped. Only an Arrow array of type `RENDERED`
is written as it is.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from feedmill.core.storage import Write

Column = Any

RENDERED = pa.large_binary()
BATCH_ROWS = 2**14


def batches(rows: int, are_long: bool = False) -> Iterator[slice]:
    """Long rows, of a kilobyte or so, come in smaller batches, whose text stays in the CPU's cache."""
    size = BATCH_ROWS // 16 + 1 if are_long else BATCH_ROWS
    return (slice(start, start + size) for start in range(0, rows, size))


def _as_array(column: Column) -> Any:
    if isinstance(column, pa.ChunkedArray):
        return column.combine_chunks()
    return column if isinstance(column, pa.Array) else pa.array(column, from_pandas=True)


def joined(*parts: bytes | Column) -> Any:
    """Each row's parts in one piece. A null part makes it null."""
    pieces = [pa.scalar(part, RENDERED) if isinstance(part, bytes) else part for part in (*parts, b"")]
    return pc.binary_join_element_wise(*pieces)


def _numbers(array: Any) -> Any:
    return array.cast(pa.large_string()).view(RENDERED)


def decimals(integers: Column, places: int) -> Any:
    """`integers` / 10^`places` with every digit, which a float would lose: 1500 and 3 give 1.500."""
    array = _as_array(integers)
    digits = pc.ascii_lpad(pc.abs(array).cast(pa.large_string()), places + 1, "0").view(RENDERED)
    text = pc.binary_replace_slice(digits, -places, -places, b".")
    is_negative = pc.less(array, 0)
    return pc.if_else(is_negative, joined(b"-", text), text) if pc.any(is_negative).as_py() else text


def _render(column: Column, escape: Callable[[Any], Any], null: bytes) -> Any:
    array = _as_array(column)
    if pa.types.is_string(array.type) or pa.types.is_large_string(array.type):
        array = array.dictionary_encode()
    if pa.types.is_dictionary(array.type):
        if len(array.dictionary) > len(array):
            return _render(array.dictionary_decode(), escape, null)
        array = escape(array.dictionary.cast(pa.large_string())).take(array.indices)
    elif array.type != RENDERED:
        array = _numbers(array)
    return array.fill_null(pa.scalar(null, RENDERED)) if array.null_count else array


def _json_strings(texts: Any) -> Any:
    return pa.array(map(orjson.dumps, texts.to_pylist()), RENDERED)


def as_json(column: Column) -> Any:
    return _render(column, _json_strings, b"null")


def _csv_cells(texts: Any) -> Any:
    # A spreadsheet would run such a text as a formula. One that starts with the mark gets it too, so it can be undone.
    texts = pc.replace_substring_regex(texts, r"^(?:[\t\r']|\s*[=+\-@])", r"'\0", max_replacements=1)
    quoted = joined(b'"', pc.replace_substring(texts, '"', '""').view(RENDERED), b'"')
    return pc.if_else(pc.match_substring_regex(texts, r'[,;"\t\r\n]'), quoted, texts.view(RENDERED))


def csv_cells(*columns: Column) -> Any:
    """Neighbouring cells as one rendered column."""
    return pc.binary_join_element_wise(*(_render(each, _csv_cells, b"") for each in columns), pa.scalar(b",", RENDERED))


def write_rendered(write: Write, rows: Any) -> None:
    if len(rows):
        offsets = np.frombuffer(rows.buffers()[1], np.int64)
        write(memoryview(rows.buffers()[2])[offsets[rows.offset] : offsets[rows.offset + len(rows)]])


def write_csv(write: Write, header: Iterable[str], tables: Iterable[Iterable[Column]]) -> None:
    """Each of `tables` has the header's columns. Nulls are empty cells."""
    write(",".join(header).encode() + b"\n")
    for columns in tables:
        cells = [_render(column, _csv_cells, b"") for column in columns]
        cells[-1] = joined(cells[-1], b"\n")
        write_rendered(write, pc.binary_join_element_wise(*cells, pa.scalar(b",", RENDERED)))
