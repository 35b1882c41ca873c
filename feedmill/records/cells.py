"""From a column's cells to keys and numbers."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedmill.core.arrays import Array
from feedmill.records.columns import Column
from feedmill.records.numbers import convert_dense, convert_exact, convert_vector
from feedmill.records.texts import MISSING, PADDING, Converted, Texts, find_problems, flags, tidy_integers

HEX = r"^[0-9a-fA-F]{1,16}$"
MOST_TEXT_BYTES = 512


def _as_keys(texts: Texts, column: Column, rows: Array | None = None) -> tuple[Any, dict[int, str]]:
    if column.key != "hex":
        return tidy_integers(texts.distinct) if column.key == "integer" else texts.distinct, {}
    matches = pc.match_substring_regex(texts.distinct, HEX)
    literals = pc.binary_join_element_wise("0x", pc.if_else(matches, texts.distinct, "0"), "")
    numbers = literals.cast(pa.uint64()).to_numpy()
    keys = pa.array(numbers % np.uint64(column.modulo) if column.modulo else numbers).cast(pa.string())
    problems = find_problems(texts, ~flags(matches) & ~texts.is_missing, "not a hexadecimal number", rows)
    return pc.if_else(matches, keys, MISSING), problems


def _without_brackets(texts: Texts, separator: str) -> tuple[Any, dict[int, str]]:
    """pandas writes a list as `['a', 'b']`, and an array as `[1 2]`."""
    if separator.strip() not in ("", ","):
        return texts.distinct, {}
    is_list = pc.match_substring_regex(texts.distinct, r"^\[[^\[\]]*\]$")
    if not is_list.true_count:
        return texts.distinct, {}
    inner = pc.replace_substring_regex(pc.utf8_slice_codeunits(texts.distinct, 1, -1), r"np\.\w+\(([^()]*)\)", r"\1")
    plain = f"[^'\"\\\\{separator[0]}]*"
    item = rf"""\s*({plain}|'{plain}'|"{plain}")\s*"""
    is_clear = pc.match_substring_regex(inner, f"^{item}({separator[0]}{item})*$")
    is_bad = flags(is_list) & (~flags(is_clear) | flags(pc.match_substring_regex(inner, r"\s\.\.\.\s")))
    problems = find_problems(texts, is_bad, "a list that is cut short or cannot be split (join its values with |)")
    inner = pc.replace_substring_regex(pc.replace_substring_regex(inner, "['\"]", ""), r"\s*\n\s*", " ")
    return pc.if_else(is_list, inner, texts.distinct), problems


def _convert_multi(cells: Any, column: Column, missing: list[str]) -> Converted:
    assert column.length
    unclear: dict[int, str] = {}
    if not pa.types.is_list((lists := cells).type):
        whole = Texts.of(cells, missing)  # a marker such as N/A may hold the separator
        distinct, unclear = _without_brackets(whole, column.separator)
        lists = pc.split_pattern(distinct, column.separator).take(whole.codes)
    texts, rows = Texts.of(pc.list_flatten(lists), missing), pc.list_parent_indices(lists).to_numpy()
    keys, problems = _as_keys(texts, column, rows)
    is_value = ~texts.missing_cells()
    codes, rows = texts.codes[is_value], rows[is_value]
    counts = np.bincount(rows, minlength=len(cells))
    places = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
    if column.keep == "last":
        places -= np.maximum(counts - column.length, 0)[rows]
    values, fits = np.full((len(cells), column.length), PADDING, np.int32), (places >= 0) & (places < column.length)
    values[rows[fits], places[fits]] = codes[fits]
    if not column.truncate:
        why = f"values, but its length is {column.length} (raise it, or set keep to first or last)"
        problems |= {row: f"has {counts[row]} {why}" for row in np.flatnonzero(counts > column.length).tolist()}
    return Converted(values, lambda: counts == 0, keys, problems | unclear, {"truncated_cells": counts > column.length})


def _convert_text(texts: Texts) -> Converted:
    """NumPy pads each text to the longest with NULs, so neither a very long one nor a NUL can be carried."""
    is_bad = flags(pc.match_substring(texts.distinct, "\0")) | (
        pc.binary_length(texts.distinct).to_numpy() > MOST_TEXT_BYTES
    )
    encoded = np.array(pc.if_else(is_bad, MISSING, texts.distinct).cast(pa.binary()).to_pylist(), "S")
    problems = find_problems(texts, is_bad, f"which has a NUL or more than {MOST_TEXT_BYTES} bytes")
    return Converted(encoded.take(texts.codes), texts.missing_cells, problems=problems)


def convert(cells: Any, column: Column, missing: list[str], decimal: str) -> Converted:
    if column.role == "multi":
        return _convert_multi(cells, column, missing)
    if column.is_vector:
        return convert_vector(cells, column, missing, decimal)
    texts = Texts.of(cells, missing)
    if column.role == "dense":
        return convert_dense(texts, column, missing, decimal)
    if not column.is_category:
        return _convert_text(texts) if column.type == "text" else convert_exact(texts, column, decimal)
    if column.key == "integer" and decimal == ",":
        texts = Texts(pc.replace_substring_regex(texts.distinct, r"^([+-]?\d+),0*$", r"\1"), texts.codes)
    keys, problems = _as_keys(texts, column)
    return Converted(
        texts.codes,
        texts.missing_cells,
        keys,
        problems,
        are_keys_distinct=texts.are_as_given and keys.equals(texts.distinct),
    )
