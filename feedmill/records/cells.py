"""From a column's cells to keys and numbers. Only the distinct texts are worked on, and rows point to them."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedmill.core.arrays import Array
from feedmill.core.report.summaries import name_some
from feedmill.records.recipe import Column

MISSING = ""
"""The key of the missing value."""
PADDING = -1
"""The code of a place in a multi column that has no value."""
NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
INTEGER = r"^[+-]?\d{1,18}(\.0*)?$"
LONG_INTEGER = r"^[+-]?\d{1,19}(\.0*)?$"
FLOAT32_IS_EXACT_TO = 2**24
HEX = r"^[0-9a-fA-F]{1,16}$"


def _flags(array: Any) -> Array:
    return np.asarray(array.to_numpy(zero_copy_only=False), bool)


@dataclass
class Texts:
    """Cells as their distinct texts, trimmed, with every way to say "missing" made empty."""

    distinct: Any
    codes: Array

    @classmethod
    def of(cls, cells: Any, missing: list[str]) -> "Texts":
        encoded = cells if pa.types.is_dictionary(cells.type) else cells.fill_null(MISSING).dictionary_encode()
        distinct = pc.utf8_trim_whitespace(encoded.dictionary)
        if missing:
            distinct = pc.if_else(pc.is_in(distinct, pa.array(missing)), MISSING, distinct)
        return cls(distinct, encoded.indices.to_numpy())

    @property
    def is_missing(self) -> Array:
        return _flags(pc.equal(self.distinct, MISSING))

    def missing_cells(self) -> Array:
        is_missing = self.is_missing
        return is_missing.take(self.codes) if is_missing.any() else np.zeros(len(self.codes), bool)


@dataclass
class Converted:
    values: Array
    """For each row: a number, a code into `keys`, or for a multi column a row of codes."""
    find_empty: Callable[[], Array]
    """For each row, whether the cell is missing. It is seldom needed."""
    keys: Any = None
    problems: dict[int, str] = field(default_factory=dict)
    """By row."""
    counted: dict[str, Array] = field(default_factory=dict)
    """For each count of the report, which rows add to it."""
    numbers_at: Callable[[Array], Array] | None = None
    """Of a dense column: these rows' numbers before any transform, with 0 for a missing one."""
    large: list[float] = field(default_factory=list)
    """Some of the whole numbers that float32 may round. If it merges two, they are among them."""


def _problems(
    texts: Texts, is_bad: Array, why: str, rows: Array | None = None, for_missing: str = ""
) -> dict[int, str]:
    """`rows` has each cell's row, where that is not its position."""
    if not is_bad.any():
        return {}
    places = np.flatnonzero(is_bad[texts.codes])
    found = texts.distinct.take(texts.codes[places]).to_pylist()
    owners = places if rows is None else rows[places]
    return {
        row: f"is {text!r:.80}, {why}" if text else f"is missing{for_missing}"
        for row, text in zip(owners.tolist(), found, strict=True)
    }


def _parse(distinct: Any, pattern: str, kind: Any, tidy: str) -> tuple[Any, Any]:
    """The texts that match as numbers, the others as 0, and which matched. What matches `tidy` is cut out first."""
    matches = pc.match_substring_regex(distinct, pattern)
    return pc.replace_substring_regex(pc.if_else(matches, distinct, "0"), tidy, "").cast(kind), matches


def _as_integers(distinct: Any) -> tuple[Any, Any]:
    return _parse(distinct, INTEGER, pa.int64(), r"^\+|\.0*$")


def _as_int64(distinct: Any) -> tuple[Array, Array]:
    """All of its range. Keys stop at 18 digits, since longer ones have ids as text."""
    wide, matches = _parse(distinct, LONG_INTEGER, pa.decimal128(19), r"^\+|\.0*$")
    least, most = (pa.scalar(end, wide.type) for end in (-(2**63), 2**63 - 1))
    fits = pc.and_(matches, pc.and_(pc.greater_equal(wide, least), pc.less_equal(wide, most)))
    return pc.if_else(fits, wide, least).cast(pa.int64()).to_numpy(), _flags(fits)


def merged_by_float32(numbers: Array) -> list[float]:
    """The first two different numbers that it stores as one, if there are any."""
    with np.errstate(over="ignore"):
        rounded = (distinct := np.unique(numbers)).astype(np.float32)
    firsts = np.flatnonzero(rounded[1:] == rounded[:-1])
    return list(distinct[firsts[0] : firsts[0] + 2].tolist()) if len(firsts) else []


def _large_wholes(numbers: Array, column: Column) -> list[float]:
    if column.may_round or column.log or column.has_slot:
        return []
    large = numbers[np.abs(numbers) >= FLOAT32_IS_EXACT_TO]
    large = large[_fits_float32(large) & (large == np.floor(large))]
    return merged_by_float32(large) or large[:32].tolist()


def _as_floats(distinct: Any) -> tuple[Array, Array]:
    is_present = pc.not_equal(distinct, MISSING)
    try:
        numbers = pc.if_else(is_present, distinct, "0").cast(pa.float64()).to_numpy()
    except pa.ArrowInvalid:  # only now is it worth finding out which of them are numbers
        numbers, matches = _parse(distinct, NUMBER, pa.float64(), r"^\+")
        return numbers.to_numpy(), _flags(matches)
    return numbers, _flags(is_present) & np.isfinite(numbers)


def _with_decimal_points(distinct: Any, decimal: str) -> Any:
    """Beside decimal commas, a point may set off thousands, so it makes a text no number."""
    return distinct if decimal == "." else pc.replace_substring(pc.replace_substring(distinct, ".", "_"), ",", ".")


def _not_a_number(texts: Texts, is_bad: Array, decimal: str, otherwise: str) -> dict[int, str]:
    if not is_bad.any():
        return {}
    other = "," if decimal == "." else "."
    has_other_mark = is_bad & _flags(pc.match_substring_regex(texts.distinct, rf"^[+-]?\d*[{other}]\d+$"))
    why = f'not a number (if "{other}" is its decimal mark, set decimal: "{other}" in the recipe)'
    return _problems(texts, is_bad, otherwise) | _problems(texts, has_other_mark, why)


def tidy_integers(distinct: Any) -> Any:
    numbers, matches = _as_integers(distinct)
    return pc.if_else(matches, numbers.cast(pa.string()), distinct)


def _as_keys(texts: Texts, column: Column, rows: Array | None = None) -> tuple[Any, dict[int, str]]:
    if column.key != "hex":
        return tidy_integers(texts.distinct) if column.key == "integer" else texts.distinct, {}
    matches = pc.match_substring_regex(texts.distinct, HEX)
    literals = pc.binary_join_element_wise("0x", pc.if_else(matches, texts.distinct, "0"), "")
    numbers = literals.cast(pa.uint64()).to_numpy()
    keys = pa.array(numbers % np.uint64(column.modulo) if column.modulo else numbers).cast(pa.string())
    problems = _problems(texts, ~_flags(matches) & ~texts.is_missing, "not a hexadecimal number", rows)
    return pc.if_else(matches, keys, MISSING), problems


def _convert_multi(cells: Any, column: Column, missing: list[str]) -> Converted:
    assert column.length
    if not pa.types.is_list((lists := cells).type):
        whole = Texts.of(cells, missing)  # a marker such as N/A may hold the separator
        lists = pc.split_pattern(whole.distinct, column.separator).take(whole.codes)
    texts, rows = Texts.of(pc.list_flatten(lists), missing), pc.list_parent_indices(lists).to_numpy()
    keys, problems = _as_keys(texts, column, rows)
    is_value = ~texts.missing_cells()
    codes, rows = texts.codes[is_value], rows[is_value]
    counts = np.bincount(rows, minlength=len(cells))
    places = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
    values, fits = np.full((len(cells), column.length), PADDING, np.int32), places < column.length
    values[rows[fits], places[fits]] = codes[fits]
    if not column.truncate:
        why = f"values, but its length is {column.length} (raise it, or set truncate)"
        problems |= {row: f"has {counts[row]} {why}" for row in np.flatnonzero(counts > column.length).tolist()}
    return Converted(values, lambda: counts == 0, keys, problems, {"truncated_cells": counts > column.length})


def _fits_float32(numbers: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(np.isfinite(numbers.astype(np.float32)))


def _narrowest(numbers: Array) -> Array:
    """Counts and ages fit a byte or two, which makes the work files smaller."""
    narrower = (numbers.astype(dtype) for dtype in (np.uint8, np.uint16))
    return next((each for each in narrower if each.astype(numbers.dtype).tobytes() == numbers.tobytes()), numbers)


def _convert_dense(texts: Texts, column: Column, missing: list[str], decimal: str) -> Converted:
    numbers, is_number = _as_floats(_with_decimal_points(texts.distinct, decimal))
    missing = [text.replace(decimal, ".") for text in missing]
    if markers := [float(text) for text in missing if re.fullmatch(NUMBER, text, re.ASCII)]:  # -999.0 is -999 too
        texts = Texts(pc.if_else(is_number & np.isin(numbers, markers), MISSING, texts.distinct), texts.codes)
    is_missing = texts.is_missing
    given = np.where(is_missing, 0, numbers)
    numbers = np.where(is_missing, column.fill, numbers)
    with np.errstate(all="ignore"):
        numbers = numbers + column.shift if column.shift else numbers  # adding 0 would turn -0 into 0
        numbers = np.log(numbers) if column.log else numbers
    why = "which has no logarithm (set shift or fill)" if column.log else "too large for float32"
    problems = _problems(texts, ~_fits_float32(numbers), why, for_missing=f", and gets the fill, {why}")
    what = "not a number (if it means none, list it in missing)"
    problems |= _not_a_number(texts, ~is_number & ~is_missing, decimal, what)
    with np.errstate(all="ignore"):
        stored = numbers if column.has_slot else _narrowest(numbers.astype(np.float32))
    counted = {"missing_numbers_filled": texts.missing_cells()} if is_missing.any() else {}
    converted = Converted(stored.take(texts.codes), texts.missing_cells, problems=problems, counted=counted)
    return replace(converted, numbers_at=lambda rows: given[texts.codes[rows]], large=_large_wholes(numbers, column))


def _convert_label(texts: Texts, column: Column, decimal: str) -> Converted:
    pointed = _with_decimal_points(texts.distinct, decimal)
    if column.values is not None:
        allowed = pa.array([text.strip() for text in column.values], pa.string())
        as_number = pc.index_in(tidy_integers(pointed), tidy_integers(allowed))
        places = pc.coalesce(pc.index_in(texts.distinct, allowed), as_number).fill_null(-1).to_numpy()
        numbers, is_good = np.array([*column.values.values(), 0])[places], places >= 0
        why = f"not one of {name_some(list(map(repr, column.values)))}"
    elif column.type == "int64":
        (numbers, is_good), why = _as_int64(pointed), "not a whole number that fits int64 (see values and type)"
    else:
        numbers, is_number = _as_floats(pointed)
        is_good, why = is_number & _fits_float32(numbers), "not a number"
    values = np.where(is_good, numbers, 0).astype(column.type)[texts.codes]
    large = _large_wholes(numbers[is_good], column) if column.type == "float32" else []
    return Converted(values, texts.missing_cells, problems=_not_a_number(texts, ~is_good, decimal, why), large=large)


def convert(cells: Any, column: Column, missing: list[str], decimal: str) -> Converted:
    if column.role == "multi":
        return _convert_multi(cells, column, missing)
    texts = Texts.of(cells, missing)
    if column.role == "dense":
        return _convert_dense(texts, column, missing, decimal)
    if column.role == "label":
        return _convert_label(texts, column, decimal)
    if column.key == "integer" and decimal == ",":
        texts = Texts(pc.replace_substring_regex(texts.distinct, r"^([+-]?\d+),0*$", r"\1"), texts.codes)
    keys, problems = _as_keys(texts, column)
    return Converted(texts.codes, texts.missing_cells, keys, problems)
